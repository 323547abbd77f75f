"""Find catastrophic cancellation: differences of terms that have a common source."""

import itertools
from collections.abc import Iterator

from amp_fx.passes.plan.facts import Value


def _opposed(value: Value) -> Iterator[tuple[Value, Value]]:
    """The terms that this very sum sets against each other, in both orders."""
    if not value.terms:
        return
    sides = [part.summands(gain.number < 0) for part, gain in value.parts]
    if value.operands:  # a matmul with an addend
        sides.append(value.summands()[:1])
    for left, right in itertools.permutations(sides, 2):
        for (a, negated), (b, other) in itertools.product(left, right):
            if negated != other:
                yield a, b


def cross_terms(value: Value) -> Iterator[Value]:
    """The matmuls in ``a² - 2ab``, where a square is set against a matmul of the same tensor."""
    for matmul, square in _opposed(value):
        if square.square_of and any(v.sources == square.square_of for v in matmul.operands):
            yield matmul
            yield square


def filters(value: Value) -> Iterator[Value]:
    """The filters in ``x - blur(x)`` or ``blur(x²) - blur(x)²``: one signal, filtered two ways."""
    for a, b in _opposed(value):
        if a.filters != b.filters and a.sources == b.sources:
            yield from a.filters
