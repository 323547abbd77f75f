import pytest

from amp_fx import compile
from tests.support import Graphs


@pytest.fixture
def set_up():
    """Compiles a model so that it is lowered on any CPU, and returns the list of its graphs."""

    def run(model, **options):
        graphs = Graphs()
        assert compile(model, **{"cost_model": False, "inner": graphs} | options) is model
        return graphs

    return run
