"""What Inductor generates for an H100 from a rewritten block. Interpreted, not run on a GPU."""

import json

import pytest

from tests.support import python

LENGTH = 20  # tokens in a sequence. No weight has a multiple of this many elements.

pytest.importorskip("triton")


@pytest.mark.parametrize(("dtype", "tolerance"), [("bf16", 2e-2), ("fp16", 2e-3)])
def test_activation_casts_are_inside_the_norm_kernels(dtype, tolerance, tmp_path):
    printed = python(
        "-m", "tests.gpuless.transformer_block", dtype, LENGTH, TORCHINDUCTOR_CACHE_DIR=tmp_path
    )
    report, narrow = json.loads(printed.splitlines()[-1]), f"*{dtype}"
    assert report["devices"] == ["cuda"]

    first, second = (kernel for kernel in report["forward"] if "rsqrt" in kernel["body"])
    assert narrow in first["writes"]
    assert narrow in second["writes"]
    assert narrow in second["reads"]  # attention's result joins the float32 stream in the norm
    # Any kernel that only casts is a weight's or a bias's: its size is not a multiple of the rows.
    cast_only = [k for k in report["forward"] if len(k["reads"]) == 1 and "*fp32" in k["reads"]]
    cast_only = [kernel for kernel in cast_only if "rsqrt" not in kernel["body"]]
    assert cast_only
    assert all(kernel["elements"] % LENGTH for kernel in cast_only)

    assert report["launches"] > len(report["forward"])
    assert 1e-5 < report["output_error"] < tolerance
    assert 1e-5 < report["gradient_error"] < tolerance
