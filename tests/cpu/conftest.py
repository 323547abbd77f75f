import pytest
import torch

from amp_fx import choosing
from amp_fx.passes.cpu.machine import Setup


@pytest.fixture
def kernels():
    if not Setup.now().has_kernels:
        pytest.skip("amp_fx's CPU kernels need AVX512-BF16")


@pytest.fixture
def winner(monkeypatch):
    """Makes a named kernel win each contest that it enters, once it has passed the check."""

    def force(name):
        def times(kernels, inputs, device):
            return {each: 1e-3 if each == name else 1.0 for each in kernels}

        monkeypatch.setattr(choosing.contest, "_time", times)
        monkeypatch.setattr(choosing.contest, "_ALLOWANCE", 1e9)
        monkeypatch.setattr(choosing.cache, "read", lambda key: None)
        monkeypatch.setattr(choosing.cache, "write", lambda key, entry: None)

    return force


@pytest.fixture
def without_onednn():
    return lambda: torch.backends.mkldnn.flags(False, allow_tf32=None, fp32_precision=None)
