"""Row-wise and group-wise quantization in plain ops, which Inductor can fuse."""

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


def padded_size(rows: int, multiple: int) -> int:
    """Round `rows` up. A dynamic size always grows, so that no guard tests its remainder."""
    return (rows + multiple - int(isinstance(rows, int))) // multiple * multiple


def pad_rows(matrix: Tensor, multiple: int) -> Tensor:
    """Append rows of zeros, up to `padded_size`."""
    missing = padded_size(matrix.shape[0], multiple) - matrix.shape[0]
    is_whole = isinstance(missing, int) and not missing
    return matrix if is_whole else F.pad(matrix, (0, 0, 0, missing))
