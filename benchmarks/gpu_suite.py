"""Run the GPU tests and benchmarks, offline and within 8 minutes.

Each case compiles in a process of its own, beside the others, and is timed while they are paused.
Without a GPU this is a dry run: the GPU tests skip, and the benchmarks run at tiny sizes in
Triton's interpreter, where their figures mean nothing.
"""

import argparse
import contextlib
import importlib
import importlib.metadata
import json
import math
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import gpu_jobs
from benchmarks.common import missing, output_path, write_json
from benchmarks.gpu_jobs import Job

STAGES = ("tests", "library", "fp8", "kernels", "models")
DEFAULT_STAGES = STAGES[:-1]
SECONDS = 460  # starting and stopping take the rest of 8 minutes
TESTS_GIGABYTES = 28  # twelve CUDA contexts, and a norm of two billion elements
VERSIONS = ("torch", "triton", "transformers")


def jobs_of(choice: str) -> list[Job]:
    """Return the jobs of ``stage`` or of ``stage:case``. Their commands still lack ``--json``."""
    stage, _, case = choice.partition(":")
    if stage not in STAGES:
        raise argparse.ArgumentTypeError(f"{stage!r} is not one of {', '.join(STAGES)}")
    script = [sys.executable, "-u", str(Path(__file__).with_name(f"gpu_{stage}.py"))]
    if stage == "tests":
        return [Job(choice, [*script, *(["--only", case] if case else [])], TESTS_GIGABYTES)]
    cases = importlib.import_module(f"benchmarks.gpu_{stage}").CASES
    if case and case not in cases:
        raise argparse.ArgumentTypeError(f"{case!r} is not one of {', '.join(cases)}")
    names = [case] if case else cases
    return [Job(f"{stage}:{n}", [*script, "--only", n], cases[n].gigabytes) for n in names]


def outcome_of(job: Job, results: Path) -> dict[str, Any]:
    found = json.loads(results.read_text()) if results.exists() else {}
    stage, _, case = job.name.partition(":")
    own = found if stage == "tests" else found.get(case, {})
    return {"status": job.status, "seconds": job.seconds} | own


def summary_of(name: str, outcome: dict[str, Any]) -> str:
    lines = [f"{name}: {outcome['status']} in {outcome['seconds']} s"]
    for key in ("failed", "unfinished"):
        lines += [f"  {key}: {each}" for each in outcome.get(key, ())]
    for each, speedup in outcome.get("speedup", {}).items() if "peak_mb" in outcome else ():
        miss = "" if outcome["meets_target"].get(each, True) else ", which misses its target"
        lines.append(f"  {each}: {outcome['peak_mb'][each] / 1e3:.1f} GB, {speedup:.2f}x{miss}")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "stages",
        nargs="*",
        type=jobs_of,
        metavar="STAGE[:CASE]",
        help=f"of {', '.join(STAGES)}. The default is all but the last.",
    )
    parser.add_argument("--json", type=output_path, default="gpu.json", help="where to write")
    parser.add_argument("--seconds", type=float, help=f"the time limit; {SECONDS} on a GPU")
    parser.add_argument("--dry-run", action="store_true", help="as without a GPU")
    arguments = parser.parse_args()
    if arguments.dry_run:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if is_dry := not torch.cuda.is_available():
        print("No GPU is in use, so this is a dry run, which measures nothing.", flush=True)
    chosen = arguments.stages or map(jobs_of, DEFAULT_STAGES)
    jobs = list({job.name: job for each in chosen for job in each}.values())
    report: dict[str, Any] = {
        "dry_run": is_dry,
        "gpu": None if is_dry else torch.cuda.get_device_name(),
        "versions": {n: missing([n]) or importlib.metadata.version(n) for n in VERSIONS},
    }
    for job in list(jobs):
        needs = ["triton", *(["pytest", "hypothesis"] if job.name.startswith("tests") else [])]
        report[job.name] = {"status": missing(needs) or job.status, "seconds": 0}
        if missing(needs):
            jobs.remove(job)
    write_json(arguments.json, report)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HF_HUB_OFFLINE"] = "1"
        os.environ.setdefault("AMP_FX_CACHE_DIR", folder)
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
        paths = {job: Path(folder, f"{index}.json") for index, job in enumerate(jobs)}
        for job, path in paths.items():
            job.command = [*job.command, "--json", str(path), *["--dry-run"] * is_dry]

        def record(job: Job) -> None:
            report[job.name] = outcome_of(job, paths[job])
            write_json(arguments.json, report)
            print(summary_of(job.name, report[job.name]), flush=True)

        with contextlib.suppress(KeyboardInterrupt):  # the summary names what was stopped
            gpu_jobs.run(
                jobs,
                record,
                gigabytes=math.inf if is_dry else torch.cuda.mem_get_info()[0] / 1e9,
                processes=len(os.sched_getaffinity(0)),
                seconds=arguments.seconds or (math.inf if is_dry else SECONDS),
            )
    names = [name for name in report if name.partition(":")[0] in STAGES]
    print("", *(summary_of(name, report[name]) for name in names), sep="\n")
    print(f"Wrote {arguments.json}")
    return any(job.status != gpu_jobs.PASSED for job in jobs)


if __name__ == "__main__":
    sys.exit(main())
