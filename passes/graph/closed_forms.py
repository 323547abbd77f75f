"""Closed forms: the value of each element of a tensor as a function of its index.

Dimensions are negative, so that a form means the same after broadcasting. Nothing here adds a
guard on a symbolic size.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from amp_fx import compat

Size = int | torch.SymInt


@dataclasses.dataclass(frozen=True, eq=False)
class Affine:
    """The integer ``offset + sum(steps[dim] * index[dim])``, as ``arange`` gives."""

    steps: Mapping[int, int]
    offset: Size = 0

    def plus(self, other: "Affine | Size", factor: int = 1) -> "Affine":
        """``self + factor * other``."""
        other = other if isinstance(other, Affine) else Affine({}, other)
        dims = sorted({*self.steps, *other.steps})
        steps = {dim: self.steps.get(dim, 0) + factor * other.steps.get(dim, 0) for dim in dims}
        offset = self.offset + factor * other.offset
        return Affine({dim: step for dim, step in steps.items() if step}, offset)

    def at(self, index: Mapping[int, "Affine | Size"]) -> "Affine":
        """Substitute `index` for the dimensions that it has."""
        result = Affine({dim: n for dim, n in self.steps.items() if dim not in index}, self.offset)
        for dim in sorted(self.steps.keys() & index.keys()):
            result = result.plus(index[dim], self.steps[dim])
        return result

    def negated(self) -> "Affine":
        """The form that is at least zero exactly where this one is not."""
        return Affine({}, -1).plus(self, -1)

    def minimum(self, shape: Sequence[Size]) -> Size:
        corner = {dim: 0 if step > 0 else shape[dim] - 1 for dim, step in self.steps.items()}
        return self.at(corner).offset

    def is_within(self, low: Size, high: Size, shape: Sequence[Size]) -> bool:
        """Whether every element is proven to be in the closed range."""
        margins = (self.plus(low, -1), Affine({}, high).plus(self, -1))
        return all(compat.known_true(margin.minimum(shape) >= 0) for margin in margins)


@dataclasses.dataclass(frozen=True, eq=False)
class Piecewise:
    """The entry of `table` that the outcomes of ``test >= 0`` select, as a mask gives.

    `table` is a real CPU tensor with one dimension of size 2 for each test. With no test, the form
    is a constant.
    """

    tests: tuple[Affine, ...]
    table: torch.Tensor

    def at(self, index: Mapping[int, Affine | Size]) -> "Piecewise":
        return Piecewise(tuple(test.at(index) for test in self.tests), self.table)

    def decided(self, holds: Callable[[Affine], bool]) -> "Piecewise":
        """Drop each test whose outcome is proven. `holds` proves that a form is at least zero."""
        outcomes: list[Any] = [
            1 if holds(test) else 0 if holds(test.negated()) else slice(None) for test in self.tests
        ]
        tests = (t for t, known in zip(self.tests, outcomes, strict=True) if known == slice(None))
        return Piecewise(tuple(tests), self.table[tuple(outcomes)])


Form = Affine | Piecewise


def constant(value: float, dtype: torch.dtype) -> Piecewise:
    return Piecewise((), torch.full((), value, dtype=dtype, device="cpu"))


def all_hold(*tests: Affine) -> Piecewise:
    """The boolean form that is true where every test is at least zero."""
    table = torch.zeros((2,) * len(tests), dtype=torch.bool, device="cpu")
    table[(1,) * len(tests)] = True
    return Piecewise(tests, table)


def as_affine(value: object) -> Affine | None:
    """A form or a number as an `Affine`, if it is an integer one."""
    if isinstance(value, Piecewise) and not value.tests:
        value = value.table.item()
    if isinstance(value, Size) and not isinstance(value, bool):
        return Affine({}, value)
    return value if isinstance(value, Affine) else None
