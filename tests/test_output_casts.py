"""Large outputs are upcast outside the compiled graph, and behave as they did inside it."""

import pytest
import torch
import torch.nn.functional as F

from amp_fx import output_casts
from tests.support import BF16, FP32, Graphs, assert_rounded, compiled
from tests.support.slices import long


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(output_casts, "MIN_ELEMENTS", 64)


class Returned(Graphs):
    """Records the dtypes that the inner backend's graphs return."""

    def __call__(self, gm, inputs):
        def run(*args):
            results = gm(*args)
            self.dtypes = [each.dtype for each in results]
            return results

        return run


def inputs():
    torch.manual_seed(0)
    return torch.randn(2, 48, 96).requires_grad_(), (torch.randn(128, 96) / 4).requires_grad_()


def plain(x, w):
    logits = F.linear(x, w)
    return logits.logsumexp(-1).mean(), logits


def transposed(x, w):
    loss, logits = plain(x, w)
    return loss, logits.transpose(0, 2)


def own_cast(x, w):
    logits = F.linear(x.bfloat16(), w.bfloat16()).float()
    return logits.logsumexp(-1).mean(), logits


def with_view(x, w):
    loss, logits = own_cast(x, w)
    return loss, logits, logits[1]


def written(x, w):
    logits = F.linear(x.bfloat16(), w.bfloat16()).float()
    logits[0] += 1
    return logits.mean(), logits


def source_written(x, w):
    half = F.linear(x.bfloat16(), w.bfloat16())
    logits = half.float()
    half[0] += 1
    return half.float().mean(), logits


def two_results(x, w):
    return F.linear(x, w), F.linear(x * 2, w)


MOVED = {plain: 1, transposed: 1, own_cast: 1, two_results: 2}


@pytest.mark.parametrize("inner", [None, long("aot_eager"), long("inductor")])
@pytest.mark.parametrize("program", [*MOVED, with_view, written, source_written])
def test_values_strides_aliases_and_gradients_are_those_of_eager_mode(program, inner):
    given, returned = inputs(), Returned()
    got, want = compiled(program, inner=inner or returned)(*given), program(*given)
    if inner is None:
        assert returned.dtypes.count(BF16) == MOVED.get(program, 0)
    for ours, theirs in zip(got, want, strict=True):
        assert (ours.dtype, ours.stride()) == (FP32, theirs.stride())
        torch.testing.assert_close(ours, theirs, atol=0.1, rtol=0.02)
    if program is with_view:
        assert got[2].data_ptr() == got[1][1].data_ptr()
    ours, theirs = (
        torch.autograd.grad(sum(each.square().sum() for each in results), given)
        for results in (got, want)
    )
    assert all((a - b).norm() < 0.02 * b.norm() for a, b in zip(ours, theirs, strict=True))


def test_a_hook_on_the_output_sees_its_float32_gradient_and_may_change_it():
    def gradients(program):
        given, seen = inputs(), []
        logits = program(*given)[1]
        logits.register_hook(lambda gradient: seen.append(gradient.dtype) or 3 * gradient)
        found = torch.autograd.grad(logits.sum(), given)
        assert seen == [FP32]
        return found

    assert_rounded(gradients(compiled(plain, inner="aot_eager")), gradients(plain))


def test_a_write_to_the_output_leaves_the_gradients_of_the_loss_alone():
    given = inputs()
    loss, logits = compiled(plain, inner="aot_eager")(*given)
    logits.detach().zero_()
    assert_rounded(torch.autograd.grad(loss, given), torch.autograd.grad(plain(*given)[0], given))


@pytest.mark.parametrize("case", ["small", "no gradients", "one output"])
def test_an_upcast_that_costs_no_memory_stays_in_the_graph(case, monkeypatch):
    if case == "small":
        monkeypatch.undo()
    program = (lambda x, w: F.linear(x, w)) if case == "one output" else plain
    with torch.set_grad_enabled(case != "no gradients"):
        compiled(program, inner=(returned := Returned()))(*inputs())
    assert set(returned.dtypes) == {FP32}
