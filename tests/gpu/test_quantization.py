"""fp8 and int8 linear layers. CPU tensors stand in for the card's."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_fx
from amp_fx.compat import gpu
from amp_fx.options import Options
from amp_fx.passes import pipeline
from examples.gpt import GPT, batches, loss_of
from tests.support import BF16, FP16, FP32, Graphs, Kernels, error, strides
from tests.support.no_cost_model import compiled, rewritten

FP8, INT8 = torch.float8_e4m3fn, torch.int8
OPTIONS = {
    "fp8": {"dtype": "fp8", "target": "cuda:sm_90"},
    "int8": {"dtype": "int8", "target": "cuda:sm_80"},
}
# One product's relative error. Rounding an operand to fp8 gives 2.6e-2, and to int8 under 1e-2.
ERRORS = {"fp8": (2e-2, 5e-2), "int8": (3e-3, 1.5e-2)}
both = pytest.mark.parametrize("name", OPTIONS)


def with_gradients(run, x, model):
    out = run(x)
    probe = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    leaves = [t for t in (x, *model.parameters()) if t.requires_grad]
    return [out, *torch.autograd.grad(out, leaves, probe)]


def assert_close(got, want, most):
    for index, (a, b) in enumerate(zip(got, want, strict=True)):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert error(a, b) < most, index


def ops_of(graphs):
    nodes = (node for gm in graphs for node in gm.graph.nodes)
    return [node for node in nodes if getattr(node.target, "namespace", "") == "amp_fx"]


class Spelled(nn.Module):
    def __init__(self, spelling, depth, columns):
        super().__init__()
        self.spelling, self.bias = spelling, nn.Parameter(torch.randn(columns))
        shape = (columns, depth) if spelling in ("linear", "transposed") else (depth, columns)
        self.weight = nn.Parameter(torch.randn(shape))

    def forward(self, x):
        if self.spelling == "linear":
            return F.linear(x, self.weight, self.bias)
        if self.spelling == "addmm":
            return torch.addmm(self.bias, x.reshape(-1, x.shape[-1]), self.weight)
        return x @ (self.weight.T if self.spelling == "transposed" else self.weight) + self.bias


@both
@pytest.mark.parametrize("seed", range(8))
def test_any_layer_is_within_its_rounding(name, seed):
    pick = random.Random(seed).choice
    depth, columns = pick([48, 64, 96, 128]), pick([32, 48, 128])
    model = Spelled(["linear", "addmm", "transposed", "matmul"][seed % 4], depth, columns)
    x = torch.randn(*pick([(1,), (2, 5), (33,), (2, 4, 4)]), 2 * depth)
    x = pick([x[..., ::2], x[..., :depth], x[..., :depth].clone()]).requires_grad_()
    graphs = Graphs()
    got = with_gradients(compiled(model, inner=graphs, **OPTIONS[name]), x, model)
    want = with_gradients(model, x, model)
    assert_close(got, want, ERRORS[name][1])
    assert error(got[0], want[0]) > ERRORS[name][0]
    assert strides(got[0]) == strides(want[0])
    (decision,) = [d for d in amp_fx.plan_of(graphs[0]).walk() if d.flops]
    assert decision.dtype == {"fp8": FP8, "int8": INT8}[name]
    assert decision.kernel == {"fp8": "fp8_linear", "int8": "gpu_int8_linear"}[name]


@both
@pytest.mark.parametrize("result", [BF16, FP16, FP32])
@pytest.mark.parametrize("stored", [BF16, FP16])
def test_the_ops_take_16_bit_tensors_and_return_any_dtype(name, stored, result):
    op = {"fp8": torch.ops.amp_fx.fp8_linear, "int8": torch.ops.amp_fx.gpu_int8_linear}[name]
    model, x = nn.Linear(64, 48, dtype=stored), torch.randn(9, 64).to(stored).requires_grad_()
    got = with_gradients(lambda x: op(x, [model.weight], [model.bias], result, "")[0], x, model)
    assert_close(got, with_gradients(lambda x: model(x).to(result), x, model), ERRORS[name][1])


def test_all_three_products_are_fp8_and_backward_keeps_8_bits():
    model, x = nn.Linear(64, 32), torch.randn(40, 64, requires_grad=True)
    run, kept = compiled(model, **OPTIONS["fp8"]), []
    run(x)
    with (
        Kernels() as kernels,
        torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t),
    ):
        run(x).sum().backward()
    assert [dtypes[:2] for dtypes in kernels.calls["_scaled_mm"]] == [[FP8, FP8]] * 3
    assert not kernels.matrix
    assert [t.dtype for t in kept if t.shape[-1] > 1] == [FP8, FP8]


def test_only_the_forward_matmul_uses_fast_accumulation(monkeypatch):
    scaled_mm, fast = gpu.scaled_mm, []
    monkeypatch.setattr(gpu, "scaled_mm", lambda *args: fast.append(args[-1]) or scaled_mm(*args))
    layer, x = nn.Linear(64, 32), torch.randn(40, 64, requires_grad=True)
    torch.ops.amp_fx.fp8_linear(x, [layer.weight], [layer.bias], BF16, "")[0].sum().backward()
    assert fast == [True, False, False]


def test_each_row_of_a_weights_gradient_has_its_own_scale():
    model, x = nn.Linear(64, 32), torch.randn(64, 64) * torch.logspace(-6, 6, 64)[:, None]
    nn.init.zeros_(model.weight[:5])
    probe = torch.randn(64, 32) * torch.logspace(-9, 3, 32) / torch.logspace(-6, 6, 64)[:, None]
    got, want = (
        torch.autograd.grad(run(x), model.weight, probe)[0]
        for run in (compiled(model, **OPTIONS["fp8"]), model)
    )
    assert max(map(error, got, want)) < 6e-2


def test_the_rotation_spreads_an_outlier():
    model, x = nn.Linear(256, 64, bias=False), torch.randn(32, 256)
    x[:, 7], model.weight.data[:, 7] = 60, 0
    scale = x.abs().amax(1, keepdim=True) / 127
    unrotated = error(model((x / scale).round() * scale), model(x))
    got, graphs = rewritten(model, x, **OPTIONS["int8"])
    assert graphs.dtypes("linear") == [INT8] and error(got, model(x)) < unrotated / 3


@both
@pytest.mark.parametrize("inner", ["eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_bad_rows_come_out_as_in_float32_and_change_no_other(name, inner):
    model, clean = nn.Linear(64, 32, bias=False), torch.randn(8, 64)
    model.weight.data.copy_(torch.randn(32, 64).sign() * (1 + torch.rand(32, 64)))
    x = clean.clone()
    x[0], x[1, 3], x[2, 9], x[3, 5] = 0, torch.nan, torch.inf, -torch.inf
    x[4], x[5] = x[4] * 1e25, x[5] * 1e-25
    run = compiled(model, inner=inner, **OPTIONS[name])
    with torch.no_grad():
        got, want = run(x), model(x)
        torch.testing.assert_close(got[:4], want[:4], rtol=0, atol=0, equal_nan=True)
        assert max(map(error, got[4:], want[4:])) < 1.5 * ERRORS[name][1]
        assert torch.equal(got[6:], run(clean)[6:])
        model.weight[1, 2], model.weight[4, 0] = torch.nan, torch.inf
        assert torch.equal(run(clean).isfinite(), model(clean).isfinite())


@both
def test_an_overflowing_gradient_stays_visible(name):
    model, x = nn.Linear(32, 32), torch.randn(20, 32, requires_grad=True)
    probe = torch.randn(20, 32)
    probe[3, 4] = torch.inf
    got, want = (
        torch.autograd.grad(run(x), (x, *model.parameters()), probe)
        for run in (compiled(model, **OPTIONS[name]), model)
    )
    assert all(torch.equal(a.isfinite(), b.isfinite()) for a, b in zip(got, want, strict=True))


class Siblings(nn.Module):
    def __init__(self, between=None):
        super().__init__()
        self.between, self.layers = between, nn.ModuleList(nn.Linear(64, n) for n in (64, 32, 32))

    def forward(self, x):
        x = x * 2
        first = self.layers[0](x)
        if self.between:
            self.between(x)
        return torch.cat([first, self.layers[1](x), self.layers[2](x).mul_(2)], -1)


@both
def test_siblings_share_one_rounded_input(name):
    model, x, graphs = Siblings(), torch.randn(3, 7, 64, requires_grad=True), Graphs()
    model.layers[1].weight.requires_grad_(False)
    got = with_gradients(compiled(model, inner=graphs, **OPTIONS[name]), x, model)
    assert_close(got, with_gradients(model, x, model), ERRORS[name][1])
    assert [len(node.args[1]) for node in ops_of(graphs)] == [3]


def test_siblings_do_not_share_across_a_write():
    model, x = Siblings(lambda x: x.neg_()), torch.randn(5, 64)
    with torch.no_grad():
        got, graphs = rewritten(model, x, **OPTIONS["fp8"])
    assert error(got, model(x)) < ERRORS["fp8"][1]
    assert [len(node.args[1]) for node in ops_of(graphs)] == [1, 2]


@both
def test_an_unused_sibling_gets_no_gradient(name):
    used, unused, x = nn.Linear(32, 32), nn.Linear(32, 16), torch.randn(9, 32, requires_grad=True)
    compiled(lambda x: (used(x), unused(x)), **OPTIONS[name])(x)[0].sum().backward()
    assert unused.weight.grad is None and unused.bias.grad is None
    assert error(x.grad, used.weight.sum(0).expand(9, 32)) < ERRORS[name][1]


@both
@pytest.mark.parametrize("inner", ["aot_eager", "inductor"])
@pytest.mark.long
def test_one_checkpointed_graph_trains_at_any_number_of_rows(name, inner):
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 32))
    run = compiled(
        lambda x: checkpoint(model, x, use_reentrant=False), inner=inner, **OPTIONS[name]
    )
    with amp_fx.collect() as collected, torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (7, 32, 45):
            x = torch.randn(rows, 32, requires_grad=True)
            torch._dynamo.mark_dynamic(x, 0)
            got, want = with_gradients(run, x, model), with_gradients(model, x, model)
            assert_close(got, want, 2 * ERRORS[name][1])
            assert error(got[0], want[0]) > ERRORS[name][0]
    assert sum("8_linear" in node.kernel for node in collected.report.nodes) == 2


@both
@pytest.mark.long
def test_frozen_weights_are_rounded_once(name):
    from torch._inductor.utils import run_and_get_code

    model, x = Siblings().eval(), torch.randn(40, 64)
    want = model(x)
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        got, (code,) = run_and_get_code(compiled(model, inner="inductor", **OPTIONS[name]), x)
    assert ERRORS[name][0] < error(got, want) < ERRORS[name][1]
    frozen = [line for line in code.splitlines() if line.startswith("_frozen_param")]
    assert sum({"fp8": "float8_e4m3fn", "int8": "int8"}[name] in line for line in frozen) == 3


@both
def test_it_runs_under_autocast_and_inference_mode(name):
    model, x = nn.Linear(64, 64), torch.randn(4, 64) * 1e3
    with torch.inference_mode(), torch.autocast("cpu", FP16):
        got, want = compiled(model, **OPTIONS[name])(x), model(x)
    assert got.dtype == FP16 and ERRORS[name][0] < error(got, want) < ERRORS[name][1]


@both
@pytest.mark.parametrize("trace", ["symbolic", "export"])
def test_rewrite_takes_other_tracers_graphs_and_a_second_rewrite_changes_nothing(name, trace):
    model, x = Siblings(), torch.randn(5, 64)
    own = copy.deepcopy(model)
    gm = (
        torch.export.export(own, (x,)).module()
        if trace == "export"
        else torch.fx.symbolic_trace(own)
    )
    options = OPTIONS[name] | {"cost_model": False}
    gm = amp_fx.rewrite(gm, (x,), **options)
    assert len(ops_of([gm])) == 1
    assert ERRORS[name][0] < error(gm(x), model(x)) < ERRORS[name][1]
    assert torch.equal(amp_fx.rewrite(gm, (x,), **options)(x), gm(x))
    if trace == "symbolic":
        assert gm(x[:0]).shape == (0, 128)


@pytest.mark.parametrize(
    ("sizes", "rows", "reason"), [((40, 32), 4, "multiples of 16"), ((32, 32), 0, "no rows")]
)
def test_a_size_that_the_card_cannot_take_stays_in_16_bits(sizes, rows, reason):
    _, graphs = rewritten(nn.Linear(*sizes), torch.randn(rows, sizes[0]), **OPTIONS["fp8"])
    (decision,) = graphs.decisions("linear")
    assert decision.dtype == BF16 and reason in decision.reason


@pytest.mark.parametrize("target", ["cuda:sm_80", "cuda:gfx942"])
def test_a_card_without_fp8_says_so_once_and_runs_in_16_bits(target):
    with pytest.warns(amp_fx.AmpFxWarning, match="fp8") as caught:
        _, graphs = rewritten(Siblings(), torch.randn(4, 64), dtype="fp8", target=target)
    assert len(caught) == 1 and graphs.dtypes("linear") == [BF16] * 3


def test_rows_that_depend_on_data_stay_in_16_bits():
    layer, x = nn.Linear(32, 32), torch.randn(9, 32)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        got, graphs = rewritten(lambda x: layer(x[x[:, 0] > 0]), x, **OPTIONS["fp8"])
    (decision,) = graphs.decisions("linear")
    assert decision.dtype == BF16 and "depends on data" in decision.reason
    assert error(got, layer(x[x[:, 0] > 0])) < 1e-2


def test_an_inner_backend_without_custom_ops_says_so_once():
    options, plans = Options.parse({"inner": "tvm", "cost_model": False} | OPTIONS["fp8"]), []

    def backend(gm, inputs):
        plans.append(pipeline.run(gm, options))
        return gm.forward

    torch.compile(Siblings(), backend=backend)(torch.randn(4, 64))
    (warning,) = plans[0].warnings
    assert "inner backend tvm" in warning
    assert [d.dtype for d in plans[0].walk() if d.flops] == [BF16] * 3


@pytest.mark.long
def test_a_small_gpt_trains_to_the_loss_of_bf16():
    def final_loss(dtype):
        torch.manual_seed(0)
        model, graphs, losses = GPT(width=64, heads=2, context=32), Graphs(), []
        run = compiled(model, inner=graphs, dtype=dtype, target="cuda:sm_90")
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, 300)
        for batch in batches(300, 8, 32):
            losses.append(loss_of(run(batch[:, :-1]), batch))
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
            schedule.step()
        assert graphs.dtypes("linear").count(FP8) >= 8 * (dtype == "fp8")
        return torch.stack(losses[-50:]).mean().item()

    fp8, bf16 = final_loss("fp8"), final_loss("bf16")
    print(f"final loss: {fp8:.4f} in fp8, {bf16:.4f} in bf16")
    assert bf16 < 2.5 and fp8 == pytest.approx(bf16, rel=0.01)
