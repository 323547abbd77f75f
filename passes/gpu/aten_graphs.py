"""Reading the ATen graphs that Inductor hands to a post-grad pass."""

from typing import Any

import torch
from torch import fx

from amp_fx import dtypes

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default
# Views that keep every element once.
_VIEWS = {aten.permute, aten.t, aten.view, aten.reshape, aten.squeeze, aten.unsqueeze, aten.alias}
_PARTIAL_VIEWS = {aten.slice, aten.select, aten.expand}


def value(node: fx.Node) -> Any:
    return node.meta.get("val")


def is_gpu_cast(node: fx.Node) -> bool:
    """A cast between float32 and 16 bits, on a GPU's default stream."""
    if node.target is not CAST or "stream" in node.meta.get("custom", {}):
        return False
    result, source = value(node), value(node.all_input_nodes[0])
    if not isinstance(result, torch.Tensor) or not isinstance(source, torch.Tensor):
        return False
    kinds = {result.dtype, source.dtype}
    return result.is_cuda and any(kinds == {torch.float32, half} for half in dtypes.HALF)


def is_view(node: fx.Node, *, whole: bool = False) -> bool:
    called = getattr(node.target, "overloadpacket", None)
    if called in _VIEWS:
        return node.target is not aten.view.dtype
    return not whole and called in _PARTIAL_VIEWS


def past_views(node: fx.Node, *, whole: bool = False) -> tuple[fx.Node, list[fx.Node]]:
    """The node that made this memory, and the views that lead from it to `node`."""
    views: list[fx.Node] = []
    while is_view(node, whole=whole):
        views.insert(0, node)
        node = node.all_input_nodes[0]
    return node, views


def readers(node: fx.Node) -> list[fx.Node]:
    """The nodes that read this memory, directly or through views."""
    found = []
    for user in node.users:
        found += readers(user) if is_view(user) else [user]
    return found


def is_only_returned(node: fx.Node) -> bool:
    return {user.op for user in readers(node)} == {"output"}


def is_backward(graph: fx.Graph) -> bool:
    return any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder"))


def empty_like(graph: fx.Graph, model: fx.Node) -> fx.Node:
    like = value(model)
    keywords = {"dtype": like.dtype, "device": like.device}
    node = graph.call_function(aten.empty_strided.default, (like.shape, like.stride()), keywords)
    node.meta["val"] = like
    return node
