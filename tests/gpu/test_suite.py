"""Dry runs of `make gpu`, which keep its scripts and its tests working."""

import json
import signal
import subprocess
import sys
import textwrap
import time

import pytest
import torch

from benchmarks import gpu_jobs, gpu_library, gpu_timing
from benchmarks.common import PEER
from benchmarks.gpu_jobs import Job
from tests.gpu import test_on_gpu
from tests.support import BF16, FP16, ROOT, python
from tests.support.slices import long

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="`make gpu` runs them for real")
CPU = torch.device("cpu")


@pytest.mark.long
def test_a_dry_run_goes_through_every_stage(tmp_path):
    stages = ["tests", "library:prefill", "fp8", "kernels:attention_64", "models:gpt"]
    printed = python("benchmarks/gpu_suite.py", "--json", tmp_path / "gpu.json", *stages)
    report = json.loads((tmp_path / "gpu.json").read_text())
    assert "needs a GPU" in printed and report["dry_run"] and report["tests"]["skipped"] > 50
    assert {"amp_fx", "flash"} <= set(report["kernels:attention_64"]["training"]["tflops"])
    gpt, fp8 = report["models:gpt"], report["fp8:layer"]
    assert {"attention_backward_keys", "norm_backward"} <= set(gpt["interpreted"])
    assert set(gpt["error"]) == {PEER, "amp_fx_auto", "amp_fx_triton"}
    assert all(1e-5 < value < 3e-2 for value in gpt["error"].values())
    assert {"norm_forward", "gated_to_fp8", "gradients_to_fp8"} <= set(fp8["interpreted"])
    for name in ("amp_fx", "amp_fx_inductor", "scaled_mm"):
        assert fp8["error"][PEER] < fp8["error"][name] < 0.1
    assert set(report["library:prefill"]["speedup"]) == {"bf16", "fp8"}


def test_a_dry_run_of_a_norm(device):
    from benchmarks import gpu_kernels

    report = gpu_kernels.CASES["rms_norm_4096"].measure(device)
    assert set(report["forward"]["gb_per_s"]) == {"amp_fx", "inductor", "copy"}


@pytest.mark.long
@pytest.mark.parametrize("name", gpu_library.CASES)
def test_a_dry_run_of_each_library_case_measures_all_its_set_ups(name, device):
    case = gpu_library.CASES[name]
    report = case.measure(device)
    assert set(report["speedup"]) == set(case.measure.keywords["targets"])
    for set_up, error in report.get("error", {}).items():
        assert error < (0.15 if set_up == "fp8" else 3e-2)
        assert set_up != "fp8" or error > report["error"]["bf16"]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("fp8_is_right_on_both_sides_of_the_limit_for_few_rows", (1, BF16)),
        ("fp8_is_right_on_both_sides_of_the_limit_for_few_rows", (17, FP16)),
        ("grouped_experts_match_a_loop_and_never_synchronize", (False,)),
        ("grouped_experts_match_a_loop_and_never_synchronize", (True,)),
        long("attention_is_only_causal_until_a_batch_is_padded", ()),
    ],
)
def test_a_gpu_test_passes_on_cpu_tensors(name, arguments):
    getattr(test_on_gpu, f"test_{name}")(*arguments, on="cpu")


@pytest.mark.long
@pytest.mark.parametrize(("dtype", "cache"), [("bf16", "dynamic"), ("fp8", "static")])
def test_the_gpu_test_of_decoding_passes_on_cpu_tensors(dtype, cache, monkeypatch):
    test = test_on_gpu.test_decoding_replays_cuda_graphs_and_its_results_last
    test(dtype, cache, None, monkeypatch, on="cpu")


def test_a_set_up_that_raises_is_printed_and_the_others_are_measured(capsys):
    steps = {PEER: lambda: None, "broken": lambda: 1 / 0, "sound": lambda: None}
    report = gpu_timing.compare(steps, None, CPU, {"broken": 1.0})
    assert "FAILED broken" in capsys.readouterr().out
    assert report["failed"] == {"broken": "ZeroDivisionError: division by zero"}
    assert set(report["speedup"]) == {"sound"} and report["meets_target"] == {"broken": False}


def test_a_case_that_lacks_a_package_is_skipped_by_name(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmark"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)
    assert not gpu_timing.main("", {"case": gpu_timing.Case(None, 1, ["torch", "no_such_package"])})
    assert '"skipped for want of no_such_package"' in capsys.readouterr().out


def test_make_gpu_takes_stages_and_installs_nothing():
    command = ["make", "-nB", "gpu", "PYTHON=python3", "STAGES=tests fp8"]
    commands = subprocess.check_output(command, cwd=ROOT, text=True)
    assert "gpu_suite.py --json gpu.json tests fp8" in commands
    assert "pip" not in commands and "venv" not in commands


@pytest.mark.long
def test_a_stopped_run_has_printed_its_failure_and_names_the_unfinished_test(tmp_path):
    tests, output = tmp_path / "test_some.py", tmp_path / "gpu.json"
    tests.write_text(
        "import time\n"
        "def test_fails(): assert False\n"
        f"def test_hangs(): open({str(tmp_path / 'hangs')!r}, 'w').close(), time.sleep(600)\n"
    )
    command = [sys.executable, "benchmarks/gpu_suite.py", "--json", output, f"tests:{tests}"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as suite:
        assert any(line.startswith("FAILED") and "test_fails" in line for line in suite.stdout)
        while not (tmp_path / "hangs").exists() and suite.poll() is None:
            time.sleep(0.1)
        suite.send_signal(signal.SIGTERM)
        suite.communicate()
    report = json.loads(output.read_text())[f"tests:{tests}"]
    assert suite.returncode == 1 and report["status"] == gpu_jobs.STOPPED
    names = [name.partition("::")[2] for name in (*report["failed"], *report["unfinished"])]
    assert names == ["test_fails", "test_hangs"]


def job(name, code, gigabytes=1):
    start = f"import sys, time; sys.path[:0] = [{str(ROOT)!r}]\nfrom pathlib import Path\n"
    start += "from benchmarks.gpu_jobs import alone\n"
    return Job(name, [sys.executable, "-c", start + textwrap.dedent(code)], gigabytes)


def statuses(*jobs, **limits):
    ended = []
    gpu_jobs.run(jobs, ended.append, **{"gigabytes": 10, "processes": 4, "seconds": 120} | limits)
    return [(each.name, each.status) for each in ended]


def test_other_jobs_are_paused_while_one_times_and_go_on_after(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ticking = """
        while not Path("done").exists():
            with open("ticks", "a") as file:
                file.write(".")
            time.sleep(0.002)
    """
    timing = """
        ticks = lambda: Path("ticks").stat().st_size if Path("ticks").exists() else 0
        for _ in range(2):
            before = ticks()
            while ticks() == before:
                time.sleep(0.01)
            with alone():
                time.sleep(0.1)
                before = ticks()
                time.sleep(0.1)
                if ticks() != before:
                    Path("disturbed").touch()
        Path("done").touch()
    """
    found = statuses(job("ticking", ticking), job("timing", timing))
    assert dict(found) == {"ticking": "passed", "timing": "passed"}
    assert not (tmp_path / "disturbed").exists()


def test_a_job_waits_for_memory_and_one_that_dies_or_hangs_in_its_turn_blocks_nobody():
    dies = job("dies", "import os\nwith alone(): os._exit(3)", 8)
    hangs = job("hangs", "with alone(): time.sleep(600)", 99)
    found = statuses(dies, hangs, job("last", "pass", 8), turn_seconds=2)
    assert found == [("dies", "failed"), ("hangs", "ran out of time"), ("last", "passed")]


def test_the_time_limit_kills_what_runs_and_starts_no_more():
    slow, never = job("slow", "time.sleep(600)"), job("never", "pass")
    assert statuses(slow, never, processes=1, seconds=0.3) == [("slow", "ran out of time")]
    assert slow.process.returncode == -signal.SIGKILL and never.status == "did not start"
