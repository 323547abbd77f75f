import os
from unittest import mock

import pytest
import torch

from amp_fx.backend import amp_fx
from tests.support.vetoes import something_is_lowered

if "amp_fx" not in torch.compiler.list_backends():  # a checkout that is not installed
    torch._dynamo.register_backend(amp_fx, name="amp_fx")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def pytest_configure(config):
    config.addinivalue_line("markers", "expects_vetoes: the cost model may veto every matmul")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if item.get_closest_marker("expects_vetoes"):
        return (yield)
    with something_is_lowered():
        return (yield)


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keeps timings taken beside other tests out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        if "AMP_FX_CACHE_DIR" not in os.environ:
            patch.setenv("AMP_FX_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def environment():
    """Undoes what a library sets. It stays the real one, which Inductor's C++ code reads."""
    with mock.patch.dict(os.environ):
        yield os.environ


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()
