"""A compiled block inside a checkpoint that Dynamo does not see, so backward calls it again."""

import contextlib
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import amp_fx
from tests.support import BF16, FP32, PINNED, Graphs, compiled, matrix_dtypes

N = 128  # at this size every matmul pays for its casts
KEEPING_MATMULS = functools.partial(
    create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]
)
CHECKPOINTS = {
    "plain": functools.partial(checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "selective": functools.partial(checkpoint, use_reentrant=False, context_fn=KEEPING_MATMULS),
    "nested": lambda f, x: checkpoint(
        lambda x: checkpoint(f, x, use_reentrant=False), x, use_reentrant=False
    ),
}
BLOCKS = {
    "none": contextlib.nullcontext,
    "enabled": functools.partial(torch.autocast, "cpu"),
    "disabled": functools.partial(torch.autocast, "cpu", enabled=False),
}


def gradient(program, x, around=contextlib.nullcontext):
    torch.manual_seed(0)
    x = x.detach().requires_grad_()
    with around():
        out = program(x)
    out.sin().sum().backward()
    return x.grad


@pytest.mark.parametrize("around", BLOCKS)
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_recomputing_runs_in_the_precision_of_the_forward_pass(kind, around):
    block, x = nn.Sequential(nn.Linear(N, N), nn.GELU(), nn.Linear(N, N)), torch.randn(N, N)
    fast = compiled(block, inner=(graphs := Graphs()))
    got = gradient(functools.partial(CHECKPOINTS[kind], fast), x, BLOCKS[around])
    assert len(graphs) == 1 + (kind == "reentrant")  # whose first run is without grad
    assert set(graphs.dtypes("linear")) == {FP32 if around == "disabled" else BF16}
    assert torch.equal(got, gradient(fast, x, BLOCKS[around]))


@pytest.mark.parametrize("around", ["none", "enabled"])
def test_a_disabled_block_inside_the_checkpoint_holds_when_recomputing(around):
    fast, x = compiled(nn.Linear(N, N), inner=(graphs := Graphs())), torch.randn(N, N)

    def both_ways(x):
        x = fast(x).float().sin()
        with BLOCKS["disabled"]():
            return fast(x).sin()

    got = gradient(functools.partial(CHECKPOINTS["plain"], both_ways), x, BLOCKS[around])
    assert graphs.dtypes("linear") == [BF16, FP32]
    assert torch.equal(got, gradient(both_ways, x, BLOCKS[around]))


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_disabled_block_around_it_holds_for_a_function_that_also_runs_bare(kind):
    fast, x = compiled(nn.Sequential(nn.Linear(N, N), nn.Tanh())), torch.randn(N, N)
    for around in (BLOCKS["none"], BLOCKS["disabled"], BLOCKS["none"]):
        got = gradient(functools.partial(CHECKPOINTS[kind], fast), x, around)
        assert torch.equal(got, gradient(fast, x, around))
    assert not torch.equal(got, gradient(fast, x, BLOCKS["disabled"]))


def test_a_disabled_block_in_a_backward_hook_holds():
    fast, x, seen = compiled(nn.Linear(N, N)), torch.randn(N, N), []

    @BLOCKS["disabled"]()
    def hook(gradient):
        seen.extend(matrix_dtypes(fast, gradient))

    out = fast(x)
    out.register_hook(hook)
    out.sum().backward()
    assert seen == [FP32]
    assert matrix_dtypes(fast, x) == [BF16]


@pytest.mark.parametrize("inner", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_a_block_with_composites_is_first_compiled_inside_a_checkpoint(dropout, inner):
    block, x = nn.TransformerEncoderLayer(N, 2, N, dropout), torch.randn(64, 4, N)
    fast = compiled(block, inner=inner)
    got = gradient(functools.partial(CHECKPOINTS["plain"], fast), x)
    assert torch.equal(got, gradient(fast, x))
    assert set(matrix_dtypes(fast, x)) == {BF16}


def test_saved_tensor_hooks_see_nothing_of_a_rewrite():
    block, x = nn.TransformerEncoderLayer(N, 2, N), torch.randn(64, 4, N)
    traced, saved = torch.fx.symbolic_trace(nn.Sequential(block)), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        lowered = amp_fx.rewrite(traced, (x,), **PINNED)
    assert not saved
    assert set(matrix_dtypes(lowered, x)) == {BF16}
