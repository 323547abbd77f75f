import pytest

from amp_fx import compile
from tests.support import PINNED, Graphs


@pytest.fixture
def set_up():
    """Compiles a model for the pinned target, and returns the list of its graphs."""

    def run(model, **options):
        graphs = Graphs()
        assert compile(model, **PINNED | {"inner": graphs} | options) is model
        return graphs

    return run
