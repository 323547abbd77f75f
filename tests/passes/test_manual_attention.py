"""Manual attention becomes one op before planning, and means what it did."""

import cProfile
import pstats

import pytest
import torch
import transformers
from torch import nn

import amp_fx
from benchmarks import scaling
from tests.support import BF16, FP32, assert_rounded, error, hostile
from tests.support.no_cost_model import planned
from tests.support.slices import sliced
from tests.sweeps.architectures import DECODERS, ENCODER_DECODERS, ENCODERS, build

SDPA = "scaled_dot_product_attention"
LOWEST = torch.finfo(FP32).min
CAUSAL = torch.ones(12, 12, dtype=torch.bool).triu(1)
EXACT = amp_fx.Policy().with_rule(role="fp32")


def matmuls(decisions):
    return [(d.op, d.dtype) for d in decisions if d.flops]


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
@pytest.mark.parametrize("name", sliced([*DECODERS, *ENCODERS, *ENCODER_DECODERS], {"llama"}))
@pytest.mark.filterwarnings("ignore")
def test_the_eager_attention_of_transformers_keeps_its_values(name, target):
    model, forward = build(name)
    model.eval().set_attn_implementation("eager")
    run, decisions = planned(forward, target=target, policy=EXACT)
    outs, weights = (run(), forward()), [w for w in model.parameters() if w.requires_grad]
    probe = torch.randn_like(outs[1])
    gradients = [torch.autograd.grad(out, weights, probe, materialize_grads=True) for out in outs]
    assert error(*outs) < 1e-5 and error(*gradients) < 1e-4
    if name in ("llama", "gpt2", "bert", "bart") and target != "cpu":
        assert (SDPA, FP32) in matmuls(decisions)


def attend(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


def in_float32(q, k, v):
    with torch.autocast("cpu", enabled=False):
        return attend(q, k, v)


@pytest.mark.parametrize(
    ("program", "options", "reason"),
    [
        (lambda q, k, v: ((p := (q @ k.mT).softmax(-1)) @ v, p), {}, "also read elsewhere"),
        (lambda q, k, v: attend(q.float(), k.float(), v), {}, "upcasts an operand"),
        (lambda q, k, v: (q @ k.mT).masked_fill(CAUSAL, -1e4).softmax(-1) @ v, {}, "outweigh"),
        (in_float32, {}, "autocast(enabled=False)"),
        (attend, {"policy": amp_fx.Policy().with_rule(op="softmax", role="fp32")}, "the rule"),
        (lambda q, k, v: attend(q[..., :6], k[..., :6], v), {"target": "cuda"}, "multiple of 8"),
        (lambda q, k, v: attend(q[0], k[0], v), {}, "larger batch"),
        (lambda q, k, v: attend(q, k, v[..., :8]), {}, "one head dimension"),
    ],
)
def test_what_cannot_be_fused_stays_and_says_why(program, options, reason):
    inputs = torch.randn(3, 2, 2, 12, 16).unbind()
    run, decisions = planned(program, **options)
    assert error(run(*inputs), program(*inputs)) < 2e-2
    assert [op for op, _ in matmuls(decisions)] == ["matmul"] * 2
    assert all(reason in d.kernel_reason for d in decisions if d.flops)


@pytest.mark.parametrize(
    "program",
    [
        lambda q, k, v: (q @ k.mT).half().float().softmax(-1) @ v,
        lambda q, k, v: (q @ k.mT * -0.1).softmax(-1) @ v,
        lambda q, k, v: (1 / (q @ k.mT).exp()).softmax(-1) @ v,
        lambda q, k, v: (q @ k.mT).masked_fill(q[..., :12] > 0, -5).softmax(-1) @ v,
        lambda q, k, v: (q @ k.mT).softmax(-1).nan_to_num() @ v,
        lambda q, k, v: torch.add(q @ k.mT, q[..., :12], alpha=2).softmax(-1) @ v,
    ],
)
def test_what_only_looks_alike_is_not_fused(program):
    run, decisions = planned(program)
    run(*torch.randn(3, 2, 2, 12, 16))
    assert matmuls(decisions) == [("matmul", BF16)] * 2


def upcast(q, k, v, bias):
    return ((q @ k.mT / 4).float() + bias).softmax(-1).to(v.dtype) @ v


def added(q, k, v, mask):
    return (q @ k.mT / 4 + mask).softmax(-1) @ v


def filled(fill):
    def program(q, k, v, masked):
        scores = (q @ k.mT / 4).float().masked_fill(masked, float(fill))
        return scores.softmax(-1).to(v.dtype) @ v

    return program


def merged_twice(q, k, v, _):
    heads = attend(q, k, v).transpose(1, 2)
    return heads.reshape(2, 12, 32).sigmoid_() * heads.reshape(2, 12, 32)


PADDING = torch.arange(12) >= 9
LEFT_PADDED = CAUSAL | (torch.arange(12) < 4)
CASES = {  # a program, its last argument, the model's dtype, and the value of the last keys
    "a float32 bias": (upcast, 700 + torch.arange(12.0), BF16, None),
    "large masked keys": (filled("-1e4"), PADDING, FP32, -9999.0),
    "huge masked keys": (filled("-1e9"), PADDING, FP32, 1e20),
    "NaN in masked keys": (filled("-inf"), PADDING, FP32, torch.nan),
    "NaN in later keys": (filled("-inf"), CAUSAL, FP32, torch.nan),
    "masked rows in 16 bits": (filled(str(LOWEST)), LEFT_PADDED, BF16, None),
    "saturated rows": (added, LEFT_PADDED * LOWEST, FP32, None),
    "saturated rows of -1e9": (added, LEFT_PADDED * -1e9, FP32, None),
    "rows saturated in 16 bits": (added, (LEFT_PADDED * -1e4).to(BF16), BF16, None),
    "two copies of the heads": (merged_twice, PADDING, FP32, None),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("target", "dtype", "trains"),
    [
        ("cpu", "bf16", False),
        *(("cuda:sm_90", d, t) for d in ("bf16", "fp16") for t in (False, True)),
    ],
)
def test_the_fused_op_is_an_identity(name, target, dtype, trains):
    program, last, own_dtype, last_keys = CASES[name]
    q, k, v = (torch.randn(2, 12, 2, 16).transpose(1, 2).to(own_dtype) for _ in "qkv")
    if last_keys is not None:
        k[:, :, 9:] = last_keys
    inputs = *(each.requires_grad_(trains) for each in (q, k, v)), last
    run, decisions = planned(program, target=target, dtype=dtype)
    got, want = (hostile.written_then_differentiated(f, inputs) for f in (run, program))
    hostile.assert_same_meaning(got[0], want[0], 2e-2)
    if k.isfinite().all():
        hostile.assert_same_meaning(got[1], want[1], 3e-2)
    assert [(op, each.itemsize) for op, each in matmuls(decisions)] == [(SDPA, 2)]


def test_one_softmax_may_feed_another():
    def assign(q, k, v):
        return attend(q, k, v).softmax(-1) @ v[..., :1, :].expand(-1, -1, 16, -1).cumsum(-2)

    inputs = torch.randn(3, 2, 2, 12, 16).unbind()
    run, decisions = planned(assign)
    assert_rounded(run(*inputs), assign(*inputs))
    assert matmuls(decisions) == [(SDPA, BF16), ("matmul", BF16)]


@pytest.mark.parametrize("shape", scaling.SHAPES)
def test_planning_is_linear(shape):
    def calls(blocks):
        plan = scaling.planner_of(shape, blocks)
        with cProfile.Profile() as profile:
            plan()
        return pstats.Stats(profile).total_calls

    calls(2)  # imports and caches
    assert calls(32) < 4.6 * calls(8)


@pytest.mark.parametrize("name", ["gpt2", "vit"])
@pytest.mark.parametrize("trains", [False, True])
def test_gpt2_and_vit_stay_fused_on_a_gpu(name, trains):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(name, **sizes, image_size=32, vocab_size=64)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").train(trains)
    x = torch.randn(2, 3, 32, 32) if name == "vit" else torch.randint(64, (2, 8))
    run, decisions = planned(lambda x: model(x)[0], target="cuda:sm_90")
    with torch.set_grad_enabled(trains):
        run(x)
    assert [each for each in matmuls(decisions) if each[0] in (SDPA, "matmul")] == [
        (SDPA, BF16)
    ] * 2


def test_a_rule_for_the_fused_op_holds_whether_or_not_it_is_fused():
    policy = amp_fx.Policy().with_rule(op=SDPA, role="fp32")
    q, k, v = torch.randn(3, 2, 2, 12, 16)
    for values, want in ((v, [(SDPA, FP32)]), (v[..., :8], [("matmul", FP32)] * 2)):
        run, decisions = planned(attend, dynamic=False, policy=policy)
        run(q, k, values)
        assert matmuls(decisions) == want


def test_explain_shows_the_fused_op_and_measures_it():
    report = amp_fx.explain(
        attend, [*torch.randn(3, 2, 2, 12, 16)], numerics=True, cost_model=False
    )
    (node,) = (node for node in report.graphs[0].nodes if node.flops)
    assert node.op == SDPA and 1e-5 < node.numerics.error < 2e-2


def test_other_backends_keep_the_matmuls_and_their_second_derivative():
    q = torch.randn(2, 2, 12, 16, requires_grad=True)
    options = {"inner": "eager", "cost_model": False}
    results = []
    for run in (torch.compile(attend, backend="amp_fx", options=options), attend):
        (first,) = torch.autograd.grad(run(q, q, q).square().sum(), q, create_graph=True)
        results.append(torch.autograd.grad(first.square().sum(), q))
    assert_rounded(*results, tolerance=5e-2)


def test_a_long_sequence_saves_no_scores():
    q, saved = torch.randn(1, 2, 1024, 32, requires_grad=True), []
    run = torch.compile(attend, backend="amp_fx", options={"cost_model": False})
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        assert_rounded(run(q, q, q), attend(q.detach(), q.detach(), q.detach()))
    assert max(t.numel() for t in saved) == q.numel()


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8])
@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_integer_mask(target, dtype):
    layer = nn.MultiheadAttention(16, 2, batch_first=True)

    def program(q, mask):
        scores = q @ q.mT / 4
        chosen = torch.where(mask > 0, q @ q.mT / 4, LOWEST)
        return (
            (scores + mask).softmax(-1) @ q,
            (q @ q.mT / 4 + (1 - mask.long()) * -10000).softmax(-1) @ q,
            (q @ q.mT / 4).masked_fill(mask == 0, -torch.inf).softmax(-1) @ q,
            chosen.softmax(-1) @ q,
            layer(q, q, q, attn_mask=mask == 0)[0],
        )

    inputs = torch.randn(2, 12, 16), torch.ones(12, 12).tril().to(dtype)
    run, decisions = planned(program, target=target)
    assert_rounded(run(*inputs), program(*inputs))
    assert matmuls(decisions).count((SDPA, BF16)) == 4
