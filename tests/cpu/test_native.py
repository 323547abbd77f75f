"""Our kernels where no Python calls them: under Inductor's C++ wrapper."""

import pytest
import torch
from torch import nn

from tests.support import assert_rounded

pytestmark = pytest.mark.usefixtures("kernels")


def encoder():
    return nn.Sequential(nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)).eval()


@pytest.mark.long
@torch.no_grad()
def test_the_cpp_wrapper_calls_our_kernels():
    model, x = encoder(), torch.randn(5, 9, 64)
    options = {"kernels": "amp_fx", "cost_model": False, "cpp_wrapper": True}
    run = torch.compile(model, backend="amp_fx", options=options)
    assert_rounded(run(x), model(x))
    with torch.profiler.profile() as profile:
        run(x)
    assert {"amp_fx::cpu_matmul", "amp_fx::cpu_attention_forward"} <= {
        e.name for e in profile.events()
    }
