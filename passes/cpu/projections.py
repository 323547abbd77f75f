"""Merge projections of one input, such as query, key and value, into one matmul.

That is faster only with few rows, where a call costs about as much as its work, and only for frozen
weights, which are joined once.
"""

from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.cpu.matmuls import FEW_ROWS
from amp_fx.passes.cpu.operands import Operand, is_supported
from amp_fx.passes.device import AtenPassContext
from amp_fx.passes.graph import aten_graph as g
from amp_fx.passes.graph import walks, weights
from amp_fx.passes.graph.aten_graph import CONVERT, RESHAPES, aten, value

MM, ADDMM = aten.mm.default, aten.addmm.default


def merge_projections(graph: fx.Graph, context: AtenPassContext) -> None:
    groups: dict[tuple[Any, ...], list[fx.Node]] = {}
    for node in graph.nodes:
        if node.target in (MM, ADDMM) and _may_merge(node) and not context.is_fixed(node):
            groups.setdefault((node.target, *_origin(node.args[-2])), []).append(node)
    for group in groups.values():
        if len(group) > 1:
            _merge(group)


def _may_merge(node: fx.Node) -> bool:
    arguments: Any = node.args
    *bias, _, weight = arguments
    if node.kwargs or not is_supported(node) or g.typical(value(node).shape)[0] > FEW_ROWS:
        return False
    columns = value(node).shape[1]
    rows = all(compat.same_shape(value(each).shape, [columns]) for each in bias)
    return isinstance(columns, int) and rows and all(Operand(n).is_frozen for n in (*bias, weight))


def _origin(node: Any) -> tuple[Any, ...]:
    """Return a key that equal inputs share, although each has its own casts and reshapes."""
    *steps, origin = walks.back(node, lambda each: each.target in (CONVERT, *RESHAPES))
    return origin, str(value(node).shape), *(value(s).dtype for s in steps if s.target is CONVERT)


def _merge(group: list[fx.Node]) -> None:
    first = group[0]
    assert callable(first.target)

    def joined(position: int, dim: int) -> fx.Node:
        parts = [_moved(node.args[position], first) for node in group]
        return weights.mark_frozen(g.call(first, aten.cat.default, parts, dim))

    bias = [joined(0, 0)] if first.target is ADDMM else []
    whole, start = g.call(first, first.target, *bias, first.args[-2], joined(-1, 1)), 0
    for node in group:
        end = start + value(node).shape[1]
        part = g.call(node, aten.slice.Tensor, whole, 1, start, end)
        g.replace(
            node, g.call(node, aten.clone.default, part, memory_format=torch.contiguous_format)
        )
        start = end


def _moved(node: Any, before: fx.Node) -> Any:
    """A weight's casts and views, taken again at the first of the projections."""
    if not isinstance(node, fx.Node) or node.op != "call_function":
        return node
    assert callable(node.target)
    args = fx.map_arg(node.args, lambda arg: _moved(arg, before))
    return g.call(before, node.target, *args)
