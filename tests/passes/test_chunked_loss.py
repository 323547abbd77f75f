"""Large logits that feed only a cross-entropy are computed in chunks."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import amp_fx
from amp_fx import Policy
from amp_fx.passes.canonical import chunked_loss
from tests.support import BF16, FP16, FP32, Graphs, Kernels, compiled, error, matrix_dtypes

B, T, K, V = 3, 17, 8, 90
CHUNKS = 3
FLOAT32 = Policy().with_rule(role="fp32", op="linear").with_rule(role="fp32", op="matmul")


@pytest.fixture(autouse=True)
def small_logits_count_as_large(monkeypatch):
    monkeypatch.setattr(chunked_loss, "MIN_LOGITS", 1000)
    monkeypatch.setattr(chunked_loss, "MIN_ROWS", 16)


def inputs(batch=B, length=T, frozen=False):
    x, w, b = torch.randn(batch, length, K), torch.randn(V, K) / 2, torch.randn(V)
    labels = torch.randint(V - 1, (batch, length))
    labels[0, :5] = -100
    return x.requires_grad_(), w.requires_grad_(not frozen), b.requires_grad_(), labels


def step(program, *given, factor=3.0):
    loss = program(*given)
    leaves = [t for t in given if t.requires_grad]
    return loss, *torch.autograd.grad(factor * loss, leaves, materialize_grads=True)


def is_chunked(graphs):
    return {d.kernel for d in graphs.decisions("cross_entropy_loss")} == {"chunked_loss"}


def flat(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, V), labels.reshape(-1), **options)


def plain(x, w, b, labels):
    return flat(F.linear(x, w, b), labels)


def shifted(x, w, b, labels):
    logits = F.linear(x, w).float()[..., :-1, :].contiguous()
    return F.cross_entropy(logits.view(-1, logits.size(-1)), labels[:, 1:].flatten())


def counted(x, w, b, labels):
    return flat(x @ w.T + b.view(1, V), labels, reduction="sum") / (labels != -100).sum()


def capped(x, w, b, labels):
    return flat(torch.tanh(F.linear(x, w, b) / 3.0) * 3.0, labels)


def scaled_in_place(x, w, b, labels):
    logits = F.linear(x, w, b)
    logits /= 2
    return flat(0.7 * (b + logits), labels)


def smoothed(x, w, b, labels):
    return flat(F.linear(x, w, b), labels.clamp(min=0), ignore_index=0, label_smoothing=0.2)


def tied(x, w, b, labels):
    return flat(F.linear(F.embedding(labels.clamp(min=0).flip(1), w) + x, w), labels)


def classes_second(x, w, b, labels):
    return F.cross_entropy(F.linear(x, w, b).transpose(1, 2), labels)


def time_first(x, w, b, labels):
    logits = torch.addmm(b, x.flatten(0, 1), w.t()).view(*x.shape[:2], -1)
    return F.cross_entropy(logits.transpose(0, 1)[1:].flatten(0, 1), labels.T[1:].flatten())


def input_written_before(x, w, b, labels):
    hidden = x @ w[:K]
    hidden[0].detach().zero_()
    return flat(F.linear(hidden, w), labels)


PROGRAMS = [
    *(plain, shifted, counted, capped, scaled_in_place, smoothed, tied),
    *(classes_second, time_first, input_written_before),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_loss_and_its_gradients_are_those_of_eager_mode(program):
    given, graphs = inputs(), Graphs()
    got, want = step(compiled(program, inner=graphs), *given), step(program, *given)
    assert is_chunked(graphs)
    assert 1e-5 < error(got[1:], want[1:]) < 1e-2
    assert got[0].item() == pytest.approx(want[0].item(), rel=3e-3)


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_steps_is_exact_in_float32(seed):
    choose = random.Random(seed)
    affine = [lambda z, b: z + b, lambda z, b: z * -1.5, lambda z, b: z / 4, lambda z, b: z.float()]
    steps = [*choose.choices(affine, k=3), *[lambda z, b: 5 * z.tanh()] * (seed % 2)]
    steps.insert(choose.randrange(4), lambda z, b: z[:, 1:])
    options = {"reduction": choose.choice(["sum", "mean"]), "label_smoothing": seed % 3 / 10}

    def program(x, w, b, labels):
        logits = F.linear(x, w)
        for each in steps:
            logits = each(logits, b)
        return flat(logits, labels[:, 1:], **options)

    given, graphs = inputs(choose.randint(2, 9), choose.randint(14, 30), seed % 4 == 0), Graphs()
    got = step(compiled(program, inner=graphs, policy=FLOAT32), *given)
    torch.testing.assert_close(got, step(program, *given), rtol=1e-4, atol=1e-4)
    assert is_chunked(graphs)


@pytest.mark.parametrize(
    ("options", "frozen", "matmuls"),
    [
        ({}, False, [BF16] * 3),
        ({}, True, [BF16] * 2),
        ({"policy": FLOAT32}, False, [FP32] * 3),
        ({"dtype": "fp16", "target": "cuda"}, True, [FP16, FP32]),  # a CPU upcasts the second
    ],
)
def test_each_chunk_runs_only_the_matmuls_it_needs_in_the_planned_dtype(options, frozen, matmuls):
    run, given = compiled(plain, **options), inputs(frozen=frozen)
    run(*given)
    with Kernels() as kernels:
        step(run, *given)
    assert kernels.matrix == matmuls * CHUNKS
    assert kernels.calls["exp"] == [[FP32]] * CHUNKS


def test_without_gradients_each_chunk_runs_one_matmul():
    given = inputs()
    with torch.no_grad():
        assert matrix_dtypes(compiled(plain), *given) == [BF16] * CHUNKS
        assert compiled(plain)(*given).item() == pytest.approx(plain(*given).item(), rel=3e-3)


def test_a_head_under_no_grad_gets_no_gradient():
    def program(x, w, b, labels):
        with torch.no_grad():
            logits = F.linear(x, w, b)
        return flat(logits, labels)

    assert not compiled(program)(*inputs()).requires_grad


def test_float16_gradients_neither_underflow_nor_overflow_before_the_loss_scale():
    x, w, b, labels = inputs()
    with torch.no_grad():
        b[-1], x[..., 0], w[:, 0] = -15.0, 3000.0, 0.0  # a rare class, and an outlier feature
    given, graphs = (x, w, b, labels), Graphs()
    run = compiled(plain, inner=graphs, dtype="fp16", target="cuda")
    got, want = (step(each, *given, factor=2.0**16) for each in (run, plain))
    assert is_chunked(graphs) and graphs.dtypes("linear") == [FP16]
    assert error(got[1:], want[1:]) < 2e-3 and error(got[2][-1], want[2][-1]) < 5e-3


def all_ignored(x, w, b, labels):
    labels.fill_(-100)


def banned_class(x, w, b, labels):
    b[-1] = -torch.inf


def banned_target(x, w, b, labels):
    b[labels[1, 1]] = -torch.inf


def nan_row(x, w, b, labels):
    x[1, 1, 1] = torch.nan


def ignored_nan_row(x, w, b, labels):
    x[0, 1, 1] = torch.nan


@pytest.mark.parametrize("program", [plain, counted, smoothed, capped])
def test_special_values_give_what_pytorch_gives(program):
    graphs = Graphs()
    run = compiled(program, inner=graphs, policy=FLOAT32)
    for edit in (all_ignored, banned_class, banned_target, nan_row, ignored_nan_row):
        given = inputs()
        with torch.no_grad():
            edit(*given)
        got, want = step(run, *given), step(program, *given)
        torch.testing.assert_close(got, want, equal_nan=True, msg=lambda m, e=edit: f"{e}: {m}")
    assert is_chunked(graphs)


@pytest.mark.parametrize("label", [V, -1])
def test_a_target_out_of_range_raises(label):
    given = inputs()
    given[3][2, 2] = label
    with pytest.raises(RuntimeError, match="out of bounds"):
        compiled(plain)(*given)


def second_reader(x, w, b, labels):
    logits = F.linear(x, w, b)
    return flat(logits, labels) + logits.logsumexp(-1).mean()


def returned(x, w, b, labels):
    logits = F.linear(x, w, b).view(-1, V)
    return F.cross_entropy(logits, labels.flatten()), logits


def input_written_after(x, w, b, labels):
    hidden = x.clone()
    logits = F.linear(hidden, w.detach())
    hidden.zero_()
    return flat(logits, labels)


def checkpointed(*given):
    return checkpoint(plain, *given, use_reentrant=False)


@pytest.mark.parametrize(
    "program",
    [
        *(second_reader, returned, input_written_after, checkpointed),
        lambda x, w, b, t: flat(F.linear(x, w), t, reduction="none"),
        lambda x, w, b, t: flat(F.linear(x, w), t, weight=b.detach().abs()),
        lambda x, w, b, t: flat(F.linear(x, w) * b[0], t),
        lambda x, w, b, t: flat(F.linear(x, w).tanh() + b, t),
        lambda x, w, b, t: flat(F.linear(x, w).half().float(), t),
        lambda x, w, b, t: flat(F.linear(x, w) + x[..., :1], t),
        lambda x, w, b, t: flat(F.linear(x, w)[:1, :4], t[:1, :4].abs() % V),
        lambda x, w, b, t: F.cross_entropy(F.linear(x, w)[..., :-1].flatten(0, 1), t.flatten()),
        lambda x, w, b, t: F.cross_entropy(F.linear(x, w), t.new_ones(B, V)),
        lambda x, w, b, t: F.cross_entropy(F.linear(x, w).view(B, V, T), t),
    ],
)
def test_other_logits_stay_whole(program):
    given, graphs = inputs(), Graphs()
    assert error(compiled(program, inner=graphs)(*given), program(*given)) < 1e-2
    assert {d.kernel for d in graphs.decisions("cross_entropy_loss")} == {""}


@pytest.mark.parametrize(
    "options",
    [
        {"policy": "autocast"},
        {"policy": Policy().with_rule(role="keep", op="cross_entropy_loss")},
        {"policy": Policy().with_rule(role="keep", op="linear")},
        {"dtype": "fp16"},  # no CPU kernel writes float32 from it
    ],
)
def test_options_that_leave_the_logits_whole(options):
    assert len(matrix_dtypes(compiled(plain, **options), *inputs())) == 1


def test_rewrite_leaves_the_logits_whole():
    given = inputs()
    gm = amp_fx.rewrite(torch.fx.symbolic_trace(plain), given, cost_model=False)
    assert matrix_dtypes(gm, *given) == [BF16]


def test_under_autocast_and_with_16_bit_weights():
    given, graphs = inputs(), Graphs()
    want = step(shifted, *given)
    with torch.autocast("cpu"):
        assert error(step(compiled(shifted, inner=graphs), *given), want) < 1e-2
    x, w, b, labels = given
    got = step(compiled(shifted, inner=graphs), x.bfloat16(), w.detach().bfloat16(), b, labels)
    assert got[1].dtype == BF16 and error(got[1], want[1]) < 1e-2
    assert is_chunked(graphs) and graphs.dtypes("linear") == [BF16] * 2


@pytest.mark.parametrize("program", [shifted, pytest.param(capped, marks=pytest.mark.long)])
def test_one_graph_serves_every_size(program):
    graphs = Graphs()

    def inner(gm, examples):
        graphs.append(gm)
        return torch._dynamo.lookup_backend("aot_eager")(gm, examples)

    run = compiled(program, inner=inner, dynamic=True)
    for size in [(B, T), (5, 40), (2, 3)]:
        given = inputs(*size)
        given[3][0] = 1
        assert error(step(run, *given), step(program, *given)) < 1e-2
    assert len(graphs) == 1 and is_chunked(graphs)


@pytest.mark.parametrize("program", [tied, capped])
def test_double_backward(program):
    def penalty(run, *given):
        first = torch.autograd.grad(run(*given), given[:2], create_graph=True)
        return first, torch.autograd.grad(sum(each.square().sum() for each in first), given[:2])

    given, graphs = inputs(), Graphs()
    got = penalty(compiled(program, inner=graphs, policy=FLOAT32), *given)
    torch.testing.assert_close(got, penalty(program, *given))
    assert is_chunked(graphs)


def test_forward_mode_derivatives():
    x, *rest = inputs()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), torch.randn_like(x))
        losses = compiled(plain, policy=FLOAT32)(dual, *rest), plain(dual, *rest)
        torch.testing.assert_close(*(forward_ad.unpack_dual(each).tangent for each in losses))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(K, K), nn.Linear(K, V)

    def forward(self, x, labels):
        return flat(self.head(checkpoint(self.body, x, use_reentrant=False)), labels)


def test_reports_show_the_head_as_a_linear_layer():
    x, _, _, labels = inputs()
    options = {"cost_model": False, "inner": "aot_eager"}
    report = amp_fx.explain(Model(), (x, labels), numerics=True, **options)
    (head,) = (node for node in report.nodes if (node.module, node.op) == ("head", "linear"))
    assert (head.dtype, head.kernel) == ("bfloat16", "chunked_loss")
    assert head.flops == 2 * B * T * K * V and 0 < head.numerics.error < 1e-2


@pytest.mark.long
@pytest.mark.parametrize(("program", "dynamic"), [(tied, False), (smoothed, False), (capped, True)])
def test_through_inductor(program, dynamic):
    run, given = compiled(program, inner="inductor", dynamic=dynamic), inputs()
    with amp_fx.collect() as collector:
        assert error(step(run, *given), step(program, *given)) < 1e-2
    assert "chunked_loss" in {node.kernel for node in collector.report.nodes}


_DECODER = {"hidden_size": K, "intermediate_size": K, "num_hidden_layers": 1}
_DECODER |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": K}


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "sizes", "dynamic"),
    [
        ("Gemma2ForCausalLM", _DECODER | {"final_logit_softcapping": 0.2}, True),
        ("CohereForCausalLM", _DECODER, False),
        ("BertForMaskedLM", _DECODER, False),
        ("GPT2LMHeadModel", {"n_embd": K, "n_layer": 1, "n_head": 1}, False),
    ],
)
def test_library_models(name, sizes, dynamic):
    kind = getattr(pytest.importorskip("transformers"), name)
    model = kind(kind.config_class(vocab_size=V, use_cache=False, **sizes)).eval()
    ids, graphs = torch.randint(V, (B, T)), Graphs()

    def gradients():
        loss = model(ids, labels=ids, num_items_in_batch=torch.tensor(40)).loss
        return torch.autograd.grad(loss, list(model.parameters()))

    want = gradients()
    amp_fx.compile(model, loss_only=True, inner=graphs, cost_model=False, dynamic=dynamic)
    assert 1e-5 < error(gradients(), want) < 2e-2 and is_chunked(graphs)
