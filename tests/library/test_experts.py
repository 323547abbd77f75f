"""The experts of transformers' mixture-of-experts models."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from transformers.integrations import moe  # noqa: F401  (it defines the op)

import amp_fx
from amp_fx import Policy
from amp_fx.cpu_kernels import library
from tests.recipes.models import gradients, prompt, text
from tests.support import BF16, FP16, FP32, Kernels, assert_rounded, error
from tests.support.no_cost_model import compiled, rewritten
from tests.support.slices import long
from tests.sweeps.architectures import build

GROUPED = "transformers::grouped_mm_fallback"


class Experts(nn.Module):
    def __init__(self, count=4, inner=24, outer=40, transposed=True):
        super().__init__()
        self.transposed = transposed
        shape = (outer, inner) if transposed else (inner, outer)
        self.weight = nn.Parameter(torch.randn(count, *shape))

    def forward(self, rows, ends):
        weight = self.weight.mT if self.transposed else self.weight
        return torch.ops.transformers.grouped_mm_fallback(rows, weight, offs=ends)


def evenly(rows, count=4, inner=24):
    return torch.randn(rows, inner), (torch.arange(1, count + 1) * rows // count).int()


@pytest.mark.parametrize("kernel", ["stock", "grouped", long("ours")])
@pytest.mark.parametrize("seed", range(8))
def test_the_op_agrees_with_transformers_own(seed, kernel):
    """With idle experts, rows past the last one, odd strides and values that are not finite."""
    own_kernel, grouped = kernel == "ours", kernel == "grouped"
    if own_kernel and not library.available():
        pytest.skip("this CPU does not have our kernels")
    torch.manual_seed(seed)
    count, inner, outer, length = torch.randint(1, 40, (4,)).tolist()
    inner, outer = (8 * inner, 8 * outer) if grouped else (inner, outer)
    model = Experts(count, inner, outer, transposed=seed % 2)
    rows = torch.randn(length, 2 * inner)[:, ::2].bfloat16().float().requires_grad_()
    ends = torch.randint(length + 1, (count,)).sort().values.int()
    with torch.no_grad():
        model.weight.copy_(model.weight.bfloat16())
        model.weight[ends.diff(prepend=ends.new_zeros(1)) == 0] = torch.nan
        rows[0, 0] = torch.inf if seed % 4 == 0 else 1
    weight = model.weight.mT if model.transposed else model.weight
    got = torch.ops.amp_fx.experts(rows, weight, ends, BF16, own_kernel, "", grouped)
    want, incoming = model(rows, ends), torch.randn(length, outer).bfloat16().float()
    results = [(y, *torch.autograd.grad(y, (rows, model.weight), incoming)) for y in (got, want)]
    if grouped:  # on some CPUs, PyTorch's bf16 matmul of depth 1 makes an infinity NaN
        results = [[t.where(t.isfinite(), torch.nan) for t in each] for each in results]
    torch.testing.assert_close(*results, rtol=2**-8, atol=1e-5, equal_nan=True)


def test_only_the_experts_that_are_read_are_cast():
    model, rows = Experts(), torch.randn(5, 24)
    ends = torch.tensor([0, 2, 2, 5], dtype=torch.int32)
    got, graphs = rewritten(model, rows, ends)
    assert_rounded(got, model(rows, ends))
    assert graphs.dtypes(GROUPED) == [BF16]
    with Kernels() as outside:
        graphs[0](*(x for x in _inputs(graphs[0], model, rows, ends)))
    assert "_to_copy" not in outside.calls and len(outside.calls["experts"]) == 1
    with torch.profiler.profile(record_shapes=True) as profile:
        torch.ops.amp_fx.experts(rows, model.weight.mT, ends, BF16, False, "")
    events = [
        (event.name, event.input_shapes[0]) for event in profile.events() if event.input_shapes
    ]
    assert events.count(("aten::_to_copy", [24, 40])) == 2


@pytest.mark.parametrize(
    ("options", "inner", "grouped"),
    [
        ({"target": "cuda:sm_90"}, 24, 3),
        ({"target": "cuda:sm_100"}, 24, 3),
        ({"target": "cuda:sm_90"}, 20, 0),
        ({"target": "cuda:sm_90", "dtype": "fp16"}, 24, 0),
        ({"target": "cuda:sm_80"}, 24, 0),
    ],
)
def test_a_gpu_with_a_grouped_kernel_runs_one_for_each_of_three_matmuls(options, inner, grouped):
    model, (rows, ends) = Experts(inner=inner), evenly(64, inner=inner)
    run, leaves = (
        compiled(model, inner="aot_eager", **options),
        (rows.requires_grad_(), model.weight),
    )
    want = torch.autograd.grad(model(rows, ends).square().sum(), leaves)
    run(rows, ends).sum().backward()
    with torch.profiler.profile() as profile:
        got = torch.autograd.grad(run(rows, ends).square().sum(), leaves)
    assert_rounded(got, want)
    assert [event.name for event in profile.events()].count("aten::_grouped_mm") == grouped


def _inputs(gm, *candidates):
    by_rank = {t.ndim: t for t in (candidates[0].weight, *candidates[1:])}
    return [by_rank[n.meta["example_value"].ndim] for n in gm.graph.find_nodes(op="placeholder")]


@pytest.mark.parametrize(
    ("rows", "options", "dtype"),
    [
        (4, {}, FP32),
        (4096, {}, BF16),
        (4096, {"target": "cpu:avx2"}, FP32),
        (4096, {"policy": "autocast"}, FP32),
        (4096, {"policy": Policy().with_rule(module="0", role="fp32")}, FP32),
        (4096, {"policy": Policy().with_rule(op=GROUPED, role="keep")}, FP32),
        (4, {"policy": Policy().with_rule(module="0", role="low", dtype="fp16")}, FP16),
        (4, {"policy": Policy().with_rule(op=GROUPED, role="low")}, BF16),
    ],
)
@pytest.mark.filterwarnings("ignore:.*no fast bfloat16")
def test_they_are_lowered_where_it_pays_and_the_policy_allows(rows, options, dtype):
    class Model(nn.ModuleList):
        def forward(self, *args):
            return self[0](*args)

    model, args = Model([Experts()]), evenly(rows)
    got, graphs = rewritten(model, *args, **{"cost_model": True, "target": "cpu:amx"} | options)
    assert graphs.dtypes(GROUPED) == [dtype]
    assert (error(got, model(*args)) == 0) == (dtype == FP32)


@pytest.mark.filterwarnings("ignore::amp_fx.AmpFxWarning")
def test_a_disabled_block_and_rewrite_leave_them_as_traced():
    model, args = Experts(), evenly(64)
    with torch.autocast("cpu", enabled=False):
        assert error(compiled(model)(*args), model(*args)) == 0
    traced = make_fx(model, tracing_mode="real")(*args)
    assert "amp_fx.experts" not in amp_fx.rewrite(traced, args, cost_model=False).code


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "options"), [("gpt_oss", {}), ("mixtral", {"inner": "inductor", "kernels": "amp_fx"})]
)
def test_a_model_trains_and_generates(name, options, set_up):
    (model, _), batch, inputs = build(name), text(), prompt()
    want = gradients(model.eval(), batch), model.generate(**inputs).logits
    set_up(model, cost_model=False, **options)
    with amp_fx.collect() as collected, Kernels() as kernels:
        assert_rounded(gradients(model, batch), want[0])
        assert_rounded(model.generate(**inputs).logits, want[1])
    assert kernels.calls["experts"] and "grouped_mm_fallback" not in kernels.calls
    assert len(collected.report.graphs) == 3
