"""The masks of dropout, ReLU and pooling under a default compile, and downcast concatenations."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_fx
from tests.cpu.compiling import build, step
from tests.support import BF16, error, strides

pytestmark = pytest.mark.usefixtures("kernels")
LOW, EXACT = (amp_fx.Policy().with_rule(role=role) for role in ("low", "fp32"))


def saved_by(function, *args):
    """The result, and the dtype and size of each tensor that was saved for backward."""
    saved = []

    def pack(tensor):
        saved.append((tensor.dtype, tensor.numel()))
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        return function(*args), saved


def dropped(x, w):
    return F.dropout((x @ w).transpose(0, 1), 0.25)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_dropout_is_seeded_fresh_and_the_same_in_backward(winner, checkpointed):
    winner("amp_fx")
    program = (
        (lambda *xw: checkpoint(dropped, *xw, use_reentrant=False)) if checkpointed else dropped
    )
    # Before 2.13, Inductor itself fails on this checkpoint if its sizes are dynamic.
    run, seen = build(program, dynamic=not checkpointed, policy=LOW)
    for rows in (70,) if checkpointed else (70, 90):
        x, w = torch.ones(4, rows, 64, requires_grad=True), torch.eye(64)
        torch.manual_seed(0)
        out, saved = saved_by(run, x, w)
        assert strides(out) == strides(dropped(x, w))
        assert (out == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
        assert error(torch.autograd.grad(out.sum(), x)[0].transpose(0, 1), out) < 1e-2
        assert ((torch.uint8, x.numel()) in saved) != checkpointed
        assert not torch.equal(run(x, w), out)
        torch.manual_seed(0)
        assert torch.equal(run(x, w), out)
    assert seen.args("cpu_matmul")


def test_fallback_random_gives_the_masks_of_eager_mode(winner):
    def program(x):
        return F.dropout(F.scaled_dot_product_attention(x, x, x, dropout_p=0.3), 0.5)

    winner("amp_fx")
    x, results = torch.randn(2, 2, 64, 64), []
    for run in (build(program, fallback_random=True, policy=LOW)[0], program):
        torch.manual_seed(1)
        results.append(run(x))
    assert 1e-5 < error(*results) < 2e-2


class Pooled(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.conv, self.activation = nn.Conv2d(3, 16, 3, padding=1), activation

    def forward(self, x):
        return F.max_pool2d(self.activation(self.conv(x)), 3, 2, 1)


@pytest.mark.parametrize("activation", [F.relu, F.relu6])
def test_an_activation_before_pooling_saves_no_boolean_mask(winner, activation):
    winner("amp_fx")
    model, x = Pooled(activation), 4 * torch.randn(4, 3, 31, 32)
    run, seen = build(model, policy=EXACT)
    assert error(step(model, x, run=run), step(model, x)) < 1e-5
    _, saved = saved_by(run, x)
    assert torch.bool not in dict(saved)
    if activation is F.relu and seen.args("cpu_unpool"):  # the maxima give the mask
        assert max(size for _, size in saved) < 4 * 16 * 31 * 32


def test_gradients_that_the_program_itself_takes_stay_in_forward(winner):
    def program(x, w):
        inner = torch.func.grad(lambda x: (x @ w).relu().square().sum())(x)
        return (inner @ w).relu()

    winner("amp_fx")
    x, w = torch.randn(128, 64), torch.randn(64, 64, requires_grad=True)
    outs = build(program, policy=EXACT)[0](x, w), program(x, w)
    assert error(*((out, torch.autograd.grad(out.sum(), w)) for out in outs)) < 1e-5


@pytest.mark.parametrize("returned", [False, True])
def test_a_concatenation_is_downcast_in_parts_unless_its_whole_is_read(returned):
    def program(a, b, w):
        both = torch.cat([a.exp(), b @ w[:32]], 1)
        return both @ w, both if returned else a

    args = torch.randn(40, 32), torch.randn(40, 32), torch.randn(64, 32)
    joined = []

    def note(graph):
        cats = graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default)
        joined.extend(cat.meta["val"].dtype for cat in cats)

    got = build(program, policy=LOW, post_grad_custom_pre_pass=note)[0](*args)
    assert (joined == [BF16]) != returned
    assert 1e-5 < error(got, program(*args)) < 1e-2
