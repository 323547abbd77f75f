"""Cast the slices of one tensor together, where a loop feeds them to a matmul one at a time.

Such a cast has no kernel to be fused into, and its offset is part of its code. So an unrolled loop
of 512 steps would compile, and launch, 512 different kernels.
"""

import collections
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.device import AtenPass, AtenPassContext
from amp_fx.passes.graph import aten_graph as g
from amp_fx.passes.graph import editing, walks
from amp_fx.passes.graph.aten_graph import CONVERT, RESHAPES, aten, value
from amp_fx.policy import formats, ops

FEWEST = 8  # slices. Fewer are more likely the queries, keys and values of one projection.
MAX_BYTES = 64 << 20  # of 16-bit slices that are made before they are needed

_RESHAPES = (*RESHAPES, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default)
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)


class _Family(NamedTuple):
    """What the slices that are cast together have in common."""

    base: fx.Node
    dim: int
    length: int
    dtype: torch.dtype
    is_backward: bool


def _key(context: AtenPassContext) -> str | None:
    lowered = (d.op in ops.MATRIX and d.dtype in formats.HALF for d in context.decisions.values())
    return "" if sum(lowered) >= FEWEST else None


def merge(graph: fx.Graph, _: AtenPassContext) -> None:
    """Replace the casts of each run of neighbouring slices by one cast."""
    place = {node: index for index, node in enumerate(graph.nodes)}
    families: dict[_Family, dict[int, list[fx.Node]]] = collections.defaultdict(dict)
    for cast in graph.find_nodes(op="call_function", target=CONVERT):
        if _is_unfused(cast) and not compat.is_checkpointed(cast) and (found := _slice(cast)):
            base, dim, start, length = found
            family = _Family(base, dim, length, value(cast).dtype, compat.is_backward_op(cast))
            families[family].setdefault(start, []).append(cast)
    for family, casts in families.items():
        for starts in _runs(family, sorted(casts)):
            first = min((cast for start in starts for cast in casts[start]), key=place.__getitem__)
            rows = _cast_together(family, starts, first)
            for row, start in enumerate(starts):
                for cast in casts[start]:
                    piece = g.call(cast, aten.select.int, rows, 0, row)
                    shaped = g.call(cast, aten.view.default, piece, list(value(cast).shape))
                    cast.replace_all_uses_with(shaped)
    # Only now, because one family's base can be another's cast.
    editing.erase_unused(c for casts in families.values() for each in casts.values() for c in each)


def _is_unfused(cast: fx.Node) -> bool:
    """Whether a downcast feeds a library call, and so would be a kernel of its own."""
    result, readers = value(cast), g.readers(cast)
    return (
        result.dtype in formats.HALF
        and g.is_static(result)
        and result.is_contiguous()
        and "stream" not in cast.meta.get("custom", {})
        and any(map(g.is_library_call, readers))
        and not g.escapes(cast)
    )


def _slice(cast: fx.Node) -> tuple[fx.Node, int, int, int] | None:
    """The base, dimension, start and length of the slice that is cast."""
    piece = walks.back(g.source(cast), lambda each: each.target in _RESHAPES)[-1]
    is_item = piece.target is operator.getitem
    cut = g.source(piece) if is_item else piece
    if cut.target not in (aten.select.int, aten.slice.Tensor, aten.unbind.int, *_SPLITS):
        return None
    base = g.source(cut)
    if cut.all_input_nodes != [base] or not g.is_static(value(base)):
        return None
    given = compat.arguments(cut)
    dim = given["dim"] % value(base).ndim
    indices = range(value(base).shape[dim])
    item: Any = piece.args[1] if is_item else None
    if cut.target is aten.slice.Tensor:
        taken = indices[given["start"] : given["end"] : given["step"]]
        return (base, dim, taken.start, len(taken)) if taken.step == 1 else None
    if cut.target in _SPLITS:
        lengths = [part.shape[dim] for part in value(cut)]
        return base, dim, sum(lengths[:item]), lengths[item]
    return base, dim, indices[item if is_item else given["index"]], 1


def _runs(family: _Family, starts: Sequence[int]) -> Iterator[list[int]]:
    """The starts of slices that follow one another with no gap, within the bounds."""
    base = value(family.base)
    most = MAX_BYTES // (2 * base.numel() // base.shape[family.dim] * family.length)
    if most < FEWEST:
        return
    for _, pairs in itertools.groupby(enumerate(starts), lambda p: p[1] - p[0] * family.length):
        run = [start for _, start in pairs]
        batches = (run[at : at + most] for at in range(0, len(run), most))
        yield from (batch for batch in batches if len(batch) >= FEWEST)


def _cast_together(family: _Family, starts: Sequence[int], before: fx.Node) -> fx.Node:
    """A contiguous tensor with one slice in each row."""
    base, dim, length, dtype, _ = family
    shape = list(value(base).shape)
    shape[dim : dim + 1] = len(starts), length
    order = [dim, *(each for each in range(len(shape)) if each != dim)]
    node = g.call(before, aten.slice.Tensor, base, dim, starts[0], starts[-1] + length)
    node = g.call(before, aten.view.default, node, shape)
    node = g.call(before, aten.permute.default, node, order)
    node = g.call(before, CONVERT, node, dtype)
    return g.call(before, aten.clone.default, node, memory_format=torch.contiguous_format)


MERGE = AtenPass(merge, _key)
