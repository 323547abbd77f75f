"""The mutations that `make test-mutations` runs still fit the source and the tests."""

import re

import pytest

from tests.mutations import MUTATIONS, ROOT


@pytest.mark.parametrize("mutation", MUTATIONS, ids=lambda mutation: mutation.old)
def test_a_mutation_still_applies(mutation):
    source = (ROOT / mutation.file).read_text()
    assert mutation.old in source
    if mutation.file.endswith(".py"):  # or a syntax error would pass for a noticed fault
        compile(source.replace(mutation.old, mutation.new, 1), mutation.file, "exec")
    tests = (ROOT / "tests" / mutation.tests).read_text()
    words = set(re.findall(r"\w+", mutation.selection)) - {"and", "or", "not"}
    assert all(word in tests for word in words)
