import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from amp_fx import Policy
from tests.support import error
from tests.support.no_cost_model import compiled
from tests.support.reported import Stack, explain, linears, overflowing

X = torch.linspace(-1, 1, 40).view(5, 8)


def last(report):
    return [node for node in report.nodes if node.kind == "compute"][-1]


@pytest.mark.parametrize("breaks", [False, True])
def test_a_nodes_error_is_that_of_a_real_run(breaks):
    model = nn.Sequential(*Stack(breaks=breaks).blocks)
    model[0].up = nn.Sequential(model[0].up, nn.Dropout())

    def seeded(function):
        torch.manual_seed(1)
        return function(X)

    want, got = seeded(model), seeded(compiled(model))
    stats = last(seeded(lambda x: explain(model, x, numerics=True))).numerics
    assert stats.error == pytest.approx(error(got, want), rel=1e-3)
    assert stats.error > 1e-4
    assert stats.largest == got.abs().max().item()
    assert (stats.underflow, stats.nonfinite) == (0, 0)


def test_a_large_value_is_sampled_but_its_range_is_exact():
    a, b = torch.randn(512, 8), torch.randn(8, 512)
    got = compiled(torch.mm)(a, b)
    stats = last(explain(torch.mm, a, b, numerics=True)).numerics
    assert stats.error == pytest.approx(error(got, a @ b), rel=0.05)
    assert stats.largest == got.abs().max().item()


def test_the_reference_is_float32_under_autocast_too():
    with torch.autocast("cpu"):
        report = explain(Stack(1), X, numerics=True)
    assert linears(report)["blocks.0.up"].numerics.error > 1e-4


def test_underflow_is_counted_for_values_casts_and_gradients():
    x, w = torch.tensor([[1e-9], [1.0], [1.0], [0.0]]), torch.ones(1, 2, requires_grad=True)
    report = explain(torch.mm, x, w, dtype="fp16", loss=lambda y: y.sum() * 1e-9)
    assert last(report).numerics.underflow == 0.25
    assert report.graphs[0].casts[0].numerics.underflow == 0.25
    assert (last(report).gradient.underflow, last(report).gradient.error) == (1, 1)


@pytest.mark.parametrize("breaks", [False, True])
def test_the_first_overflow_is_found_and_its_advice_works(breaks):
    model = overflowing(breaks)
    report = explain(model, X, dtype="fp16", numerics=True)
    found = report.first_nonfinite
    assert (found.phase, found.module, found.op) == ("forward", "blocks.1.down", "linear")
    assert "ends at 65504" in found.cause
    assert f"module='blocks.{'*' if breaks else 1}.down', role='fp32'" in found.advice
    repaired = explain(model, X, dtype="fp16", numerics=True, policy=report.repair.policy)
    assert repaired.first_nonfinite is None
    assert "blocks.1.down" in report.to_text(table=False)
    assert json.loads(report.to_json())["summary"]["first_nonfinite"]["node"] == found.node
    assert explain(model, X, dtype="bf16", numerics=True).first_nonfinite is None


def test_an_operand_that_overflows_is_blamed_on_its_reader():
    options = {"dtype": "fp16", "policy": "autocast-cuda"}  # the default policy protects it
    found = explain(lambda x: x.exp() @ x.T, 20 * X, numerics=True, **options).first_nonfinite
    assert found.op == "matmul"
    assert found.cause.startswith("its input exp is infinite in float16")


def test_an_overflow_inside_a_subgraph_is_found():
    model = overflowing()
    program = lambda x: checkpoint(model, x, use_reentrant=False)  # noqa: E731
    found = explain(program, X, dtype="fp16", numerics=True).first_nonfinite
    assert found.graph == "graph_0/wrap_body_0"
    assert found.module.endswith("blocks.1.down")


def test_an_overflow_in_backward_is_found():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    with torch.no_grad():
        model[1].weight.mul_(1e3)
        model[0].bias.zero_()
    options = {"dtype": "fp16", "loss": lambda y: y.sum() * 4096}
    found = explain(model, 1e-3 * X, **options).first_nonfinite
    assert (found.phase, found.module) == ("backward", "1")
    fixed = Policy().with_rule(role="fp32")
    assert explain(model, 1e-3 * X, policy=fixed, **options).first_nonfinite is None


@pytest.mark.parametrize(
    ("program", "phase", "op"),
    [
        (lambda x: (x @ x.T - 100).log().exp(), "forward", "log"),
        (lambda x: (x @ x.T + 100).exp().neg(), "forward", "exp"),
        (lambda x: (x @ x.T * 0).sqrt().sin(), "backward", "sqrt"),
    ],
)
def test_a_fault_that_float32_has_too_is_not_blamed_on_precision(program, phase, op):
    found = explain(program, X.clone().requires_grad_(), numerics=True).first_nonfinite
    assert (found.phase, found.op) == (phase, op)
    assert "not finite in float32 either" in found.advice


def test_a_bad_input_is_named():
    found = explain(Stack(1), X.log(), numerics=True).first_nonfinite
    assert (found.op, found.cause) == ("input", "this input of the graph is already NaN")


@pytest.mark.parametrize("policy", ["default", "autocast"])
def test_masks_and_unwritten_memory_are_no_faults(policy):
    def attend(x, given):
        scores = (x @ x.T).masked_fill(given < 0, float("-inf")) + given
        least = torch.empty(5, 5).fill_(torch.finfo(torch.float32).min).triu(1)
        return scores.softmax(-1) @ x + F.scaled_dot_product_attention(x, x, x, least)

    mask = torch.full((5, 5), float("-inf")).triu(1)
    report = explain(attend, X.clone().requires_grad_(), mask, policy=policy, numerics=True)
    assert report.first_nonfinite is None
    assert 1e-4 < last(report).numerics.error < 2e-2
