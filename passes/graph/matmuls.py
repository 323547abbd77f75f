"""Read the operands of a matmul or another matrix op, however the program spells it."""

from typing import Any, NamedTuple

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.graph import examples
from amp_fx.passes.graph.nodes import NodeInfo
from amp_fx.policy import ops

FEW_COLUMNS = 16
WITH_ADDEND = ("addmm", "_addmm_activation", "addmv", "baddbmm", "addbmm")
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
    """The operands of an unscaled ``left @ right + addend``, or None for any other node."""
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


def float_arguments(info: NodeInfo) -> list[fx.Node]:
    """The floating arguments of a matrix op, in order, without attention's mask."""
    given: list[fx.Node] = []
    fx.map_arg((info.node.args, info.node.kwargs), given.append)
    floats = [node for node in given if node in info.floats]
    return floats[:3] if info.op in ops.ATTENTION else floats


def factors(info: NodeInfo) -> tuple[list[fx.Node], Any]:
    """What any matrix op multiplies, and the bias or other addend that it adds to the result."""
    given = float_arguments(info)
    if info.op in WITH_ADDEND:
        return given[1:], info.first
    if info.op == "linear" or info.op in ops.CONVOLUTION:
        named = [info.argument(0, "input"), info.argument(1, "weight")]
        return [node for node in named if node in given], info.argument(2, "bias")
    return given, None


def is_transposed_convolution(info: NodeInfo) -> bool:
    return "transpose" in str(info.op) or info.argument(6, "transposed") is True


def has_few_columns(info: NodeInfo) -> bool:
    """Whether a matmul or a convolution gives only a few values for each row or pixel."""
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
