"""What Inductor generates for an H100 from a rewritten model. Interpreted, not run on a GPU."""

import json

import pytest

from tests.support import python

pytest.importorskip("triton")

TOLERANCES = {"bf16": 2e-2, "fp16": 2e-3}
MATRICES = {"qkv.weight", "out.weight", "up.weight", "down.weight"}


def steps(folder, model, *settings):
    arguments = ("-m", "tests.gpuless.training_step", model, *map(json.dumps, settings))
    printed = python(*arguments, TORCHINDUCTOR_CACHE_DIR=folder, CUDA_VISIBLE_DEVICES="")
    return json.loads(printed.splitlines()[-1])


def assert_matches_float32(report, tolerance):
    assert report["devices"] == ["cuda"]
    assert 1e-5 < report["output_error"] < tolerance
    assert 1e-5 < report["gradient_error"] < tolerance


@pytest.mark.parametrize("dtype", ["bf16", pytest.param("fp16", marks=pytest.mark.long)])
def test_a_training_step_has_its_casts_inside_other_kernels(dtype, tmp_path):
    settings = [{"dtype": dtype, "kernels": kernels} for kernels in ("inductor", "triton")]
    stock, ours = steps(tmp_path, "block", *settings)
    for report in (stock, ours):
        assert_matches_float32(report, TOLERANCES[dtype])
        # One launch casts all the weights and biases. In fp16 a residual write is float32, and its
        # gradient is rounded alone where it enters the graph or leaves our norm kernel.
        alone = 0 if dtype == "bf16" else 1 + (report is ours)
        batched = [name.startswith("triton_for_") for name in report["cast_only"]]
        assert batched == [True, *[False] * alone]
        assert set(report["unrounded"]) >= MATRICES

    first, second = (kernel for kernel in stock["forward"] if "rsqrt" in kernel["body"])
    assert f"*{dtype}" in first["writes"]
    assert f"*{dtype}" in second["writes"]
    assert (f"*{dtype}" in second["reads"]) == (dtype == "bf16")  # an fp16 residual write is fp32

    assert all(name.startswith("triton_") for name in stock["interpreted"])
    names = [name.rstrip("_0123456789") for name in ours["interpreted"]]  # 2.16 numbers them
    assert [name for name in names if not name.startswith("triton_")] == [
        *("norm_forward", "attention_forward", "norm_forward"),
        *("norm_backward", "attention_backward_queries", "attention_backward_keys"),
        "norm_backward",
    ]


@pytest.mark.long
def test_an_fp8_step_is_right_with_inductors_kernels_and_with_ours(tmp_path):
    settings = [{"dtype": "fp8", "kernels": kernels} for kernels in ("inductor", "triton")]
    stock, ours = steps(tmp_path, "gated", *settings)
    for report in (stock, ours):
        assert report["devices"] == ["cuda"]
        assert 1e-2 < report["output_error"] < 4e-2
        assert 2e-2 < report["gradient_error"] < 1e-1
        # Three products for each of four layers. The two siblings share one for their input, and
        # the first layer's input has no gradient.
        assert report["launches"].count("_scaled_mm") == 10
    names = {name.rstrip("_0123456789") for name in ours["interpreted"]}
    assert {"norm_forward", "norm_backward", "gated_to_fp", "gradients_to_fp", "transpose"} <= names


@pytest.mark.long
def test_batch_norm_and_group_norm_get_their_casts_fused(tmp_path):
    (report,) = steps(tmp_path, "convolutions", {"dtype": "bf16"})
    assert_matches_float32(report, 0.1)  # rounding flips a few of ReLU's gradients
    after_norms = [k for k in report["forward"] if "maximum" in k["body"] or "exp(" in k["body"]]
    assert len(after_norms) == 2
    for kernel in after_norms:
        assert "*bf16" in kernel["reads"]
        assert "*bf16" in kernel["writes"]
    # Outside the batches: the input, the output's gradient, and the gradient that leaves the group
    # norm, whose cast Inductor does not fuse.
    alone = [name for name in report["cast_only"] if not name.startswith("triton_for_")]
    assert len(alone) <= 3
    assert not any("batch_norm" in name for name in alone)


@pytest.mark.long
def test_a_loop_does_not_launch_a_cast_for_each_step(tmp_path):
    (report,) = steps(tmp_path, "recurrence", {"dtype": "bf16"})
    assert_matches_float32(report, TOLERANCES["bf16"])
    assert len(report["cast_only"]) <= 3


@pytest.mark.long
def test_gradients_are_rounded_where_a_float32_matmul_is_not_allowed(tmp_path):
    settings = [{"policy": "autocast"}, {"target": "cuda:gfx942"}]
    for report in steps(tmp_path, "block", *({"dtype": "bf16", **each} for each in settings)):
        assert_matches_float32(report, TOLERANCES["bf16"])
        assert "mm_dtype" not in report["launches"]
        assert MATRICES.isdisjoint(report["unrounded"])


def tuned_path(name, folder):
    environment = {"TORCHINDUCTOR_CACHE_DIR": folder, "CUDA_VISIBLE_DEVICES": ""}
    printed = python("-m", "tests.gpuless.tuned_paths", name, **environment)
    return json.loads(printed.splitlines()[-1])


@pytest.mark.long
def test_max_autotune_chooses_among_matmuls_that_all_write_float32(tmp_path):
    report = tuned_path("max_autotune", tmp_path)
    assert report["offered"] == ["ExternKernelCaller", "TritonTemplateCaller"]
    assert report["error"] < 1e-6


@pytest.mark.long
def test_a_norm_is_timed_against_inductors_in_the_middle_of_a_compile(tmp_path):
    report = tuned_path("norm_contest", tmp_path)
    assert "timed on this device" in report["report"]
    assert "dropped" not in report["report"]
    assert report["error"] < 3e-2
