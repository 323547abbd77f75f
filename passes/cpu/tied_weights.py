"""The gradient of an embedding that is also the output layer.

Autograd scatters into a matrix of zeros and adds the layer's gradient: three passes over the
largest tensor of a language model. Scattering into the layer's gradient takes none.
"""

from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes import aten_graph as g
from amp_fx.passes.aten_graph import aten, value
from amp_fx.passes.cpu.operands import is_supported

SCATTERS = (aten.index_put.default, aten._unsafe_index_put.default)
_MASKED = aten._unsafe_masked_index_put_accumulate.default


def merge_gradients(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        for dense, sparse in (node.args, node.args[::-1]):
            if node.kwargs or not (isinstance(dense, fx.Node) and _scatters_into_zeros(sparse)):
                continue
            assert isinstance(sparse, fx.Node)
            if len(dense.users) == 1 and is_supported(node) and _alike(node, dense, sparse):
                g.replace(node, _scatter_into(dense, sparse, node))
                break


def _scatters_into_zeros(node: Any) -> bool:
    if not isinstance(node, fx.Node) or len(node.users) != 1 or not node.args:
        return False
    if node.target is _MASKED:
        indices: Any = node.args[2]
        static = isinstance(value(node).shape[0], int)
        return g.is_zeros(node.args[0]) and len(indices) == 1 and static
    return node.target in SCATTERS and g.is_zeros(node.args[0]) and node.args[3:] == (True,)


def _scatter_into(dense: fx.Node, sparse: fx.Node, before: fx.Node) -> fx.Node:
    arguments: Any = sparse.args[1:]
    if sparse.target is not _MASKED:
        assert callable(sparse.target)
        return g.call(before, sparse.target, dense, *arguments)
    # Inductor copies the target of the masked op, but runs index_put in place.
    mask, (index,), values = arguments
    rows = value(dense).shape[0]
    index = g.call(before, aten.clamp_min.default, index, -rows)
    index = g.call(before, aten.clamp_max.default, index, rows - 1)
    zero = g.call(
        before, aten.full.default, [], 0, dtype=value(values).dtype, device=torch.device("cpu")
    )
    values = g.call(before, aten.where.self, mask, values, zero)
    return g.call(before, aten.index_put.default, dense, [index], values, True)


def _alike(*nodes: fx.Node) -> bool:
    first, *others = map(value, nodes)
    return all(
        t.dtype == first.dtype
        and g.same_shape(t.shape, first.shape)
        and compat.same_strides(t, first)
        for t in others
    )
