"""Sample inputs for autotuning."""

import math
from collections.abc import Sequence

import torch

from amp_fx import compat

_DISTINCT = 65521  # a prime, so that no two rows are alike; drawing every value would be slow


def tensor(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    count = math.prod(shape)
    values = torch.randn(min(count, _DISTINCT), dtype=torch.float32, device="cpu").to(dtype)
    return values.repeat(-(-count // _DISTINCT))[:count].view(*shape)


def matrix(shape: Sequence[int], dtype: torch.dtype, transposed: bool = False) -> torch.Tensor:
    *batch, rows, columns = shape
    return tensor((*batch, columns, rows), dtype).mT if transposed else tensor(shape, dtype)


def tolerance(*dtypes: torch.dtype) -> float:
    """How far two sound kernels may differ. A user can let the stock ones round float32."""
    exact = set(dtypes) == {torch.float32} and not compat.downcasts_float32()
    return 1e-4 if exact else 3e-2
