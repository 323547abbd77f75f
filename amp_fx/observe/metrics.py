"""The error of a result against its float32 reference."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from amp_fx import compat
from amp_fx.policy import formats

MASK = 1e38  # a larger magnitude stands for infinity, as float32's minimum does in masks
CHUNK = 1 << 20  # the number of elements that are upcast to float64 at once
FEW = 8  # this many elements or fewer have no spread to speak of
_CONSTANT = 2e-6  # a smaller spread, relative to the values, is only float32's rounding


def error(got: Any, want: Any) -> float:
    """Return the error of the worst floating-point tensor of a result.

    That is its L2 error over the spread of `want` about its mean, which shows values that all round
    to one number. Elements that are masked or not finite in `want` do not count. The first call's
    check, `explain`, `tune` and `compare` all report this.
    """
    ours, theirs = floats_in(got), floats_in(want)
    if len(ours) != len(theirs):
        return math.inf
    errors = (relative_l2(a, b) * size_over_spread(b) for a, b in zip(ours, theirs, strict=True))
    return max((math.inf if math.isnan(each) else each for each in errors), default=0.0)


def size_over_spread(want: torch.Tensor) -> float:
    """Return the ratio of a tensor's norm to its spread, or 1 for few or for constant elements."""
    count, total, squares = 0, 0.0, 0.0
    for chunk in want.detach().reshape(-1).split(CHUNK):
        values = (chunk.cpu() if chunk.is_mps else chunk).double()
        values = values[values.abs() < MASK]
        count += len(values)
        total, squares = total + values.sum().item(), squares + values.square().sum().item()
    spread = squares - total**2 / max(count, 1)
    return math.sqrt(squares / spread) if count > FEW and spread > _CONSTANT**2 * squares else 1.0


def relative_l2(got: Any, want: Any) -> float:
    """Return the relative L2 error over all the floating-point tensors of two results together."""
    ours, theirs = floats_in(got), floats_in(want)
    if [t.shape for t in ours] != [t.shape for t in theirs]:
        return math.inf
    distance = size = 0.0
    for our, their in zip(ours, theirs, strict=True):
        for a, b in in_chunks(our.reshape(-1), their.reshape(-1), CHUNK):
            counted = b.abs() < MASK
            distance += (a - b).where(counted, 0).square().sum().item()
            size += b.where(counted, 0).square().sum().item()
    return math.sqrt(distance / size) if size else math.inf if distance else 0.0


def in_chunks(got: torch.Tensor, want: torch.Tensor, rows: int) -> Iterator[list[torch.Tensor]]:
    """Yield both tensors in float64, `rows` rows at a time."""
    for pair in zip(got.split(rows), want.split(rows), strict=True):
        yield [(t.cpu() if t.is_mps else t).detach().double() for t in pair]  # MPS has no float64


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors in a pytree, and in the mappings and dataclasses among its leaves."""
    for leaf in compat.pytree.tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif isinstance(leaf, Mapping):
            yield from tensors_in(list(leaf.values()))
        elif _is_dataclass(leaf):
            yield from tensors_in([getattr(leaf, f.name) for f in dataclasses.fields(leaf)])


def copy_of(
    result: Any, exact: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.detach
) -> Any:
    """Copy a result, which may hold a buffer that is about to be restored. 16 bits are upcast."""

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            dtype = torch.float32 if leaf.dtype in formats.HALF else leaf.dtype
            return exact(leaf).detach().to(dtype, copy=True)
        if _is_dataclass(leaf):
            leaf = copy.copy(leaf)
            for name in (field.name for field in dataclasses.fields(leaf)):
                object.__setattr__(leaf, name, copy_of(getattr(leaf, name), exact))
        return leaf

    return compat.pytree.tree_map(copied, result)


def _is_dataclass(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def floats_in(value: Any) -> list[torch.Tensor]:
    found = (torch.view_as_real(t) if t.is_complex() else t for t in tensors_in(value))
    return [t.to_dense() if t.is_sparse else t for t in found if t.is_floating_point()]


def is_finite(value: Any) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in floats_in(value))
