import os

import pytest
import torch
from filelock import FileLock

import amp_fx
from amp_fx.cpu_kernels import library
from tests.packages.support import SHAPES, Small, call_of


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A model and its int8 package. A compile is slow, so this is the only one in a short run."""
    if not library.available(full=False):
        pytest.skip("needs the CPU kernels")
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder  # workers share it
    torch.manual_seed(0)
    model, kwargs, path = Small(), call_of(5), folder / "small.pt2"
    options = {"dtype": "int8", "target": "cpu:avx512_bf16", "cost_model": False}
    with FileLock(folder / "small.lock"):
        if not path.exists():
            x = kwargs.pop("x")
            amp_fx.package(model, x, path, kwargs=kwargs, dynamic_shapes=SHAPES, **options)
            assert not kwargs["total"].any()
    return model.requires_grad_(False), path
