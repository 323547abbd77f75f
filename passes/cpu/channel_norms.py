"""Keep Inductor from transposing an image that a norm reads with its channels last.

Near a convolution, Inductor stores a reused 4-d value with dimension 1 innermost. After a permute
to [batch, y, x, channel], as in ConvNeXt, that is the wrong one. So each reader gets a permute of
its own, and the reused value is the image before it. What is saved for backward keeps Inductor's
layout.
"""

import torch
from torch import fx

from amp_fx.passes.device import AtenPass, AtenPassContext
from amp_fx.passes.graph import walks
from amp_fx.passes.graph.aten_graph import CONVERT, aten, value
from amp_fx.policy import ops

_CHANNELS_LAST = [0, 2, 3, 1]
_FUSED = (aten.var_mean.correction, aten.mean.dim, CONVERT)


def permute_for_each_reader(graph: fx.Graph, _: AtenPassContext) -> None:
    if not graph.find_nodes(op="call_function", target=aten.convolution.default):
        return
    for node in reversed(list(graph.nodes)):
        if len(node.users) > 1 and _is_permuted_image(node) and all(map(_fuses, node.users)):
            for reader in list(node.users)[1:]:
                with graph.inserting_before(reader):
                    reader.replace_input_with(node, graph.node_copy(node))


def _is_permuted_image(node: fx.Node) -> bool:
    first = walks.back(node, lambda each: each.target in (CONVERT, aten.clone.default))[-1]
    is_permute = first.target is aten.permute.default and first.args[1] == _CHANNELS_LAST
    return bool(is_permute and value(node).is_cpu)


def _fuses(reader: fx.Node) -> bool:
    """Whether a reader computes its input as it goes. For any other, a second cast is stored."""
    return reader.target in _FUSED or torch.Tag.pointwise in getattr(reader.target, "tags", ())


def _key(context: AtenPassContext) -> str | None:
    convolves = any(each.op in ops.CONVOLUTION for each in context.decisions.values())
    return "" if convolves and any(each.type == "cpu" for each in context.devices) else None


PERMUTE = AtenPass(permute_for_each_reader, _key)
