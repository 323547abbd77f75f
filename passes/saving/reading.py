"""What the passes over saved tensors ask about a node of an ATen graph."""

import math

from torch import fx

from amp_fx.passes.graph import aten_graph as g
from amp_fx.passes.graph import walks

_COPIES = {"_to_copy", "clone", "convert_element_type"}


def name_of(node: fx.Node) -> str:
    """The op's name, without its namespace and its overload."""
    return getattr(node.target, "__name__", node.op).partition(".")[0]


def elements(node: fx.Node) -> int:
    """The number of elements. With dynamic sizes, it does not depend on the first call."""
    return math.prod(g.typical(g.value(node).shape))


def storage_of(node: fx.Node) -> fx.Node:
    """The node that allocated this one's memory."""
    while base := g.viewed(node):
        node = base
    return node


def is_copy(node: fx.Node) -> bool:
    """Whether a node is a view, a clone or a floating-point cast of its first argument."""
    if name_of(node) in _COPIES:
        return g.value(node).is_floating_point()
    reads_raw_memory = name_of(node) == "as_strided" or node.target is g.aten.view.dtype
    return g.viewed(node) is not None and not reads_raw_memory


def is_copy_of_input(node: fx.Node) -> bool:
    return walks.back(node, is_copy)[-1].op in ("placeholder", "get_attr")
