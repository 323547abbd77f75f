"""The dataflow rules see into subgraphs and past graph breaks, and stop at a residual stream."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_fx
from tests.support import BF16, FP32, error
from tests.support.no_cost_model import rewritten


def saved(function, *args):
    return checkpoint(function, *args, use_reentrant=False)


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


@pytest.mark.parametrize(
    "program",
    [
        lambda x, w: saved(torch.sin, x @ w),
        lambda x, w: saved(torch.matmul, x, w).cos(),
        lambda x, w: saved(lambda a: saved(torch.sin, a * 2), saved(torch.matmul, x, w)),
        lambda x, w: saved(lambda b, a: (b + 1, a.sin()), w, x @ w)[1],
        lambda x, w: torch.cond(x.sum() > 0, lambda a: a.sin(), lambda a: a * 2, (x @ w,)),
        lambda x, w: torch.cond(x.sum() < 0, torch.mm, lambda a, b: -a @ b, (x, w)).sin(),
        lambda x, w: Sine.apply(x @ w),
    ],
)
def test_angles_are_seen_across_the_edge_of_a_subgraph(program):
    args = torch.rand(64, 32, requires_grad=True), 30 * torch.randn(32, 48)
    got, graphs = rewritten(program, *args)
    assert error(got, program(*args)) < 1e-5
    assert {d.decider for op in ("matmul", "mm") for d in graphs.decisions(op)} == {"angles"}


def test_an_ordinary_layer_beside_a_subgraph_is_lowered():
    def program(x, w):
        return saved(lambda a, b: (a.relu() @ w, b.sin()), x @ w, x)

    _, graphs = rewritten(program, torch.rand(64, 32, requires_grad=True), torch.randn(32, 32))
    assert graphs.dtypes("matmul") == [BF16, BF16]


def checked(x):
    if x.isnan().any():
        raise ValueError("NaN in the input")
    return x


class Features(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.layer = body, nn.Linear(32, 48)
        self.register_buffer("fixed", 30 * torch.randn(32, 48))
        self.frozen = nn.Parameter(30 * torch.randn(32, 48), requires_grad=False)

    def forward(self, x):
        return self.body(self, x)


def wave(x):
    return x.sin()


def in_a_callee(m, x):
    return checked(x) @ m.fixed


@pytest.mark.parametrize(
    ("body", "dtype"),
    [
        (lambda m, x: wave(checked(x @ m.fixed)), FP32),
        (lambda m, x: wave(checked(x @ m.frozen)), FP32),
        (lambda m, x: wave(checked(30 * m.layer(x))), FP32),
        (lambda m, x: checked(m.layer(x)).cos(), FP32),
        (lambda m, x: wave(in_a_callee(m, x)), FP32),
        (lambda m, x: checked(m.layer(x)).relu(), BF16),
        (lambda m, x: checked(m.layer(x.sin())).relu(), BF16),
    ],
)
def test_what_looks_like_angles_is_protected_before_a_graph_break(body, dtype):
    model, x = Features(body), torch.rand(64, 32)
    got, graphs = rewritten(model, x)
    assert graphs.dtypes("matmul") + graphs.dtypes("linear") == [dtype]
    assert error(got, model(x)) < 1e-2
    report = amp_fx.explain(model, (x,), numerics=True, cost_model=False)
    assert (report.coverage, report.error > 1e-5) == (dtype == BF16, dtype == BF16)


def test_the_last_graph_of_a_call_has_nothing_ahead():
    def program(x):
        x = checked(checked(x).sin())
        return x @ torch.ones(32, 32).tril()

    assert rewritten(program, torch.rand(64, 32))[1].dtypes("matmul") == [BF16]


@pytest.mark.parametrize(
    "end",
    [
        lambda x: x.topk(3, dim=1).values,
        lambda x: x.argmax(-1),
        torch.sin,
        lambda x: (x.abs() + 1e-6).log(),
        lambda x: 1 / x,
        lambda x: (x * 50).softmax(-1),
        lambda x: x.long(),
        torch.linalg.svdvals,
    ],
)
@pytest.mark.parametrize("in_place", [False, True])
def test_no_rule_spreads_down_a_residual_stream(end, in_place):
    def program(x, w):
        for _ in range(4):
            branch = F.gelu(F.layer_norm(x, (32,)) @ w) @ w
            x = branch.add_(x) if in_place else x + branch
        return end(x)

    _, graphs = rewritten(program, torch.randn(2, 16, 32), torch.randn(32, 32) / 6, check=False)
    assert graphs.dtypes("matmul") == [BF16] * 8


def test_steps_that_refine_a_few_coordinates_are_no_such_stream():
    def program(x, up, down):
        for _ in range(3):
            x = x + (x @ up).relu() @ down
        return (x * 100).long()

    _, graphs = rewritten(program, torch.randn(8, 6), torch.randn(6, 32), torch.randn(32, 6))
    assert graphs.dtypes("matmul") == [BF16, FP32] * 3
