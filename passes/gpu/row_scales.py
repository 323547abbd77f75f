"""Rounding a matrix to 8 bits with a scale for each row, in plain ops that Inductor can fuse."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from amp_fx.policy import formats

_TINY = torch.finfo(torch.float32).tiny


class Rounded(NamedTuple):
    values: Tensor  # contiguous, in 8 bits
    scales: Tensor  # a float32 column


def rounded(matrix: Tensor, dtype: torch.dtype) -> Rounded:
    """A row's scale carries its NaN or infinity, which 8 bits would lose.

    An infinite element keeps its sign, and the rest of its row becomes zero.
    """
    largest, wide = formats.FORMATS[dtype].largest, matrix.float()
    scales = (wide.abs().amax(1, keepdim=True) / largest).clamp_min(_TINY)
    values = (wide * scales.reciprocal().clamp_min(_TINY)).clamp(-largest, largest)
    values = values if dtype.is_floating_point else values.round()
    return Rounded(values.to(dtype).contiguous(), scales)


def padded_size(rows: int, multiple: int) -> int:
    """A dynamic size always grows, so that no guard asks whether it is a multiple already."""
    return (rows + multiple - int(isinstance(rows, int))) // multiple * multiple


def padded(matrix: Tensor, multiple: int) -> Tensor:
    """With rows of zeros at its end."""
    missing = padded_size(matrix.shape[0], multiple) - matrix.shape[0]
    is_whole = isinstance(missing, int) and not missing
    return matrix if is_whole else F.pad(matrix, (0, 0, 0, missing))
