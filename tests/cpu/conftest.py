import os

import pytest
import torch

from amp_fx import autotune
from amp_fx.passes.cpu.machine import Setup
from tests.cpu import builds


@pytest.fixture
def kernels(monkeypatch):
    """Provides the CPU kernels. Without AVX512-BF16, a plain C++ build emulates that CPU."""
    if Setup.now().has_kernels and not os.environ.get("AMP_FX_TEST_PORTABLE"):
        return "native"
    builds.emulate_bf16(monkeypatch.setattr)
    return "portable"


@pytest.fixture
def winner(monkeypatch):
    """Makes autotuning choose the named kernel wherever it is a candidate that passes the check."""

    def force(name):
        def times(kernels, inputs, device):
            return {each: 1e-3 if each == name else 1.0 for each in kernels}

        monkeypatch.setattr(autotune.benchmarking, "_time", times)
        monkeypatch.setattr(autotune.benchmarking, "_ALLOWANCE", 1e9)
        monkeypatch.setattr(autotune.cache, "read", lambda key: None)
        monkeypatch.setattr(autotune.cache, "write", lambda key, entry: None)

    return force


@pytest.fixture
def without_onednn():
    return lambda: torch.backends.mkldnn.flags(False, allow_tf32=None, fp32_precision=None)
