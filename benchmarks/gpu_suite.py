"""Run the GPU tests, then time the kernels, fp8 and the models. Offline, and within 8 minutes.

Without a GPU this is a dry run: the GPU tests skip, and the benchmarks run at tiny sizes in
Triton's interpreter, where their figures mean nothing.
"""

import argparse
import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.common import missing, output_path, write_json

ROOT = Path(__file__).resolve().parents[1]
# The second by which each stage must have ended. One that ends early leaves its time to the next.
DEADLINES = {"tests": 140, "kernels": 200, "fp8": 290, "models": 470}
NEEDS = dict.fromkeys(DEADLINES, ("triton",)) | {"tests": ("pytest", "hypothesis", "triton")}
VERSIONS = ("torch", "triton")
TESTS = [
    "tests/gpu",
    "tests/triton_kernels/test_attention.py",
    "tests/triton_kernels/test_fp8.py",
    "tests/triton_kernels/test_norms.py",
]


def run(command: list[str], seconds: float | None) -> dict[str, Any]:
    start, environment = time.monotonic(), os.environ | {"HF_HUB_OFFLINE": "1"}
    process = subprocess.Popen(
        [sys.executable, *command], cwd=ROOT, env=environment, start_new_session=True
    )
    try:
        status = "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        status = "ran out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with its test and compile workers
        process.wait()
    return {"status": status, "seconds": round(time.monotonic() - start, 1)}


def command_of(stage: str, is_dry: bool, results: Path) -> list[str]:
    if stage != "tests":
        return [f"benchmarks/gpu_{stage}.py", "--json", str(results), *["--dry-run"] * is_dry]
    workers = [] if missing(["xdist"]) else ["-n", "auto", "--maxprocesses=12"]
    chosen = ["tests/gpu/test_on_gpu.py"] if is_dry else [*TESTS, *workers]
    return ["-m", "pytest", "-q", "-rs", *chosen]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=output_path, default="gpu.json", help="where to write")
    parser.add_argument("--dry-run", action="store_true", help="as without a GPU")
    arguments = parser.parse_args()
    if arguments.dry_run:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    start, is_dry = time.monotonic(), not torch.cuda.is_available()
    if is_dry:
        print("No GPU is in use, so this is a dry run, which measures nothing.", flush=True)
    report: dict[str, Any] = {
        "dry_run": is_dry,
        "gpu": None if is_dry else torch.cuda.get_device_name(),
        "versions": {n: missing([n]) or importlib.import_module(n).__version__ for n in VERSIONS},
    }
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("AMP_FX_CACHE_DIR", folder)
        for stage, deadline in DEADLINES.items():
            results, left = Path(folder, f"{stage}.json"), start + deadline - time.monotonic()
            if reason := missing(NEEDS[stage]):
                report[stage] = {"status": reason, "seconds": 0}
            else:
                report[stage] = run(command_of(stage, is_dry, results), None if is_dry else left)
            if results.exists():
                report[stage]["results"] = json.loads(results.read_text())
            write_json(arguments.json, report)
            print(f"{stage}: {report[stage]['status']} in {report[stage]['seconds']} s", flush=True)
    print(f"Wrote {arguments.json}")
    return any(report[stage]["status"] in ("failed", "ran out of time") for stage in DEADLINES)


if __name__ == "__main__":
    sys.exit(main())
