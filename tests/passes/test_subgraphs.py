import copy
import itertools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from amp_fx import Policy
from tests.support import BF16, FP32, assert_rounded, compiled, error, matrix_dtypes, rewritten
from tests.support.slices import long

N = 128  # at this size every matmul pays for its casts


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(N, N), nn.Tanh(), nn.Linear(N, N))

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False)


@pytest.mark.parametrize(
    ("inner", "ambient"),
    [
        *itertools.product(("eager", "aot_eager"), (False, True)),
        long("inductor", False),
        ("inductor", True),
    ],
)
def test_a_checkpointed_block_follows_the_policy_when_it_is_recomputed(inner, ambient):
    model, x = Checkpointed(), torch.randn(N, N)
    reference = copy.deepcopy(model)
    program = compiled(model, inner=inner, policy=Policy().with_rule(module="block.2", role="fp32"))
    if ambient:
        program = torch.autocast("cpu")(program)
    program(x).sum().backward()
    reference(x).sum().backward()
    assert_rounded(*([p.grad for p in m.parameters()] for m in (model, reference)))
    if inner != "eager":
        ran = matrix_dtypes(lambda: program(x).sum().backward())
        assert (ran.count(BF16), ran.count(FP32)) == (3, 3)


def test_the_enclosing_autocast_state_reaches_a_subgraph():
    model, x = Checkpointed(), torch.randn(N, N)

    def program(x):
        with torch.autocast("cpu", enabled=False):
            kept = model(x)
        return kept, model(x)

    got = compiled(program, inner="aot_eager")(x)
    assert torch.equal(got[0], model(x))
    assert_rounded(got[1], model(x))


@pytest.mark.parametrize("inner", ["eager", "aot_eager", long("inductor")])
def test_both_branches_of_cond_are_lowered(inner):
    def program(flag, x):
        return torch.cond(flag, lambda x: x @ x, lambda x: (x @ x.t()).relu(), (x,))

    x, branch = torch.randn(N, N), compiled(program, inner=inner, fullgraph=True)
    assert_rounded(branch(torch.tensor(True), x), x @ x)
    assert_rounded(branch(torch.tensor(False), x), (x @ x.t()).relu())


@torch.compiler.nested_compile_region
def region(x, w):
    return x @ w


@pytest.mark.parametrize("inner", ["aot_eager", long("inductor")])
def test_one_region_serves_call_sites_in_different_states(inner):
    def program(x, w):
        low = region(x, w)
        with torch.autocast("cpu", enabled=False):
            kept = region(x, w)
        return low, kept, region(x, w)

    x, w = torch.randn(N, N), torch.randn(N, N)
    low, kept, again = compiled(program, inner=inner, fullgraph=True)(x, w)
    assert error(kept, x @ w) < 1e-6
    assert_rounded([low, again], [x @ w] * 2)


class Regional(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(N, N)

    @torch.compiler.nested_compile_region
    def forward(self, x):
        return self.fc(x)


@pytest.mark.parametrize("block", [long(0), 1, long(2)])
def test_a_rule_for_one_block_reaches_only_that_blocks_region(block):
    model, x = nn.Sequential(*(Regional() for _ in range(3))), torch.randn(N, N, requires_grad=True)
    policy = Policy().with_rule(module=f"{block}.fc", role="fp32")
    program = compiled(lambda x: model(x), inner="inductor", policy=policy, fullgraph=True)
    with torch.no_grad():
        program(x)
        assert matrix_dtypes(program, x) == [FP32 if i == block else BF16 for i in range(3)]


def test_identical_regions_still_share_one_body():
    model = nn.Sequential(*(Regional() for _ in range(3)))
    policy = Policy().with_rule(module="*.fc", role="low")
    _, graphs = rewritten(model, torch.randn(N, N, requires_grad=True), policy=policy)
    assert "variant" not in graphs[0].code
    assert set(graphs.dtypes("linear")) == {BF16}


class Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return torch.linalg.vecdot(g[:, None], w), x.t() @ g  # vecdot relies on autocast's casts


@pytest.mark.parametrize("inner", ["eager", "aot_eager"])
def test_a_plain_autograd_function_differentiates_under_ambient_autocast(inner):
    x, w = (torch.randn(N, N, requires_grad=True) for _ in range(2))
    with torch.autocast("cpu"):
        out = compiled(lambda x, w: Project.apply(x, w), inner=inner)(x, w)
    assert_rounded(*(torch.autograd.grad(y.sum(), (x, w)) for y in (out, x @ w)))
    assert not torch.is_autocast_enabled("cpu")
