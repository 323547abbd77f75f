import pytest
import sympy
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import amp_fx
from amp_fx.passes.graph import nodes
from amp_fx.passes.plan import costs
from tests.support import BF16, FP32, Graphs, matrix_dtypes
from tests.support.no_cost_model import compiled, rewritten

ZEN = {"cost_model": True, "target": "cpu:avx512_bf16"}


def planned(program, *args, op="linear", **options):
    (decision,) = rewritten(program, *args, **ZEN | options)[1].decisions(op)
    return decision


@pytest.mark.parametrize("target", ["cpu:avx512_bf16", "cpu:amx", "cuda:sm_80", "cuda:sm_90"])
@pytest.mark.parametrize("training", [False, True])
def test_few_rows_stay_float32_and_many_are_lowered(target, training):
    layer = nn.Linear(512, 1024)
    run = compiled(layer, dynamic=False, cost_model=True, target=target, dtype="bf16")
    with torch.set_grad_enabled(training):
        assert matrix_dtypes(run, torch.randn(1, 512)) == [FP32]
        assert matrix_dtypes(run, torch.randn(512, 512)) == [BF16]


def test_the_plan_gives_the_numbers():
    with torch.no_grad():
        decision = planned(nn.Linear(768, 3072), torch.randn(1, 768))
    assert (decision.role, decision.rule, decision.flops) == ("fp32", "cost model", 2 * 768 * 3072)
    assert "473 us in float32, against 237 us in bfloat16 and 709 us of casts" in decision.reason
    assert decision.seconds == pytest.approx(473e-6, rel=0.01)


def test_backward_counts():
    layer, x = nn.Linear(512, 512), torch.randn(40, 512)
    assert planned(layer, x).dtype == BF16
    with torch.no_grad():
        assert planned(layer, x).dtype == FP32


def test_a_frozen_weight_is_cast_for_free():
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        assert planned(nn.Linear(512, 512), torch.randn(1, 512)).dtype == BF16


def test_a_rule_and_the_program_outrank_the_cost_model():
    layer, x = nn.Linear(512, 512), torch.randn(1, 512)

    def asks(x):
        with torch.autocast("cpu", BF16):
            return layer(x)

    policy = amp_fx.Policy().with_rule(op="linear", role="low")
    assert planned(layer, x, policy=policy).dtype == planned(asks, x).dtype == BF16


def test_hardware_without_rates_lowers_what_the_policy_allows():
    assert planned(nn.Linear(64, 64), torch.randn(1, 64), target="xla").dtype == BF16


@pytest.mark.parametrize(
    ("target", "most"), [("cuda:sm_80", 8), ("cuda:sm_89", 96), ("cuda:sm_90", 8)]
)
def test_a_gpu_keeps_float32_only_for_products_that_wait_for_their_weight(target, most):
    layer = nn.Linear(4096, 4096, bias=False)
    with torch.no_grad():
        for rows, dtype in ((most, FP32), (most + 1, BF16)):
            gm = torch.export.export(layer, (x := torch.empty(rows, 4096),))
            plan = amp_fx.plan_of(amp_fx.rewrite(gm.module(), (x,), target=target, dtype="bf16"))
            assert [d.dtype for d in plan.walk() if d.flops] == [dtype]


@pytest.mark.parametrize(("kernels", "dtype"), [("auto", "bfloat16"), ("inductor", "float32")])
def test_a_weight_that_is_rounded_in_registers_costs_no_cast(kernels, dtype):
    layer = nn.Linear(512, 512)
    with torch.no_grad():
        for rows, want in ((1, "float32"), (24, dtype)):
            report = amp_fx.explain(layer, torch.randn(rows, 512), kernels=kernels, **ZEN)
            assert [node.dtype for node in report.nodes if node.flops] == [want]


def test_a_dynamic_size_with_a_small_bound_stays_float32():
    x = torch.randn(3, 512)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=4)
    assert planned(nn.Linear(512, 512), x).dtype == FP32


def test_without_onednn_nothing_is_lowered_until_it_is_on_again():
    run, x = compiled(lambda x: x @ x, cost_model=True), torch.randn(256, 256)
    with_it = matrix_dtypes(run, x)
    off = torch.backends.mkldnn.flags(False, allow_tf32=None, fp32_precision=None)
    with off, pytest.warns(amp_fx.AmpFxWarning, match="without oneDNN"):
        assert matrix_dtypes(run, x) == [FP32]
    assert matrix_dtypes(run, x) == with_it


@pytest.mark.parametrize("requests", [(500, 2, 3000), (2, 3000, 500)])
def test_dynamic_sizes_are_decided_for_a_large_request_without_guards(requests):
    graphs = Graphs()
    run = compiled(nn.Linear(256, 256), dynamic=True, inner=graphs, **ZEN)
    for rows in requests:
        run(torch.randn(rows, 256))
    assert graphs.dtypes("linear") == [BF16]
    assert "its sizes are dynamic" in graphs.decisions("linear")[0].reason
    (step,) = (s for s in nodes.describe_all(graphs[0]).values() if s.op == "linear")
    (rows,) = (expression := costs.flops(step, costs.Sizes())).free_symbols
    assert sympy.simplify(expression / rows) == 2 * 256 * 256


@pytest.mark.parametrize(
    ("program", "shapes"),
    [
        (torch.matmul, [(2, 1, 5, 7), (3, 7, 4)]),
        (torch.addmm, [(4,), (5, 7), (7, 4)]),
        (torch.baddbmm, [(2, 5, 4), (2, 5, 7), (2, 7, 4)]),
        (lambda a, b: torch.einsum("...ik,...jk->...ij", a, b), [(2, 5, 7), (2, 3, 7)]),
        (lambda a, b: torch.tensordot(a, b, 2), [(5, 2, 7), (2, 7, 3)]),
        (lambda x, w: F.conv2d(x, w, stride=2, groups=2), [(2, 4, 9, 9), (6, 2, 3, 3)]),
        (lambda x, w: F.conv_transpose1d(x, w, stride=2), [(2, 4, 9), (4, 5, 3)]),
        (F.scaled_dot_product_attention, [(2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4)]),
    ],
)
def test_flops_are_those_that_pytorch_counts(program, shapes):
    args = [torch.randn(shape) for shape in shapes]
    with FlopCounterMode(display=False) as counter:
        program(*args)
    (gm,) = rewritten(lambda *args: program(*args), *args)[1]
    assert sum(d.flops for d in amp_fx.plan_of(gm).walk()) == counter.get_total_flops() > 0
