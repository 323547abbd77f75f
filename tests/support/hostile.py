"""Inputs that ordinary tests leave out, and a comparison that notices what they show."""

import math

import torch
from torch.utils._pytree import tree_leaves

from tests.support import error, strides


def oddly_strided(draw, *shape):
    """Normal values in a random order in memory, with gaps that hold NaN."""
    order = list(range(len(shape)))
    if draw.random() < 0.5:
        draw.shuffle(order)
    gap = draw.choice([0, 0, 1, 3])
    whole = torch.empty_permuted([n + gap for n in shape], order).fill_(math.nan)
    return whole[tuple(slice(gap, None) for _ in shape)].copy_(torch.randn(shape)).detach()


def poisoned(draw, tensor):
    """`tensor`, with one value made NaN or infinite."""
    place = tuple(draw.randrange(size) for size in tensor.shape)
    tensor.detach()[place] = draw.choice([math.nan, math.inf, -math.inf])
    return tensor


def assert_same_meaning(got, want, tolerance):
    """Dtypes, strides, aliases and the places of non-finite values are equal. The rest is close."""
    got, want = tree_leaves(got), tree_leaves(want)
    assert _aliases(got) == _aliases(want)
    for index, (a, b) in enumerate(zip(got, want, strict=True)):
        assert (a.dtype, a.shape, strides(a)) == (b.dtype, b.shape, strides(b)), index
        finite = b.isfinite()
        assert torch.equal(a.isfinite(), finite), index
        if b[finite].any():
            assert error(a[finite], b[finite]) < tolerance, index
            # One wrong element among millions does not show in a norm.
            assert (a - b)[finite].abs().max() < 4 * tolerance * b[finite].abs().max(), index


def _aliases(tensors):
    memory = [t.untyped_storage().data_ptr() for t in tensors]
    return [memory.index(each) for each in memory]


def written_then_differentiated(program, inputs):
    """The results and their gradients, after a write to the first result as a caller may do."""
    results = tree_leaves(program(*inputs))
    results[0].mul_(2)
    leaves = [t for t in inputs if t.requires_grad]
    probes = [torch.arange(t.numel()).view(t.shape).sin().to(t) for t in results]
    gradients = torch.autograd.grad(results, leaves, probes) if leaves else ()
    return [t.detach() for t in results], [g.contiguous().clone() for g in gradients]
