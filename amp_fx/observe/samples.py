"""A fixed-size sample of a tensor, and its error against the same tensor in the reference."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from amp_fx import compat
from amp_fx.observe.metrics import MASK, relative_l2, size_over_spread
from amp_fx.policy import formats

SAMPLE = 1 << 15  # elements kept of each float32 value, so that memory does not grow with the batch

Exact = Callable[[torch.Tensor], torch.Tensor]  # gives the value that was computed for a tensor


@dataclasses.dataclass(frozen=True)
class Sample:
    shape: torch.Size
    dtype: torch.dtype
    values: torch.Tensor
    largest: float  # the largest finite magnitude. It and the counts are of the whole tensor.
    nonfinite: int
    masked: int  # how many elements are infinite, or stand for that
    has_nan: bool

    @classmethod
    @torch.no_grad()
    def of(cls, value: torch.Tensor) -> "Sample":
        with compat.without_modes():
            flat = value.detach().reshape(-1)
            flat = flat if flat.is_floating_point() and flat.element_size() > 1 else flat.float()
            largest, nonfinite = finite_range(flat)
            masked = int((flat.abs() > MASK).sum()) if nonfinite or largest > MASK else 0
            has_nan = nonfinite > 0 and bool(flat.isnan().any())
            values = flat[_positions(len(flat)).to(flat.device)] if len(flat) > SAMPLE else flat
            values = values.to("cpu", torch.float32, copy=True)
        return cls(value.shape, value.dtype, values, largest, nonfinite, masked, has_nan)


@dataclasses.dataclass(frozen=True)
class Error:
    """The error of one value, over the elements that are finite in both runs."""

    relative: float = 0.0  # for integers, the square root of the share that differs
    absolute: float = 0.0  # root mean square
    rounding: float = 0.0  # the relative error that storing float32's value in this dtype gives
    is_broken: bool = False  # it is not finite where float32 is
    overflows: bool = False  # float32's value is beyond this dtype's range
    dtype: torch.dtype | None = None
    size_over_spread: float = 1.0  # of float32's value

    @classmethod
    @torch.no_grad()
    def between(cls, got: Sample, want: Sample) -> "Error":
        with compat.without_modes():
            if not got.dtype.is_floating_point:
                differs = math.sqrt(float((got.values != want.values).double().mean()))
                return cls(differs, differs)
            counted = (want.values.abs() < MASK) & got.values.isfinite()
            ours, theirs = got.values[counted].double(), want.values[counted].double()
            relative, distance = relative_l2(ours, theirs), float((ours - theirs).norm())
            rounding, ratio = 0.0, size_over_spread(theirs)
            if got.dtype in formats.HALF:
                limit = torch.finfo(got.dtype).max
                rounding = relative_l2(theirs.clamp(-limit, limit).to(got.dtype), theirs)
        return cls(
            relative if math.isfinite(relative) else 1.0,  # the reference is all zeros
            distance / math.sqrt(len(ours) or 1),
            rounding,
            got.nonfinite > max(want.nonfinite, want.masked),
            formats.has_fp16_range(got.dtype) and torch.finfo(got.dtype).max < want.largest < MASK,
            got.dtype,
            ratio,
        )

    @property
    def size(self) -> float:
        """The error as `metrics.error` defines it."""
        return math.inf if self.is_broken else self.relative * self.size_over_spread


def underflow(want: Sample, dtype: torch.dtype) -> float:
    """Return the share of elements that are not zero, yet below the dtype's normal range."""
    with compat.without_modes():
        values = want.values.double()
        return float(((values != 0) & (values.abs() < torch.finfo(dtype).tiny)).double().mean())


def tensors_with_data(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in compat.pytree.tree_leaves(value) if compat.has_data(leaf)]


def first_nonfinite(value: Any, exact: Exact) -> torch.Tensor | None:
    floats = (t for t in tensors_with_data(value) if t.is_floating_point() and t.element_size() > 1)
    with compat.without_modes():
        return next((t for t in floats if not exact(t).isfinite().all()), None)


def kind(value: torch.Tensor) -> str:
    return "NaN" if value.isnan().any() and not value.isinf().any() else "infinite"


@functools.lru_cache(maxsize=64)
def _positions(count: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(count, (SAMPLE,), generator=generator, device="cpu").sort().values


def finite_range(flat: torch.Tensor) -> tuple[float, int]:
    """Return the largest finite magnitude, and the number of elements that are not finite."""
    largest = max(abs(float(end)) for end in torch.aminmax(flat))
    if math.isfinite(largest):
        return largest, 0
    finite = flat.isfinite()
    return float(flat.abs().where(finite, 0).max()), len(flat) - int(finite.sum())
