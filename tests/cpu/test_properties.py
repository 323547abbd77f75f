"""Each CPU kernel and rewrite against eager mode, forced, in Inductor's code, on hostile inputs.

A case draws a program, its inputs, and the ops of ours that must then run.
"""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import amp_fx
from tests.cpu.compiling import build
from tests.support import ROOT, error, hostile, python
from tests.support.hostile import oddly_strided
from tests.support.slices import long

pytestmark = pytest.mark.usefixtures("kernels")
LOWEST = torch.finfo(torch.float32).min
ACTIVATIONS = [lambda x: x, F.gelu, F.silu, lambda x: F.gelu(x, approximate="tanh")]


def linear(draw):
    rows, depth, columns = draw.choice([(3, 200, 70), (130, 33, 65), (2100, 40, 1100)])
    activation = draw.choice([*ACTIVATIONS, F.relu])
    inputs = [oddly_strided(draw, *s) for s in ((rows, depth), (columns, depth), (columns,))]
    return lambda x, w, b: activation(F.linear(x, w / 8, b)) + 1, inputs, {"cpu_matmul"}


def attention(draw):
    queries, keys, group = draw.choice([1, 70, 300]), draw.choice([9, 70, 600]), draw.choice([1, 2])
    q = oddly_strided(draw, 2, 2 * group, queries, 24).contiguous()
    k, v = (oddly_strided(draw, 2, 2, keys, 24).contiguous() for _ in "kv")
    hidden = torch.rand(2, 1, queries, keys) < 0.3
    hidden[0, :, : 1 + queries // 4] = True
    mask = draw.choice([~hidden, *(hidden * fill for fill in (LOWEST, -1e9, -1e4))])
    dropout = draw.choice([0.0, 1e-12])

    def program(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, enable_gqa=True) * 1.5

    return program, [q, k, v], {"cpu_attention" if dropout else "cpu_attention_forward"}


def convolution(draw):
    image = draw.choice([(2, 5, 31), (2, 32, 13, 17), (8, 64, 9001)])
    taps, stride, activation = draw.choice([1, 3]), draw.choice([1, 2, 3]), draw.choice(ACTIVATIONS)
    weight = oddly_strided(draw, 40, image[1], *[taps] * (len(image) - 2))
    convolve = F.conv1d if len(image) == 3 else F.conv2d

    def program(x, w, b):
        return activation(convolve(x, w / 8, b, stride, taps // 2)).contiguous() + 1

    return program, [oddly_strided(draw, *image), weight, torch.randn(40)], {"cpu_convolution"}


def pooling(draw):
    image = draw.choice([(2, 5, 13, 17), (4, 32, 101, 99)])
    window, rounds_up = draw.choice([(2, 2, 0), (3, 2, 1), (3, 1, 0)]), draw.random() < 0.5
    activation = draw.choice([F.relu, torch.sin])

    def program(x, w):
        return F.max_pool2d(activation(x), *window, ceil_mode=rounds_up).contiguous() + 1, w @ w

    return program, [oddly_strided(draw, *image), torch.randn(8, 8)], {"cpu_matmul"}


def tied_embedding(draw):
    tokens, padding = torch.randint(20, (3, draw.choice([1, 50]))), draw.choice([None, 0])

    def program(weight):
        return F.linear(F.embedding(tokens, weight, padding) / 8, weight)

    return program, [torch.randn(draw.choice([50, 9000]), 64)], {"cpu_matmul"}


def joined(draw):
    returned = draw.choice([0, 1, 2])

    def program(a, b, w):
        both = torch.cat([a.sin(), b * 2], 1)
        return *(both.bfloat16() for _ in range(returned)), both @ w

    return program, [oddly_strided(draw, 40, n) for n in (8, 32, 24)], {"cpu_matmul"}


def sliced_casts(draw):
    part = draw.choice([lambda t: t.split(4)[0], lambda t: t.unbind()[1], lambda t: t.T])

    def program(x, w):
        casts = [x[step].bfloat16() for step in (0, *range(9))]
        products = torch.stack([cast @ w.bfloat16() for cast in casts])
        return products, part(casts[0]), part(casts[1])

    return program, [torch.randn(9, 8, 32), torch.randn(32, 32)], {"cpu_matmul"}


CASES = [linear, attention, convolution, pooling, tied_embedding, joined, sliced_casts]


@pytest.mark.parametrize("seed", [0, *map(long, range(1, 16))])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_forced_kernels_mean_what_eager_mode_does(case, seed):
    draw = random.Random(f"{case.__name__} {seed}")
    program, inputs, ours = case(draw)
    trains, is_exact = seed % 4 != 3, seed % 2 == 1 and case not in (joined, sliced_casts)
    inputs = [t.requires_grad_(trains) for t in inputs]
    policy = amp_fx.Policy().with_rule(role="fp32") if is_exact else None
    run, seen = build(program, kernels="amp_fx", cost_model=False, policy=policy)

    def both():
        got = hostile.written_then_differentiated(run, inputs)
        with sdpa_kernel(SDPBackend.MATH):  # the fused kernel's gradient is wrong for hidden rows
            return got, hostile.written_then_differentiated(program, inputs)

    got, want = both()
    hostile.assert_same_meaning(got[0], want[0], 1e-3 if is_exact else 2e-2)
    if case is linear and not is_exact:  # rounding flips a few of ReLU's gradients
        assert not trains or error(got[1], want[1]) < 0.1
    else:
        hostile.assert_same_meaning(got[1], want[1], 1e-3 if is_exact else 2e-2)
    assert ours <= {name for name, _ in seen.calls}
    first = seen.args(*ours)[0]
    compute = first[3] if "cpu_matmul" in ours else first[0].meta["val"].dtype
    assert compute == (torch.float32 if is_exact else torch.bfloat16)
    assert set(seen.stock()) <= {"scatter_add"}

    hostile.poisoned(draw, inputs[0])
    got, want = both()
    hostile.assert_same_meaning(got[0], want[0], 1e-3 if is_exact else 2e-2)
    for a, b in zip(got[1], want[1], strict=True):  # a loss scaler asks only this
        assert a.isfinite().all() == b.isfinite().all()


def test_a_strided_input_gradient_of_many_pages_has_no_wrong_element():
    from amp_fx.cpu_kernels.convolution import input_gradient

    gradient, weight = torch.rand(16, 32, 9000) + 1, torch.rand(32, 32, 3) + 1
    want = torch.nn.grad.conv1d_input((16, 32, 18000), weight, gradient, 2, 1)
    torch.testing.assert_close(input_gradient(gradient, weight, [18000], [2], [1]), want)


@torch.no_grad()
def test_inductor_writes_an_image_in_the_order_that_the_convolution_reads():
    def program(pixels, w):
        return F.conv2d(F.layer_norm(pixels, [32]).permute(0, 3, 1, 2), w, None, 2)

    inputs = torch.randn(2, 8, 8, 32), torch.randn(40, 32, 2, 2)
    run, _ = build(program, kernels="amp_fx", cost_model=False)
    assert error(run(*inputs), program(*inputs)) < 1e-2
    with torch.profiler.profile() as profile:
        run(*inputs)
    names = {event.name for event in profile.events()}
    assert "amp_fx::cpu_convolution" in names and "aten::clone" not in names


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_onednns_linear_layer_keeps_what_is_not_finite(activation):
    from amp_fx.cpu_kernels import linear, matmul

    a, b = torch.randn(64, 8), torch.randn(8, 64)
    a[0, 0], a[1, 0] = math.nan, math.inf
    got, want = linear.linear(a, b, None, activation), matmul.ACTIVATIONS[activation](a @ b)
    assert torch.equal(got.isfinite(), want.isfinite()) and got[0].isnan().all()


def test_what_only_resembles_an_activation_is_not_fused():
    tails = [
        lambda x: F.gelu(x) + 1e-9,
        lambda x: F.silu(x) * (x / x),
        lambda x: x * torch.sigmoid(x + 1e-9),
        lambda x: F.gelu(x) + 1e-30 * x.exp(),
        lambda x: torch.sigmoid(x) * x,
    ]
    x, weights = torch.randn(4, 32), torch.randn(len(tails), 32, 32)
    run, seen = build(
        lambda x: [f(x @ w) for f, w in zip(tails, weights, strict=True)], kernels="amp_fx"
    )
    got = run(x * 20)
    assert got[0].min() > -0.2 and (got[0] == 1e-9).any()
    fused = [args[5] for args in seen.args("cpu_matmul")]
    assert fused == ["gelu", "none", "none", "none", "silu"]


def test_the_programs_own_scatters_stay_as_they_are():
    def program(x, totals, bins, w):
        peaks, where = F.max_pool2d(x, 2, return_indices=True)
        votes = x.new_zeros(len(x), x[0].numel()).scatter_add(1, where.flatten(1), peaks.flatten(1))
        counts = torch.zeros_like(totals).index_put((bins,), bins * 0 + 1.0, accumulate=True)
        return votes.view(x.shape), totals * 2 + counts, w @ w

    inputs = torch.randn(2, 8, 8, 8), torch.full((8,), 2.0**23), torch.randint(8, (4000,))
    got, want = (f(*inputs, torch.eye(8)) for f in (build(program, kernels="amp_fx")[0], program))
    torch.testing.assert_close(got[0], want[0])
    assert torch.equal(got[1], want[1])


def test_a_tied_embeddings_rows_are_summed_before_they_meet_the_heads_gradient():
    def program(weight, x):
        return F.embedding(torch.zeros(4000, dtype=torch.long), weight).sum() + (x @ weight.T).sum()

    weight, x = torch.ones(8, 8, requires_grad=True), torch.full((1, 8), 2.0**24)
    run, seen = build(program, kernels="amp_fx", cost_model=False)
    assert torch.autograd.grad(run(weight, x), weight)[0][0, 0] == 2**24 + 4000
    assert len(seen.args("index_put_") + seen.args("index_put")) == 3


@pytest.mark.parametrize("inside", [False, True])
def test_the_result_of_attention_with_dropout_may_be_written(inside):
    def program(q):
        heads = F.scaled_dot_product_attention(q, q, q, dropout_p=1e-12)
        return heads.mul_(2) if inside else heads

    inputs = [torch.randn(2, 2, 16, 8, requires_grad=True)]
    run, seen = build(program, kernels="amp_fx", policy=amp_fx.Policy().with_rule(role="fp32"))
    assert error(*(hostile.written_then_differentiated(f, inputs) for f in (run, program))) < 1e-5
    assert seen.args("cpu_attention")


def test_no_timing_changes_a_random_number_or_a_precision(winner):
    def program(x):
        return F.dropout(F.scaled_dot_product_attention(x, x, x, dropout_p=0.3), 0.5)

    x, results = torch.randn(2, 2, 128, 64), []
    for name in ("stock", "amp_fx"):
        winner(name)
        torch.compiler.reset()
        torch.manual_seed(0)
        run, seen = build(program)
        results.append(run(x))
        assert seen.args("cpu_attention")[0][0].meta["val"].dtype == torch.bfloat16
    assert torch.equal(*results)


ARTIFACT = """
import sys, torch, amp_fx
if sys.argv[3] == "portable":
    from tests.cpu import builds
    builds.emulate_bf16(setattr)
def layer(x, w):
    return x @ w
inputs = torch.ones(8, 64), torch.ones(64, 64)
if sys.argv[1] == "save":
    run = torch.compile(layer, backend="amp_fx", fullgraph=True, options={"kernels": "amp_fx"})
    run.aot_compile((inputs, {})).save_compiled_function(sys.argv[2])
else:
    with open(sys.argv[2], "rb") as file, torch.profiler.profile() as profile:
        print(torch.compiler.load_compiled_function(file)(*inputs).mean().item())
    print("amp_fx::cpu_matmul" in {event.name for event in profile.events()})
"""


@pytest.mark.long
def test_a_saved_function_runs_our_kernel_in_a_new_process(kernels, tmp_path):
    (script := tmp_path / "script.py").write_text(ARTIFACT)
    given = tmp_path / "saved", kernels
    python(script, "save", *given, PYTHONPATH=ROOT)
    assert python(script, "load", *given, PYTHONPATH=ROOT).split() == ["64.0", "True"]
