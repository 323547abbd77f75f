"""What the GPU benchmarks share: their arguments, their clock and their report."""

import argparse
import importlib.util
import json
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

Step = Callable[[], Any]
Case = Callable[[torch.device], dict[str, Any]]


def missing(packages: Iterable[str]) -> str | None:
    """Why something that needs these packages is left out, if it must be."""
    absent = [name for name in packages if importlib.util.find_spec(name) is None]
    return f"skipped for want of {', '.join(absent)}" if absent else None


def milliseconds(steps: Mapping[str, Step], device: torch.device) -> dict[str, float]:
    """The median of each over 7 rounds of 10 calls, taking turns. A dry run makes one call."""
    synchronize = torch.get_device_module(device).synchronize
    warm_up, rounds, calls = (3, 7, 10) if device.type == "cuda" else (0, 1, 1)
    for step in steps.values():
        for _ in range(warm_up):
            step()
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                step()
            synchronize()
            times[name].append((time.perf_counter() - start) / calls * 1e3)
    return {name: statistics.median(each) for name, each in times.items()}


def card_milliseconds(step: Step, device: torch.device) -> float | None:
    """The time that a step's kernels take, without the host's. None in a dry run."""
    if device.type != "cuda":
        return None
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(5):
            step()
        torch.cuda.synchronize()
    return sum(event.device_time_total for event in profile.key_averages()) / 5e3


def peak_megabytes(step: Step) -> float:
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() / 1e6


def on_the_card(steps: Mapping[str, Step], device: torch.device) -> dict[str, Any]:
    """The kernels' own time and the peak memory of each step."""
    return {
        "card_ms": {name: card_milliseconds(step, device) for name, step in steps.items()},
        "peak_mb": {n: peak_megabytes(step) for n, step in steps.items() if device.type == "cuda"},
    }


def main(description: str | None, cases: Mapping[str, Case], dry_cases: list[str]) -> None:
    """Run the cases, and write the report after each so that a time limit loses only one."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument("--only", nargs="+", choices=cases, metavar="NAME", help=", ".join(cases))
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes, in the interpreter")
    arguments = parser.parse_args()
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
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
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=2) + "\n")
