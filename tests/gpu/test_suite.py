"""A dry run of `make gpu`, which keeps its scripts working."""

import json
import subprocess

import pytest
import torch

from tests.support import ROOT, python

pytest.importorskip("triton")


@pytest.mark.skipif(torch.cuda.is_available(), reason="`make gpu` runs the scripts for real")
def test_a_dry_run_goes_through_every_stage(tmp_path):
    printed = python("benchmarks/gpu_suite.py", "--json", tmp_path / "gpu.json")
    report = json.loads((tmp_path / "gpu.json").read_text())
    assert "needs a GPU" in printed
    assert report["dry_run"]
    kernels, errors = (
        report["kernels"]["results"],
        report["models"]["results"]["gpt"]["gradient_error"],
    )
    assert {"amp_fx", "flash"} <= set(kernels["attention_64"]["training"]["tflops"])
    assert set(kernels["rms_norm_4096"]["forward"]["gb_per_s"]) == {"amp_fx", "inductor", "copy"}
    ran = report["models"]["results"]["gpt"]["interpreted"]
    assert {"attention_backward_keys", "norm_backward"} <= set(ran)
    assert set(errors) == {"autocast_inductor", "amp_fx_auto", "amp_fx_triton"}
    assert all(1e-5 < value < 3e-2 for value in errors.values())
    fp8 = report["fp8"]["results"]
    assert {"norm_forward", "gated_to_fp8", "gradients_to_fp8"} <= set(fp8["amp_fx"]["interpreted"])
    for name in ("amp_fx", "scaled_mm"):
        errors = fp8[name]["gradient_error"]
        assert errors["autocast_inductor"] < errors[name] < 0.1


def test_make_gpu_installs_nothing():
    commands = subprocess.check_output(
        ["make", "-nB", "gpu", "PYTHON=python3"], cwd=ROOT, text=True
    )
    assert "gpu_suite.py" in commands and "pip" not in commands and "venv" not in commands


def test_a_missing_peer_is_skipped_by_name(monkeypatch):
    from benchmarks import gpu_models

    monkeypatch.setitem(gpu_models.NEEDS, "llama", ["torch", "no_such_package"])
    report = gpu_models.measure(torch.device("cpu"), "llama")
    assert report == {"status": "skipped for want of no_such_package"}
