"""The operands of a matrix product, however the program spells it."""

from typing import Any, NamedTuple

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.graph import examples, module_names, nodes
from amp_fx.passes.graph.nodes import ITEM, NodeInfo
from amp_fx.policy import ops

FEW_COLUMNS = 16
_ARGUMENTS = {
    "linear": ("input", "weight", "bias"),
    "matmul": ("input", "other"),
    "mm": ("input", "mat2"),
    "bmm": ("input", "mat2"),
    "addmm": ("input", "mat1", "mat2"),
    "baddbmm": ("input", "batch1", "batch2"),
}


class Operands(NamedTuple):
    left: fx.Node
    right: fx.Node
    addend: fx.Node | None


def operands(info: NodeInfo) -> Operands | None:
    """None unless the node is ``left @ right``, perhaps plus an addend, with nothing scaled."""
    node, names = info.node, _ARGUMENTS.get(info.op or "", ())
    if not names or "rmatmul" in str(node.target) or info.layer is not None:
        return None
    if len(node.args) > len(names) or not set(node.kwargs) <= set(names):
        return None
    given = [info.argument(*where) for where in enumerate(names)]
    if info.op in ("addmm", "baddbmm"):
        given = [*given[1:], given[0]]
    left, right, addend = [*given, None][:3]
    if isinstance(left, fx.Node) and isinstance(right, fx.Node):
        return Operands(left, right, addend) if isinstance(addend, fx.Node | None) else None
    return None


def has_few_columns(info: NodeInfo) -> bool:
    """Whether a product or a convolution gives only a few values for each row or pixel."""
    if info.op not in ops.MATRIX - ops.ATTENTION or not info.results:
        return False
    shape, dim = info.results[0].shape, -1
    if info.op in ops.CONVOLUTION:
        weight = examples.tensor(info.argument(1, "weight"))
        dim = -1 if weight is None or info.op == "conv_tbc" else 1 - weight.dim()
    elif info.op != "einsum" and (right := examples.tensor(_right_of(info))) is not None:
        shape = shape if right.dim() > 1 else torch.Size()
    return not shape or compat.known_true(shape[dim] <= FEW_COLUMNS)


def _right_of(info: NodeInfo) -> Any:
    found = operands(info)
    return found.right if found else info.floats[-1] if info.op in ("mv", "addmv") else None


def is_weight(node: fx.Node) -> bool:
    """Whether this is an input that holds a parameter or a buffer."""
    is_parameter = isinstance(examples.value_of(node), torch.nn.Parameter)
    return is_parameter or module_names.owner_of(node) is not None


def weight_behind(node: fx.Node) -> fx.Node | None:
    """The parameter or buffer that this node is, or is a view or a cast of."""
    info = nodes.of(node)
    while info.first is not None and info.op in ops.ANY_VIEW | ops.CAST | {ITEM}:
        info = nodes.of(info.first)
    return info.node if is_weight(info.node) else None
