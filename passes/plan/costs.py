"""The FLOPs and bytes of a node, as SymPy expressions of the graph's symbolic sizes."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch

from amp_fx.compat.lazy import sympy
from amp_fx.compat.sizes import bounded, expression_of
from amp_fx.passes.graph import examples, matmuls
from amp_fx.passes.graph.nodes import NodeInfo
from amp_fx.policy import ops

_LARGE = 4096  # stands for a dynamic size that has no smaller bound


class Sizes:
    """Turns sizes into expressions, and expressions into numbers."""

    def __init__(self) -> None:
        self._hints: dict[sympy.Symbol, int] = {}
        self._largest: dict[sympy.Symbol, int] = {}

    def product(self, shape: Iterable[int | torch.SymInt]) -> sympy.Expr:
        factors = []
        for size in shape:
            factors.append(expression_of(size, self._hints))
            if new := factors[-1].free_symbols & (self._hints.keys() - self._largest.keys()):
                self._largest |= bounded(new, size, _LARGE)
        return sympy.Mul(*factors)

    def hint(self, expression: sympy.Expr) -> int | None:
        """The value at the traced sizes, or None if it depends on data."""
        return _at(expression, self._hints)

    def largest(self, expression: sympy.Expr) -> int | None:
        """The value with each dynamic size as large as the graph allows."""
        return _at(expression, self._largest)


def _at(expression: sympy.Expr, values: dict[sympy.Symbol, int]) -> int | None:
    value = expression.xreplace(values) if expression.free_symbols else expression
    return None if getattr(value, "free_symbols", None) else int(value)


def operands(info: NodeInfo) -> list[torch.Tensor]:
    found = [t for node in matmuls.float_arguments(info) for t in examples.tensors_of(node)]
    return found + list(info.layer.parameters() if info.layer is not None else ())


def elements_read(info: NodeInfo, tensor: torch.Tensor, sizes: Sizes) -> sympy.Expr:
    """The elements of a tensor that a node touches. Of stacked experts, each row reads only one."""
    if info.op in ops.GROUPED_MATMUL and tensor.dim() == 3:
        return _experts_read(info, sizes) * sizes.product(tensor.shape[1:])
    return sizes.product(tensor.shape)


def _experts_read(info: NodeInfo, sizes: Sizes) -> sympy.Expr:
    return sympy.Min(*(sizes.product(tensor.shape[:1]) for tensor in operands(info)))


def traffic(info: NodeInfo, sizes: Sizes, dtype: torch.dtype) -> sympy.Expr:
    """The bytes that a node reads and writes if all its tensors have `dtype`."""
    tensors = (*operands(info), *info.results)
    return dtype.itemsize * sympy.Add(*(elements_read(info, t, sizes) for t in tensors))


def rows(info: NodeInfo, sizes: Sizes) -> sympy.Expr:
    """The number of rows (M) that are multiplied by each matrix of the right operand."""
    shape, is_batched = info.results[0].shape, operands(info)[-1].dim() > 2
    if info.op in ops.GROUPED_MATMUL:
        return sizes.product(shape[:1]) / _experts_read(info, sizes)
    if info.op in ops.CONVOLUTION:
        return sizes.product((shape[0], *shape[2:]))
    return sizes.product(shape[-2:-1] if is_batched else shape[:-1])


def flops(info: NodeInfo, sizes: Sizes) -> sympy.Expr:
    """The FLOPs of a matrix op's forward pass, two for each multiply-add, or else zero."""
    if info.op not in ops.MATRIX or not info.results:
        return sympy.S.Zero
    given, result = operands(info), info.results[0]
    if len(given) < 2:
        return sympy.S.Zero
    outputs = sizes.product(result.shape)
    if info.op in ops.ATTENTION:
        query, key = given[:2]
        return 2 * (sizes.product(query.shape) + outputs) * sizes.product(key.shape[-2:-1])
    if info.op in ops.CONVOLUTION:
        each = given[0] if matmuls.is_transposed_convolution(info) else result
        return 2 * sizes.product(each.shape) * sizes.product(given[1].shape[1:])
    if info.op in ("einsum", "tensordot", "chain_matmul", "linalg_multi_dot"):
        return _contraction(info, given, outputs, sizes)
    left = given[-2] if info.op in matmuls.WITH_ADDEND else given[0]
    summed_batches = left.shape[:1] if info.op == "addbmm" else ()
    return 2 * outputs * sizes.product([*summed_batches, *left.shape[-1:]])


def _contraction(
    info: NodeInfo, given: list[torch.Tensor], outputs: sympy.Expr, sizes: Sizes
) -> sympy.Expr:
    equation = info.node.args[0] if info.node.args else None
    if len(given) == 2 and isinstance(equation, str):
        terms, _, kept = equation.replace(" ", "").partition("->")
        summed: dict[str, int] = {}
        for term, tensor in zip(terms.split(","), given, strict=False):
            head, _, tail = term.partition("...")
            named = (
                *zip(head, tensor.shape, strict=False),
                *zip(tail[::-1], tensor.shape[::-1], strict=False),
            )
            summed |= {c: size for c, size in named if terms.count(c) > 1 and c not in kept}
        return 2 * outputs * sizes.product(summed.values())
    if len(given) == 2:  # each operand is its kept sizes times the summed ones
        both = math.prod(sizes.product(t.shape) for t in given)
        return 2 * sympy.sqrt(both * outputs)
    rows = sizes.product(given[0].shape[:-1])  # a chain, multiplied from the left
    return 2 * rows * sympy.Add(*(sizes.product(t.shape) for t in given[1:]))
