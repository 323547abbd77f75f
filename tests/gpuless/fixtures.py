"""Where a test of a Triton kernel runs: on the GPU if there is one, else in the interpreter."""

import pytest
import torch


@pytest.fixture(scope="module")
def device():
    pytest.importorskip("triton")
    from tests.gpuless import interpreter

    with pytest.MonkeyPatch.context() as patch:
        if torch.cuda.is_available():  # tuning each test's kernels would take minutes
            patch.setattr("amp_fx.compat.gpu.nvidia_shared_memory", lambda device: 0)
        else:
            interpreter.install(patch.setattr)
        yield torch.device("cuda" if torch.cuda.is_available() else "cpu")
