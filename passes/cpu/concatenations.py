"""Downcast the inputs of a ``cat`` whose float32 result is only ever downcast.

On a CPU Inductor writes a concatenation to memory, so a cast after it is a pass of its own. A cast
before it is fused into the part's source, and the bits are the same.
"""

from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.cpu.operands import is_supported
from amp_fx.passes.device import AtenPassContext
from amp_fx.passes.graph import aten_graph as g
from amp_fx.passes.graph import editing
from amp_fx.passes.graph.aten_graph import CONVERT, aten, value


def cast_before_cat(graph: fx.Graph, context: AtenPassContext) -> None:
    for cat in reversed(graph.find_nodes(op="call_function", target=aten.cat.default)):
        parts: Any = cat.args[0]
        casts = list(cat.users)
        if not casts or not all(map(_is_downcast, casts)) or not is_supported(cat, *parts):
            continue
        if len(casts) > 1 and any(map(g.escapes, casts)):  # they must stay separate tensors
            continue
        joined = g.call(cat, aten.cat.default, [_downcast(p, cat) for p in parts], *cat.args[1:])
        if cat.kwargs or not all(compat.same_strides(value(joined), value(c)) for c in casts):
            editing.erase_unused([joined])
            continue
        for cast in casts:
            g.replace(cast, joined)


def _is_downcast(node: fx.Node) -> bool:
    if node.target is not CONVERT:
        return False
    return (value(g.source(node)).dtype, value(node).dtype) == (torch.float32, torch.bfloat16)


def _downcast(part: fx.Node, before: fx.Node) -> fx.Node:
    is_half = value(part).dtype == torch.bfloat16
    return part if is_half else g.call(before, CONVERT, part, torch.bfloat16)
