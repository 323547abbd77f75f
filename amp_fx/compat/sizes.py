"""Symbolic sizes as SymPy expressions."""

from collections.abc import Iterable
from typing import Any

import sympy
import torch


def expression_of(size: int | torch.SymInt, hints: dict[sympy.Symbol, int]) -> sympy.Expr:
    """Adds no guard. The traced value of each symbol that has one goes into `hints`."""
    if not isinstance(size, torch.SymInt):
        return sympy.Integer(size)
    node: Any = size.node
    if node.is_nested_int():  # the ragged size of a jagged tensor
        return sympy.Dummy(positive=True)
    known = node.shape_env.backed_var_to_val
    hints.update({symbol: known[symbol] for symbol in node.expr.free_symbols if symbol in known})
    return node.expr


def bounded(symbols: Iterable[sympy.Symbol], size: Any, wanted: int) -> dict[Any, int]:
    """`wanted` for each symbol of the graph of `size`, or the nearest value that it can have."""
    ranges = size.node.shape_env.var_to_range
    return {s: int(max(ranges[s].lower, min(ranges[s].upper, wanted))) for s in symbols}


def served(size: int | torch.SymInt, wanted: int) -> int | None:
    """`size` with each symbol as near to `wanted` as it can be. None if it depends on data.

    Unlike the traced value, this does not depend on the request that happened to come first.
    """
    if not isinstance(size, torch.SymInt):
        return size
    hints: dict[sympy.Symbol, int] = {}
    expression = expression_of(size, hints)
    if not expression.free_symbols <= hints.keys():
        return None
    return max(1, int(expression.xreplace(bounded(hints, size, wanted))))
