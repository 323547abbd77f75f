"""What an input of a graph is: a parameter, a buffer or data."""

import torch

from amp_fx.passes.graph import examples
from amp_fx.passes.graph.nodes import NodeInfo


def _held(info: NodeInfo) -> object:
    """Only Dynamo's example values are of the class of the tensor that they stand for."""
    gm = info.node.graph.owning_module
    if info.node.op == "get_attr" and gm is not None:
        return examples.attribute(gm, info.node)
    return examples.value_of(info.node)


def is_parameter(info: NodeInfo) -> bool:
    return isinstance(_held(info), torch.nn.Parameter) or _is_in(info, "parameters")


def is_buffer(info: NodeInfo) -> bool:
    """A tensor that the model holds, if it is no parameter."""
    return info.node.op == "get_attr" or _is_in(info, "buffers")


def is_frozen(info: NodeInfo) -> bool:
    held = _held(info)
    return isinstance(held, torch.nn.Parameter) and not held.requires_grad


def _is_in(info: NodeInfo, container: str) -> bool:
    """Dynamo names an input after its source. In a subgraph, only that name is left of it."""
    return info.node.op == "placeholder" and f"_{container}_" in info.node.name
