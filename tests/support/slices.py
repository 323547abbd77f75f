"""Split a test's cases between `make test` and `make test-long`."""

import random

import pytest


def long(*values, **keywords):
    """A case that only `make test-long` runs."""
    return pytest.param(*values, marks=pytest.mark.long, **keywords)


def seeded(names, count):
    """The same `count` of `names` in every run."""
    return set(random.Random(0).sample(sorted(names), count))


def sliced(names, default):
    """A case for each name. Those that are not in `default` are long."""
    return [name if name in default else long(name) for name in names]
