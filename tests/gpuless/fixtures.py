"""Where a test of a Triton kernel runs: on the GPU if there is one, else in the interpreter."""

import pytest
import torch


@pytest.fixture(scope="module")
def device():
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        yield torch.device("cuda")
        return
    from tests.gpuless import interpreter

    with pytest.MonkeyPatch.context() as patch:
        interpreter.install(patch.setattr)
        yield torch.device("cpu")
