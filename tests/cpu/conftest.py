import functools
import os
from pathlib import Path

import pytest
import torch

from amp_fx import autotune
from amp_fx.compat import cpu
from amp_fx.cpu_kernels import library
from amp_fx.passes.cpu.machine import Setup
from amp_fx.policy import hardware


@functools.cache
def portable_build():
    return cpu.build(Path(__file__).with_name("portable.h").read_text() + library.source())


@pytest.fixture
def portable(monkeypatch):
    """The kernels in plain C++, on what passes for a CPU with AVX512-BF16."""

    def arch():
        return "avx512_bf16" if hardware.onednn_is_on() else "generic"

    monkeypatch.setattr(library, "_load", portable_build)
    monkeypatch.setattr(hardware, "_cpu_arch", arch)


@pytest.fixture
def kernels(request):
    if os.environ.get("AMP_FX_TEST_PORTABLE") or not Setup.now().has_kernels:
        request.getfixturevalue("portable")


@pytest.fixture
def winner(monkeypatch):
    """Makes a named kernel win each contest that it enters, once it has passed the check."""

    def force(name):
        def times(kernels, inputs, device):
            return {each: 1e-3 if each == name else 1.0 for each in kernels}

        monkeypatch.setattr(autotune.contest, "_time", times)
        monkeypatch.setattr(autotune.contest, "_ALLOWANCE", 1e9)
        monkeypatch.setattr(autotune.cache, "read", lambda key: None)
        monkeypatch.setattr(autotune.cache, "write", lambda key, entry: None)

    return force


@pytest.fixture
def without_onednn():
    return lambda: torch.backends.mkldnn.flags(False, allow_tf32=None, fp32_precision=None)
