"""What real CUDA programs launch, move and keep, on a card that runs no kernel."""

import json
import shutil

import pytest
import torch

from tests.support import python
from tests.support.slices import long

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(
    not (torch.version.cuda or "").startswith("13") or not shutil.which("gcc"),
    reason="the stub card needs gcc, and a build of torch for CUDA 13",
)


@pytest.mark.parametrize(
    ("name", "dtype", "use"),
    [
        ("written_out", "bf16", "training"),
        ("float_mask", "fp16", "inference"),
        long("gpt", "fp16", "training"),
        long("llama_eager", "bf16", "training"),
    ],
)
def test_no_more_bytes_than_autocast(name, dtype, use):
    chosen = ("--only", name, "--dtype", dtype, "--use", use)
    (row,) = json.loads(python("benchmarks/gpu_structure.py", "--json", *chosen))
    assert row["meets"] and row["amp_fx"]["launches"] < row["autocast"]["launches"]
