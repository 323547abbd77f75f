"""The casts of Inductor's forward and backward graphs for a GPU."""

import torch
from torch import fx

from amp_fx.passes.graph.aten_graph import CONVERT, aten, readers, value
from amp_fx.policy import formats


def is_gpu_cast(node: fx.Node) -> bool:
    """A cast between float32 and 16 bits, on a GPU's default stream."""
    if node.target is not CONVERT or "stream" in node.meta.get("custom", {}):
        return False
    result, source = value(node), value(node.all_input_nodes[0])
    if not isinstance(result, torch.Tensor) or not isinstance(source, torch.Tensor):
        return False
    kinds = {result.dtype, source.dtype}
    return result.is_cuda and any(kinds == {torch.float32, half} for half in formats.HALF)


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
