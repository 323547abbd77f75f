"""Merge the two gradients of an embedding that is tied to the output layer.

Autograd scatters into a matrix of zeros and adds the layer's gradient: three passes over the
largest tensor of a language model. Scattering into the layer's gradient takes none. The rows of a
repeated token are summed first, as they were, so that no sum changes its order.
"""

import functools
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.cpu.operands import is_supported
from amp_fx.passes.device import AtenPassContext
from amp_fx.passes.graph import aten_graph as g
from amp_fx.passes.graph.aten_graph import aten, value

SCATTERS = (aten.index_put.default, compat.aten_op("_unsafe_index_put.default"))
_PUT, _IOTA = aten.index_put.default, torch.ops.prims.iota.default
_MASKED = compat.aten_op("_unsafe_masked_index_put_accumulate.default")


def merge_tied_gradients(graph: fx.Graph, context: AtenPassContext) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        for dense, sparse in (node.args, node.args[::-1]):
            if node.kwargs or not (isinstance(dense, fx.Node) and _scatters_into_zeros(sparse)):
                continue
            assert isinstance(sparse, fx.Node)
            if len(dense.users) == 1 and is_supported(node) and _alike(node, dense, sparse):
                g.replace(node, _scatter_into(dense, sparse, node))
                break


def _scatters_into_zeros(node: Any) -> bool:
    """Whether it is the backward of an embedding, which adds whole rows at one list of indices."""
    if not isinstance(node, fx.Node) or len(node.users) != 1:
        return False
    if compat.qualified_name(node.meta.get("original_aten")) != "aten::embedding_dense_backward":
        return False
    if not (node.target is _MASKED or (node.target in SCATTERS and node.args[3:] == (True,))):
        return False
    indices: Any = node.args[2 if node.target is _MASKED else 1]
    is_fixed = compat.same_shape(value(node).shape, g.hints(value(node).shape))
    return g.is_zeros(node.args[0]) and len(indices) == 1 and is_fixed


def _scatter_into(dense: fx.Node, sparse: fx.Node, before: fx.Node) -> fx.Node:
    call = functools.partial(g.call, before)
    arguments: Any = sparse.args[1:]
    (rows, width), cpu = g.hints(value(dense).shape), torch.device("cpu")
    if sparse.target is _MASKED:  # Inductor copies its target, but runs index_put in place
        mask, (index,), values = arguments
        index = call(aten.clamp_max.default, call(aten.clamp_min.default, index, -rows), rows - 1)
        zero = call(aten.full.default, [], 0, dtype=value(values).dtype, device=cpu)
        values = call(aten.where.self, mask, values, zero)
    else:
        (index,), values, _ = arguments
    index = call(aten.reshape.default, index, [-1])
    values = call(aten.reshape.default, values, [-1, width])
    count = value(index).shape[0]
    count = count if isinstance(count, int) else call(aten.sym_size.int, index, 0)
    integers: Any = {"dtype": torch.int64, "device": cpu}
    places = call(_IOTA, count, start=0, step=1, requires_grad=False, **integers)
    # One of each token's places collects its rows. The others add zero.
    table = call(aten.full.default, [rows], 0, **integers)
    collector = call(aten.index.Tensor, call(_PUT, table, [index], places), [index])
    zeros = call(aten.full.default, [count, width], 0, dtype=value(values).dtype, device=cpu)
    return call(_PUT, dense, [index], call(_PUT, zeros, [collector], values, True), True)


def _alike(*nodes: fx.Node) -> bool:
    first, *others = map(value, nodes)
    return all(
        t.dtype == first.dtype
        and compat.same_shape(t.shape, first.shape)
        and compat.same_strides(t, first)
        for t in others
    )
