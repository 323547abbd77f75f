"""The casts of a loop's slices become one kernel."""

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx

from amp_fx.passes.apply import sliced_casts
from tests.cpu.compiling import step
from tests.support import BF16, assert_rounded
from tests.support.no_cost_model import compiled

STEPS = 9
CUTS = {
    "unbind": lambda x: x.unbind(0),
    "batch first": lambda x: [x[:, t] for t in range(STEPS)],
    "from the end": lambda x: [x[:, -1 - t] for t in range(STEPS)],
    "kept dimension": lambda x: [x[:, t : t + 1] for t in range(STEPS)],
    "windows": lambda x: [x[:, 2 * t + 1 : 2 * t + 3] for t in range(8)],
    "chunks": lambda x: x.split(2, dim=-2),
    "sizes": lambda x: x.split([2, *[1] * 16], dim=1)[1:],
    "reshaped": lambda x: [piece.unsqueeze(0) for piece in x.unbind(1)],
    "computed": lambda x: x.sin().unbind(1),
    "twice": lambda x: [*x.unbind(0), *x.unbind(0)],
}
APART = {
    "few": lambda x: x.unbind(0)[:3],
    "gaps": lambda x: [x[:, 2 * t] for t in range(STEPS)],
    "overlapping": lambda x: [x[:, t : t + 2] for t in range(STEPS)],
    "strided": lambda x: [x[:, t : t + 4 : 2] for t in range(STEPS)],
}


class Loop(nn.Module):
    def __init__(self, cut):
        super().__init__()
        self.cut, self.project = cut, nn.Linear(16, 8)

    def forward(self, x):
        return torch.stack([self.project(piece) for piece in self.cut(x)])


def casts_left(cut):
    """The casts in the ATen graph of a loop after the pass, which must not change a bit."""
    x, weight = torch.randn(STEPS, 18, 16), torch.randn(16, 8, dtype=BF16)

    def loop(x, weight):
        return [sliced_casts.CONVERT(piece, BF16) @ weight for piece in cut(x)]

    gm = make_fx(loop, tracing_mode="fake")(x, weight)
    sliced_casts.merge(gm.graph, None)
    gm.graph.lint()
    gm.recompile()
    assert all(map(torch.equal, gm(x, weight), loop(x, weight)))
    return len(gm.graph.find_nodes(op="call_function", target=sliced_casts.CONVERT))


@pytest.mark.parametrize("cut", CUTS)
def test_slices_that_follow_one_another_share_a_cast(cut):
    assert casts_left(CUTS[cut]) == 1


@pytest.mark.parametrize("cut", APART)
def test_other_slices_keep_their_own(cut):
    assert casts_left(APART[cut]) == len(APART[cut](torch.empty(STEPS, 18, 16)))


def test_no_more_than_the_bound_is_cast_early(monkeypatch):
    monkeypatch.setattr(sliced_casts, "MAX_BYTES", 8 * STEPS * 16 * 2)
    assert casts_left(lambda x: x.unbind(1)) == 2 + 2  # 8, 8, and the last two by themselves


@pytest.mark.parametrize("cut", ["batch first", pytest.param("computed", marks=pytest.mark.long)])
def test_an_unrolled_loop_compiles_to_a_few_kernels(cut):
    model, x = Loop(CUTS[cut]), torch.randn(4, 18, 16)
    fast = compiled(model, inner="inductor")
    got, (forward, _) = run_and_get_code(step, model, x, run=fast)
    assert forward.count("async_compile.cpp") <= 3
    assert_rounded(got, step(model, x))


@pytest.mark.long
@pytest.mark.parametrize("written_at", [3, STEPS - 1, 2 * STEPS - 1])
def test_a_write_in_the_loop_is_seen_by_the_steps_after_it(written_at):
    project, x = nn.Linear(16, 8), torch.randn(2 * STEPS, 4, 16)

    def loop(x):
        results = []
        for t, piece in enumerate(x.unbind(0)):
            results.append(project(piece))
            if t == written_at:
                x.mul_(-2)
        return torch.stack(results), x

    with torch.no_grad():
        assert_rounded(compiled(loop, inner="inductor")(x.clone()), loop(x.clone()))
