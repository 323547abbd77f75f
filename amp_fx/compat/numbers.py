"""Symbolic numbers."""

from typing import Any

import torch

from amp_fx.compat.sizes import bounded


def served_number(value: Any, wanted: int) -> float | None:
    """Evaluate a number with each symbolic size as near to `wanted` as it can be, with no guard.

    The result is None if `value` is no number, or depends on data or on a dynamic float.
    """
    if not isinstance(value, torch.SymInt | torch.SymFloat):
        return float(value) if isinstance(value, int | float) else None
    node: Any = value.node
    if node.is_nested_int():
        return None
    symbols = node.expr.free_symbols
    if not all(s.is_integer and s in node.shape_env.backed_var_to_val for s in symbols):
        return None
    try:
        number = node.expr.xreplace(bounded(symbols, value, wanted))
    except (ArithmeticError, ValueError):  # as in 1 / (a - b), where both become `wanted`
        return None
    return float(number) if isinstance(number, int | float) or number.is_Number else None
