"""Keep strides as they were traced.

A cast makes an expanded or stepped tensor dense. An op may then lay its result out in
another order, and a later ``.view`` would fail.
"""

import itertools
from collections.abc import Sequence

from torch import fx

from amp_fx import compat
from amp_fx.passes.context import Context
from amp_fx.passes.graph import examples, strides
from amp_fx.passes.graph.nodes import NodeInfo
from amp_fx.policy import ops


def may_change(info: NodeInfo, recast: Sequence[fx.Node], context: Context) -> bool:
    """Whether a node's result could get other strides once the `recast` inputs are cast."""
    if info.in_place or info.dtype is None or info.device is None:
        return False
    if info.op in ops.ATTENTION and not context.runs_on_cpu(info.device):
        return True  # each dtype has its own choice of kernels, and they differ in layout
    if recast and info.op in ops.CONVOLUTION and info.results[0].dim() == 5:
        return True  # not every 3-d kernel keeps channels last
    loose = [
        t
        for t in map(examples.value_of, recast)
        if compat.is_plain(t) and strides.dense_order(t) is None
    ]
    if info.op in ops.PROMOTING:  # pointwise ops follow the order of strides, which a cast keeps
        return any(compat.known_equal(stride, 0) for t in loose for stride in t.stride())
    return bool(loose)


def needs_folding(info: NodeInfo, context: Context) -> bool:
    """Whether a linear layer's input must be made contiguous, to be one matrix with many rows.

    PyTorch makes that copy itself if the weight requires grad. Under no_grad a cast of the weight
    does not, and it is then copied once for each batch entry of a far slower bmm.
    """
    weight = info.argument(1, "weight" if info.op == "linear" else "other")
    if info.op not in ("linear", "matmul") or info.first is None or not info.node.args:
        return False
    rows, matrix = examples.value_of(info.first), examples.value_of(weight)
    if not compat.is_plain(rows) or matrix.dim() != 2:
        return False
    if context.options.policy.mimics_autocast and not matrix.requires_grad:
        return False  # autocast runs the bmm, whose bits may differ
    outer = list(range(rows.dim() - 1))
    if examples.OURS not in info.node.meta:  # in a symbolic_trace graph, a size of 1 may yet grow
        outer = [dim for dim in outer if not compat.known_equal(rows.shape[dim], 1)]
    return not all(
        compat.known_equal(rows.stride(a), rows.stride(b) * rows.shape[b])
        for a, b in itertools.pairwise(outer)
    )
