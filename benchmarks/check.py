"""Measure what the first call's check costs, in CPU time and, on a stub GPU, in peak memory.

The targets are 10% of a cold compile, three float32 forward passes, and no higher peak in a
training step. Later calls run the same code as with ``check=False``, which a test proves. The exit
status is 1 if a target is missed, or if the check changes a plan.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

if "--memory" in sys.argv:
    from tests.gpuless import stub_card

# isort: split
import torch
import transformers

import amp_fx
from amp_fx import backend
from amp_fx.observe import check, record
from amp_fx.report.render.text import table
from benchmarks.pretrained import TASKS

MOST_OF_A_COMPILE, MOST_FORWARD_PASSES = 0.1, 3
_SMALL = {"num_attention_heads": 16, "num_key_value_heads": 4, "intermediate_size": 5632}
LANGUAGE_MODELS = {
    "llama": {"num_hidden_layers": 2, "hidden_size": 2048, "vocab_size": 32_000, **_SMALL},
    "qwen2": {"num_hidden_layers": 2, "hidden_size": 896, "vocab_size": 151_936}
    | {"num_attention_heads": 14, "num_key_value_heads": 2, "intermediate_size": 4864},
}


def cpu_seconds(call: Callable[[], object]) -> float:
    """Count this process and the compilers that it starts, so that other work adds nothing."""
    start = sum(os.times()[:4])
    call()
    return sum(os.times()[:4]) - start


def timed(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        start = time.process_time()
        result = function(*args)
        seconds.append(time.process_time() - start)
        return result

    return run


@torch.no_grad()
def time_of(name: str, inner: str) -> tuple[list[Any], bool]:
    workload = TASKS[name](torch.float32).workload
    forward = min(cpu_seconds(lambda: workload.program(*workload.args)) for _ in range(3))
    program = torch.compile(workload.program, backend=backend.amp_fx, options={"inner": inner})
    spent: list[float] = []
    made: list[record.Record] = []
    with (
        mock.patch.object(check, "run", timed(check.run, spent)),
        mock.patch.object(backend, "TracedGraph", timed(backend.TracedGraph, spent)),
        mock.patch.object(record, "ON_COMPILE", [made.append]),
    ):
        total = cpu_seconds(lambda: program(*workload.args))
    (found,), share, passes = made, sum(spent) / (total - sum(spent)), sum(spent) / forward
    row = [name, found.check.verdict, f"{found.check.before or 0:.3f}", f"{sum(spent):.2f}"]
    meets = passes <= MOST_FORWARD_PASSES and (share <= MOST_OF_A_COMPILE or inner != "inductor")
    return [*row, f"{share:.1%}", f"{passes:.1f}"], meets and not found.check.raised


def memory_of(name: str, loss_only: bool) -> tuple[list[Any], bool]:
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(name, **LANGUAGE_MODELS[name])
        model = transformers.AutoModelForCausalLM.from_config(config)
        tokens = torch.zeros(8, 1024, dtype=torch.long)
    amp_fx.compile(model, loss_only=loss_only, kernels="inductor")
    peaks, run = [], check.run

    def measured(*args: Any) -> Any:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        outcome = run(*args)
        peaks.append((torch.cuda.max_memory_allocated() - before, outcome))
        return outcome

    def step() -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        model.zero_grad()

    # No kernel runs on the stub GPU, so every input looks constant.
    with (
        mock.patch.object(check, "run", measured),
        mock.patch.object(check, "proves_nothing", return_value=False),
    ):
        _, of_step = stub_card.measure_peak(step)
    of_check, outcome = max(peaks, key=lambda peak: peak[0])
    row = [name, loss_only, of_step >> 20, of_check >> 20]
    return row, 0 < of_check <= of_step and "fails" not in outcome.reason


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*TASKS, *LANGUAGE_MODELS])
    parser.add_argument("--memory", action="store_true", help="measure peaks on the stub GPU")
    parser.add_argument("--inner", default="inductor", help="'eager' skips the cold compile")
    given = parser.parse_args()
    names = LANGUAGE_MODELS if given.memory else TASKS
    chosen = [name for name in names if name in (given.only or names)]
    if given.memory:
        header = ["model", "loss only", "step, MiB", "check, MiB"]
        results = [memory_of(name, loss_only) for name in chosen for loss_only in (False, True)]
    else:
        header = ["model", "verdict", "error", "seconds", "of a compile", "forward passes"]
        with tempfile.TemporaryDirectory() as cache:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["AMP_FX_CACHE_DIR"] = cache
            results = [time_of(name, given.inner) for name in chosen]
    print(table([header, *(row for row, _ in results)]))
    return int(not all(meets for _, meets in results))


if __name__ == "__main__":
    sys.exit(main())
