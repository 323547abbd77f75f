"""``amp_fx::experts``: a grouped matmul of float32 operands that computes in 16 bits.

Each run of rows is multiplied by its own expert. The casts are inside the op, so that no 16-bit
copy of the experts is saved for backward. With `grouped`, all runs are one ``torch._grouped_mm``.
Otherwise each is a matmul of its own, and only the experts that are read are cast.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from amp_fx import compat
from amp_fx.compat import grouped_mm
from amp_fx.cpu_kernels import library

_OPS = torch.library.Library("amp_fx", "FRAGMENT")
# `version` is for AOTAutograd's cache, whose key leaves out the backward below.
_OPS.define(
    "experts(Tensor rows, Tensor weight, Tensor ends, ScalarType dtype, bool own_kernel, "
    "str version, bool grouped=False) -> Tensor"
)
_OPS.define(
    "experts_gradient(Tensor rows, Tensor gradient, Tensor ends, ScalarType dtype, "
    "bool own_kernel, bool grouped=False) -> Tensor"
)


def _runs(ends: Tensor) -> Iterator[tuple[int, slice]]:
    for expert, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        if start < end:
            yield expert, slice(start, end)


def _matmul(a: Tensor, b: Tensor, dtype: torch.dtype, own_kernel: bool) -> Tensor:
    if own_kernel and library.available():  # it casts in registers
        return torch.ops.amp_fx.cpu_matmul.default(a, b, None, dtype, torch.float32, "none")
    with torch.autocast(a.device.type, enabled=False):
        return torch.mm(a.to(dtype), b.to(dtype))


def _cast(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """A dense copy in rows or in columns, as the grouped kernel needs."""
    if matrices.dim() == 3 and matrices.stride(1) == 1:
        return matrices.mT.to(dtype, memory_format=torch.contiguous_format).mT
    return matrices.to(dtype, memory_format=torch.contiguous_format)


def _zero_where(unwritten: Tensor, result: Tensor) -> Tensor:
    """Upcast the grouped kernel's result, and zero the parts that it may not have written."""
    return result.masked_fill_(unwritten, 0).to(
        torch.float32, memory_format=torch.contiguous_format
    )


def _experts(
    rows: Tensor,
    weight: Tensor,
    ends: Tensor,
    dtype: torch.dtype,
    own_kernel: bool,
    version: str,
    grouped: bool = False,
) -> Tensor:
    if grouped and len(rows):
        result = grouped_mm.multiply(_cast(rows, dtype), _cast(weight, dtype), ends)
        return _zero_where(torch.arange(len(rows), device=rows.device)[:, None] >= ends[-1], result)
    result = rows.new_zeros((rows.shape[0], weight.shape[2]))
    for expert, run in _runs(ends):
        result[run] = _matmul(rows[run], weight[expert], dtype, own_kernel)
    return result


def _experts_fake(rows: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return rows.new_empty((rows.shape[0], weight.shape[2]))


def _gradient(
    rows: Tensor,
    gradient: Tensor,
    ends: Tensor,
    dtype: torch.dtype,
    own_kernel: bool,
    grouped: bool = False,
) -> Tensor:
    if grouped and len(rows):
        result = grouped_mm.multiply(_cast(rows, dtype).T, _cast(gradient, dtype), ends)
        return _zero_where(ends.diff(prepend=ends.new_zeros(1))[:, None, None] == 0, result)
    result = rows.new_zeros((ends.shape[0], rows.shape[1], gradient.shape[1]))
    for expert, run in _runs(ends):
        result[expert] = _matmul(rows[run].T, gradient[run], dtype, own_kernel)
    return result


def _gradient_fake(rows: Tensor, gradient: Tensor, ends: Tensor, *others: Any) -> Tensor:
    return rows.new_empty((ends.shape[0], rows.shape[1], gradient.shape[1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.settings = inputs[3:]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (rows, weight, ends), ours = ctx.saved_tensors, torch.ops.amp_fx
    dtype, own_kernel, _, grouped = ctx.settings
    of_rows = of_weight = None
    if ctx.needs_input_grad[0]:
        of_rows = ours.experts(gradient, weight.mT, ends, *ctx.settings)
    if ctx.needs_input_grad[1] and compat.known_equal(weight.stride(1), 1):  # in its own layout
        of_weight = ours.experts_gradient(gradient, rows, ends, dtype, own_kernel, grouped).mT
    elif ctx.needs_input_grad[1]:
        of_weight = ours.experts_gradient(rows, gradient, ends, dtype, own_kernel, grouped)
    return of_rows, of_weight, *[None] * (len(ctx.needs_input_grad) - 2)


_OPS.impl("experts", _experts, "CompositeExplicitAutograd")
_OPS.impl("experts_gradient", _gradient, "CompositeExplicitAutograd")
torch.library.register_fake("amp_fx::experts", _experts_fake, lib=_OPS)
torch.library.register_fake("amp_fx::experts_gradient", _gradient_fake, lib=_OPS)
torch.library.register_autograd("amp_fx::experts", _backward, setup_context=_save, lib=_OPS)
OP = torch.ops.amp_fx.experts.default
