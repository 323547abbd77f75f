import os

import pytest
import torch

from amp_fx.backend import amp_fx

if "amp_fx" not in torch.compiler.list_backends():  # a checkout that is not installed
    torch._dynamo.register_backend(amp_fx, name="amp_fx")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keeps timings taken beside other tests out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        if "AMP_FX_CACHE_DIR" not in os.environ:
            patch.setenv("AMP_FX_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()
