"""The measurements and the command line that the GPU benchmarks share."""

import argparse
import functools
import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from amp_fx import timing
from amp_fx.observe.metrics import relative_l2
from benchmarks import common

Step = Callable[[], Any]
Case = Callable[[torch.device], dict[str, Any]]

_WARM_UP_CALLS, _ROUNDS, _REPEATS = 3, 7, 10


def _medians_ms(times: Mapping[str, Sequence[float]]) -> dict[str, float]:
    return {name: statistics.median(seconds) * 1e3 for name, seconds in times.items()}


def milliseconds(steps: Mapping[str, Step], device: torch.device) -> dict[str, float]:
    """Return the median wall time of each step. A dry run makes one call."""
    if device.type != "cuda":
        return _medians_ms(timing.wall_times(steps, device, 1, 1))
    timing.wall_times(steps, device, 1, _WARM_UP_CALLS)
    return _medians_ms(timing.wall_times(steps, device, _ROUNDS, _REPEATS))


def _peak_megabytes(step: Step) -> float:
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() / 1e6


def training(
    steps: Mapping[str, Step], ours: str, reference: Step, device: torch.device
) -> dict[str, Any]:
    """Measure steps that return gradients: their error, wall time, GPU time and peak memory."""
    want = reference()
    errors = {name: relative_l2(step(), want) for name, step in steps.items()}
    times = milliseconds(steps, device)
    report = {"ms": times, "gradient_error": errors, "speedup": times[common.PEER] / times[ours]}
    if device.type == "cuda":
        timers = {n: functools.partial(timing.gpu_seconds, s, device) for n, s in steps.items()}
        report["gpu_ms"] = _medians_ms(timing.interleaved(timers, 3))
        report["peak_mb"] = {name: _peak_megabytes(step) for name, step in steps.items()}
    return report


def main(description: str | None, cases: Mapping[str, Case], dry_cases: list[str]) -> None:
    """Run the cases, and write the report after each so that a time limit loses only one."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", type=common.output_path, help="where to write the results")
    parser.add_argument("--only", nargs="+", choices=cases, metavar="NAME", help=", ".join(cases))
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes, in the interpreter")
    arguments = parser.parse_args()
    if arguments.dry_run:
        from tests.gpuless import interpreter

        interpreter.install()
    elif not torch.cuda.is_available():
        parser.error("there is no GPU. --dry-run checks the script without one.")
    device, report = torch.device("cpu" if arguments.dry_run else "cuda"), {}
    for name in arguments.only or (dry_cases if arguments.dry_run else cases):
        torch.compiler.reset()
        torch.manual_seed(0)
        report[name] = cases[name](device)
        if arguments.dry_run:
            report[name]["interpreted"] = sorted(set(interpreter.launches))
            interpreter.launches.clear()
        print(name, "ran" if arguments.dry_run else json.dumps(report[name]), flush=True)
        common.write_json(arguments.json, report)
