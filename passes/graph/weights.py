"""Which inputs of a graph are weights: the parameters and the buffers. All others are data."""

from collections.abc import Collection

from torch import fx, nn

from amp_fx import compat
from amp_fx.passes.graph import examples, module_names, nodes, strides, walks
from amp_fx.policy import ops

_MARK = "amp_fx_weight"  # on a weight of an ATen graph: whether Inductor will freeze it


def is_weight(node: fx.Node) -> bool:
    """Whether a node holds a parameter or a buffer."""
    return is_parameter(node) or node.op == "get_attr" or _is_read_from(node, "_buffers")


def is_parameter(node: fx.Node) -> bool:
    return isinstance(_held(node), nn.Parameter) or _is_read_from(node, "_parameters")


def is_trained(node: fx.Node) -> bool:
    """Whether a node holds a parameter that requires grad."""
    return isinstance(held := _held(node), nn.Parameter) and held.requires_grad


def is_frozen(node: fx.Node) -> bool:
    """Whether a node holds a parameter that does not require grad."""
    return isinstance(held := _held(node), nn.Parameter) and not held.requires_grad


def inductor_can_freeze(node: fx.Node) -> bool:
    """Whether Inductor's freezing would fold it, as it does only the weights of a module."""
    return module_names.owner_of(node) is not None


def can_freeze(node: fx.Node) -> bool:
    """Whether ``freeze=True`` applies to it: an input that is a dense parameter of a module."""
    if node.op != "placeholder" or not examples.is_float(node) or not is_parameter(node):
        return False
    value = examples.tensor(node)
    is_fixed = all(isinstance(size, int) and size for size in value.shape)
    return is_fixed and inductor_can_freeze(node) and strides.dense_order(value) is not None


def behind(node: fx.Node) -> fx.Node | None:
    """The weight that a node is, or is a view or a cast of."""
    origin = walks.back(node, lambda each: nodes.of(each).op in nodes.VIEWS | ops.CAST)[-1]
    return origin if is_weight(origin) else None


def _held(node: fx.Node) -> object:
    """Only Dynamo's example values have the class of the tensor that they stand for."""
    gm = node.graph.owning_module
    if node.op == "get_attr" and gm is not None:
        return examples.attribute(gm, node)
    return examples.value_of(node)


def _is_read_from(node: fx.Node, container: str) -> bool:
    """Dynamo names an input after its source. In a subgraph, only that name is left of it."""
    if node.op != "placeholder":
        return False
    source = compat.source_name(node)
    return f"{container}_" in node.name if source is None else f".{container}" in source


# The inputs of Inductor's graphs have lost their classes and sources, so they are marked first.


def mark(graph: fx.Graph, parameters: Collection[int], *, freezing: bool) -> None:
    """Mark the weights of a joint graph that it does not write.

    Args:
        graph: Forward and backward in ATen ops.
        parameters: The positions of the parameters among the inputs of Dynamo's graph.
        freezing: Whether Inductor is going to freeze this graph.
    """
    for node in (*graph.find_nodes(op="placeholder"), *graph.find_nodes(op="get_attr")):
        written = any(compat.written_arguments(user.target) for user in node.users)
        if compat.is_state(node, parameters) and not written:
            node.meta[_MARK] = freezing and compat.is_state(node, ())


def mark_frozen(node: fx.Node) -> fx.Node:
    """Mark a new node that is computed from frozen weights alone."""
    node.meta[_MARK] = True
    return node


def is_marked(node: fx.Node) -> bool:
    """Whether a node is a weight that stays as it is until backward ends."""
    return _MARK in node.meta


def is_marked_frozen(node: fx.Node) -> bool:
    """Whether Inductor's freezing will turn a node into a constant."""
    return node.meta.get(_MARK, False)
