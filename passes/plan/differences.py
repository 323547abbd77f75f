"""Differences of terms with a common source, which can be smaller than the rounding of each."""

import itertools
from collections.abc import Iterator

from amp_fx.passes.plan.facts import Value


def _opposed(value: Value) -> Iterator[tuple[Value, Value]]:
    """The terms that this very sum sets against each other, in both orders."""
    if not value.terms:
        return
    sides = [part.summands(gain.number < 0) for part, gain in value.parts]
    if value.operands:  # a product with an addend
        sides.append(value.summands()[:1])
    for left, right in itertools.permutations(sides, 2):
        for (a, negated), (b, other) in itertools.product(left, right):
            if negated != other:
                yield a, b


def cross_terms(value: Value) -> Iterator[Value]:
    """The products in ``a² - 2ab``, where a square is set against a product of the same tensor."""
    for product, square in _opposed(value):
        if square.square_of and any(v.sources == square.square_of for v in product.operands):
            yield product
            yield square


def filters(value: Value) -> Iterator[Value]:
    """The filters in ``x - blur(x)`` or ``blur(x²) - blur(x)²``: one signal, filtered two ways."""
    for a, b in _opposed(value):
        if a.filters != b.filters and a.sources == b.sources:
            yield from a.filters
