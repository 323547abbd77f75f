"""Row-wise and group-wise quantization in plain ops, which Inductor can fuse."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_TINY = torch.finfo(torch.float32).tiny
_BARELY_POSITIVE = -128  # the one int8 code that symmetric quantization leaves free


class Quantized(NamedTuple):
    values: Tensor  # contiguous, in 8 bits
    scales: Tensor  # float32: a column, or one for each group


def quantize_rows(matrix: Tensor, dtype: torch.dtype) -> Quantized:
    """Quantize each row to `dtype`, scaled by its largest magnitude.

    The scale carries a row's NaN or infinity, which 8 bits would lose. An infinite element keeps
    its sign, and the rest of its row becomes zero.
    """
    largest = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max
    matrix = matrix.float()
    scales = (matrix.abs().amax(1, keepdim=True) / largest).clamp_min(_TINY)
    values = matrix * scales.reciprocal().clamp_min(_TINY)
    # Triton has miscompiled a clamp before a transposed fp8 store (triton#11111). With a constant
    # as one side of `where`, the partitioner would save the quantized weights for backward.
    values = torch.where(values.abs() > largest, values.sign() * largest, values)
    values = values if dtype.is_floating_point else values.round()
    return Quantized(values.to(dtype).contiguous(), scales)


def grouped_rows(shape: Sequence[int], size: int) -> list[int]:
    """Return `shape` with the rows that are cut into groups. An image's two sides form one row."""
    if len(shape) < 4 or _is_multiple(shape[-1], size):
        return list(shape)
    return [*shape[:-2], shape[-2] * shape[-1]]


def quantize_groups(tensor: Tensor, size: int, keeps_sign: bool = False) -> Quantized:
    """Quantize to int8, with a scale for each `size` neighbours in a row. The shape stays.

    A NaN or an infinity makes its group's scale the same, so the whole group becomes non-finite.
    With `keeps_sign`, a value is positive afterwards only and always if it was before.
    """
    rows = tensor.float().reshape(grouped_rows(tensor.shape, size))
    width = rows.shape[-1]
    missing = padded_size(width, size) - width
    groups = _groups(rows if _is_multiple(width, size) else F.pad(rows, (0, missing)), size)
    scales = (groups.abs().amax(-1) * (1 / 127)).clamp_min(_TINY)
    values = _scaled(rows, scales.reciprocal(), size).round()
    if keeps_sign:
        values = torch.where((values == 0) & (rows > 0), _BARELY_POSITIVE, values)
    return Quantized(values.to(torch.int8).reshape(tensor.shape).contiguous(), scales)


def dequantize_groups(
    values: Tensor, scales: Tensor, size: int, keeps_sign: bool = False
) -> Tensor:
    """Return the float32 tensor that a result of `quantize_groups` stands for."""
    rows = values.float().reshape(grouped_rows(values.shape, size))
    if keeps_sign:
        rows = torch.where(rows == _BARELY_POSITIVE, 0.25, rows)
    return _scaled(rows, scales, size).reshape(values.shape)


def _is_multiple(width: int, size: int) -> bool:
    return isinstance(width, int) and width % size == 0


def _groups(rows: Tensor, size: int) -> Tensor:
    return rows.reshape(*rows.shape[:-1], rows.shape[-1] // size, size)


def _scaled(rows: Tensor, factors: Tensor, size: int) -> Tensor:
    """Multiply each group by its factor."""
    if _is_multiple(rows.shape[-1], size):
        return (_groups(rows, size) * factors.unsqueeze(-1)).flatten(-2)
    # A shift, since `size` is a power of two. If an index divides by `size`, Inductor's C++ (2.14)
    # splits the loop by it, and never computes the last, partial group.
    group = torch.arange(rows.shape[-1], device=rows.device) >> (size.bit_length() - 1)
    return rows * factors.index_select(-1, group)


def padded_size(rows: int, multiple: int) -> int:
    """Round `rows` up. A dynamic size always grows, so that no guard tests its remainder."""
    return (rows + multiple - int(isinstance(rows, int))) // multiple * multiple


def pad_rows(matrix: Tensor, multiple: int) -> Tensor:
    """Append rows of zeros, up to `padded_size`."""
    missing = padded_size(matrix.shape[0], multiple) - matrix.shape[0]
    is_whole = isinstance(missing, int) and not missing
    return matrix if is_whole else F.pad(matrix, (0, 0, 0, missing))
