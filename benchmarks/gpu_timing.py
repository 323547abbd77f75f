"""The measurements and the command line that the GPU benchmarks share."""

import argparse
import dataclasses
import functools
import gc
import json
import statistics
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from amp_fx import timing
from amp_fx.observe.metrics import relative_l2
from benchmarks import common, gpu_jobs
from benchmarks.common import PEER

Step = Callable[[], Any]

_WARM_UP_CALLS = 3  # CUDA graphs are recorded on the second call, and replayed on the third
_ROUNDS, _MAX_REPEATS, _ROUND_SECONDS = 7, 10, 0.1


@dataclasses.dataclass(frozen=True)
class Case:
    """One measurement. `make gpu` gives each a process of its own."""

    measure: Callable[[torch.device], dict[str, Any]]
    gigabytes: float  # an estimate of the GPU memory that its process needs
    needs: Sequence[str] = ()  # optional packages


def has_fp8() -> bool:
    return not torch.version.hip and torch.cuda.get_device_capability() >= (8, 9)


def _medians_ms(times: Mapping[str, Sequence[float]]) -> dict[str, float]:
    return {name: statistics.median(seconds) * 1e3 for name, seconds in times.items()}


def milliseconds(steps: Mapping[str, Step], device: torch.device) -> dict[str, float]:
    """Return the median wall time of each step. A dry run makes one call."""
    if device.type != "cuda":
        with gpu_jobs.alone():
            return _medians_ms(timing.wall_times(steps, device, 1, 1))
    timing.wall_times(steps, device, 1, 1)  # whatever is left to compile does so beside other jobs
    with gpu_jobs.alone():
        fastest = min(timing.wall_seconds(step, device) for step in steps.values())
        repeats = min(max(round(_ROUND_SECONDS / fastest), 1), _MAX_REPEATS)
        return _medians_ms(timing.wall_times(steps, device, _ROUNDS, repeats))


def _gpu_milliseconds(steps: Mapping[str, Step], device: torch.device) -> dict[str, float]:
    timers = {name: functools.partial(timing.gpu_seconds, s, device) for name, s in steps.items()}
    with gpu_jobs.alone():
        return _medians_ms(timing.interleaved(timers, 3))


def _held_bytes() -> int:
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated()


def _warm_up(step: Step, shared: int, device: torch.device) -> dict[str, float]:
    """Compile a step. Its peak counts the `shared` bytes, and not what other steps have kept."""
    others = _held_bytes() - shared
    found = {"first_call_s": timing.wall_seconds(step, device)}
    for _ in range(_WARM_UP_CALLS - 1 if device.type == "cuda" else 0):
        torch.cuda.reset_peak_memory_stats()
        step()
        found["peak_mb"] = (torch.cuda.max_memory_allocated() - others) / 1e6
    return found


def _errors(steps: Mapping[str, Step], reference: Step) -> dict[str, float]:
    want = reference()
    return {name: relative_l2(step(), want) for name, step in steps.items()}


def compare(
    steps: Mapping[str, Step],
    reference: Step | None,
    device: torch.device,
    targets: Mapping[str, float],
    synchronizes: bool = False,
) -> dict[str, Any]:
    """Measure each step's error, time and peak memory, and its speed-up over ``steps[PEER]``.

    A step that raises is printed and listed under "failed", and the others are still measured.
    CUDA events cannot leave out the host's time in a step that `synchronizes`.
    """
    shared, report = _held_bytes(), {}
    for name, step in steps.items():
        try:
            for key, value in _warm_up(step, shared, device).items():
                report.setdefault(key, {})[name] = value
        except Exception as error:
            if name == PEER:
                raise
            print(f"FAILED {name}\n{traceback.format_exc()}", flush=True)
            report.setdefault("failed", {})[name] = f"{type(error).__name__}: {error}"[:1000]
    working = {name: step for name, step in steps.items() if name not in report.get("failed", ())}
    if reference:
        report["error"] = _errors(working, reference)
    report["ms"] = times = milliseconds(working, device)
    if device.type == "cuda" and not synchronizes:
        report["gpu_ms"] = _gpu_milliseconds(working, device)
    report["speedup"] = speedups = {n: times[PEER] / ms for n, ms in times.items() if n != PEER}
    report["meets_target"] = {n: speedups.get(n, 0) >= least for n, least in targets.items()}
    return report


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value


def main(description: str | None, cases: Mapping[str, Case]) -> int:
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
    for name in arguments.only or cases:
        torch.compiler.reset()
        torch.manual_seed(0)
        reason = common.missing(cases[name].needs)
        report[name] = {"status": reason} if reason else _rounded(cases[name].measure(device))
        if arguments.dry_run:
            report[name]["interpreted"] = sorted(set(interpreter.launches))
            interpreter.launches.clear()
        else:
            print(name, json.dumps(report[name]), flush=True)
        common.write_json(arguments.json, report)
    return any("failed" in each for each in report.values())
