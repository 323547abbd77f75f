"""Keep masks in memory as bytes.

Inductor's C++ stores and loads a boolean tensor one element at a time, which can take longer than
the layer's matmul. The same mask as uint8 is vectorized, and no larger.
"""

import math

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.cpu.operands import is_supported
from amp_fx.passes.device import AtenPassContext
from amp_fx.passes.graph import aten_graph as g
from amp_fx.passes.graph.aten_graph import CONVERT, aten, value

_MIN_ELEMENTS = 1 << 12
_COMPARISONS = (aten.gt, aten.ge, aten.lt, aten.le)
_COMBINATIONS = (aten.bitwise_or, aten.bitwise_and, aten.logical_or, aten.logical_and)
_READERS = (aten.where.self, aten.mul.Tensor, CONVERT)


def save_masks_as_bytes(graph: fx.Graph, context: AtenPassContext) -> None:
    """Convert the masks of dropout and of activations that forward saves for backward."""
    for mask in sorted(_from_comparisons(graph) - compat.needing_gradients(graph)):
        readers = [u for u in mask.users if u.target in _READERS and compat.is_backward_op(u)]
        is_large = math.prod(g.typical(value(mask).shape)) >= _MIN_ELEMENTS
        if readers and is_large and not compat.is_checkpointed(mask):
            unpacked = _unpack(_pack(mask), min(readers))
            compat.kept_in_backward(g.source(unpacked))
            for reader in readers:
                reader.replace_input_with(mask, unpacked)


def _from_comparisons(graph: fx.Graph) -> set[fx.Node]:
    found: set[fx.Node] = set()
    for node in graph.nodes:
        called, inputs = getattr(node.target, "overloadpacket", None), node.all_input_nodes
        compares = called in _COMPARISONS and is_supported(*inputs)
        if compares or (called in _COMBINATIONS and found.issuperset(inputs)):
            found.add(node)
    return found


def _pack(mask: fx.Node) -> fx.Node:
    """Convert a mask to uint8 through float32, because the direct cast is not vectorized."""
    place, scalar = mask.next, {"dtype": torch.float32, "device": value(mask).device}
    one, zero = (g.call(place, aten.full.default, [], n, like=mask, **scalar) for n in (1, 0))
    numbers = g.call(place, aten.where.self, mask, one, zero, like=mask)
    return g.call(place, CONVERT, numbers, torch.uint8, like=mask)


def _unpack(packed: fx.Node, before: fx.Node) -> fx.Node:
    numbers = g.call(before, CONVERT, packed, torch.float32)
    return g.call(before, aten.gt.Scalar, numbers, 0.5)
