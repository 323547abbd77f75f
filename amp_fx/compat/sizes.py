"""Symbolic sizes as SymPy expressions."""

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
