"""Symbolic sizes and numbers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from amp_fx.compat.lazy import sympy


def expression_of(size: int | torch.SymInt, hints: dict[sympy.Symbol, int]) -> sympy.Expr:
    """Return `size` in sympy, with no guard. Its symbols' traced values go into `hints`."""
    if not isinstance(size, torch.SymInt):
        return sympy.Integer(size)
    node: Any = size.node
    if node.is_nested_int():  # the ragged size of a jagged tensor
        return sympy.Dummy(positive=True)
    known = node.shape_env.backed_var_to_val
    hints.update({symbol: known[symbol] for symbol in node.expr.free_symbols if symbol in known})
    return node.expr


def bounded(symbols: Iterable[sympy.Symbol], size: Any, wanted: int) -> dict[Any, int]:
    """Map each symbol to `wanted`, clamped to the symbol's range in the graph of `size`."""
    ranges = size.node.shape_env.var_to_range
    return {s: int(max(ranges[s].lower, min(ranges[s].upper, wanted))) for s in symbols}


def served(size: int | torch.SymInt, wanted: int) -> int | None:
    """Evaluate `size` with each symbol as near to `wanted` as it can be.

    Unlike the traced value, this does not depend on the request that happened to come first. The
    result is None if the size depends on data.
    """
    if not isinstance(size, torch.SymInt):
        return size
    hints: dict[sympy.Symbol, int] = {}
    expression = expression_of(size, hints)
    if not expression.free_symbols <= hints.keys():
        return None
    return max(1, int(expression.xreplace(bounded(hints, size, wanted))))


def hint(value: Any) -> Any:
    """Return a symbolic number's traced value (None if it depends on data), or else `value`."""
    is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return value.node.hint if is_symbolic else value


def size_hint(size: int | torch.SymInt) -> int | None:
    """Return the `hint` of a size as an int. It adds no guard."""
    return None if hint(size) is None else int(hint(size))


def known_true(condition: bool | torch.SymBool) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def known_equal(a: int | torch.SymInt, b: int | torch.SymInt) -> bool:
    return known_true(a == b)


def same_strides(a: torch.Tensor, b: torch.Tensor) -> bool:
    return all(map(known_equal, a.stride(), b.stride()))


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(known_equal, a, b))


def shape_of(tensor: torch.Tensor) -> tuple[int | None, ...]:
    """Return the traced sizes without a guard, with None for one that depends on data."""
    if tensor.is_nested and tensor.layout == torch.strided:
        return (None,)
    hints = (s if type(s) is int else getattr(s.node, "hint", None) for s in tensor.shape)  # type: ignore[attr-defined]
    return tuple(None if h is None or isinstance(h, torch.SymInt) else int(h) for h in hints)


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
