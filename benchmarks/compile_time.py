"""Time whole SmolLM2's first call and first `generate` from empty caches, and then its speed.

The peer is bf16 autocast + Inductor. Each first call has a process of its own, which has only built
amp_fx's CPU kernels, as a machine does once. The exit status is 1 if a first call takes over half
of the peer's, or if compiling like blocks once costs over 3% of the speed.
"""

import argparse
import contextlib
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import transformers

import amp_fx
from amp_fx import timing
from amp_fx.cpu_kernels import library
from amp_fx.policy.hardware import Target
from amp_fx.report.render.text import table
from benchmarks.common import OURS, PEER, default_device, round_count, sharing_weights
from benchmarks.pretrained import SMOLLM2

MOST_TIME, LEAST_SPEED = 0.5, 0.97
JOBS = ("call", "generate", "train")
PROMPT, NEW_TOKENS = 64, 16


def load(layers: int | None) -> Any:
    cut = {"num_hidden_layers": layers} if layers else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32, **cut)
    return model.to(default_device()).eval()


def job_of(job: str, model: Any) -> Callable[[], object]:
    seeded = torch.Generator().manual_seed(0)
    shape = (2, 128) if job == "train" else (1, PROMPT)
    tokens = torch.randint(100, 20_000, shape, generator=seeded).to(model.device)
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}

    def train() -> None:
        model(**inputs, labels=tokens, use_cache=False).loss.backward()
        model.zero_grad()

    if job == "generate":
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return functools.partial(model.generate, **inputs, **lengths, pad_token_id=0)
    return train if job == "train" else torch.no_grad()(functools.partial(model, **inputs))


def first_call(job: str, setup: str, layers: int | None) -> float:
    """Return the seconds of the first call in this process."""
    model, block = load(layers), contextlib.nullcontext()
    library.available(full=False)  # for the peer too, so that both find the compiler probed
    start = time.perf_counter()
    if setup == OURS:
        # Where the cost model would lower nothing, there would be no casts and no check to time.
        amp_fx.compile(model, cost_model=torch.bfloat16 in Target.of(model.device).fast_dtypes())
    else:
        model.forward = torch.compile(model.forward)
        block = torch.autocast(model.device.type, torch.bfloat16)
    with block:
        job_of(job, model)()
    torch.get_device_module(model.device).synchronize()
    return time.perf_counter() - start


def in_new_process(job: str, setup: str, layers: int | None, built: str) -> float:
    """Run `first_call` with caches that hold only what the folder `built` does."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(built, folder, dirs_exist_ok=True)
        return float(_python(folder, "--first", job, setup, f"--layers={layers or 0}").split()[-1])


def _python(caches: str, *args: str) -> str:
    names = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "AMP_FX_CACHE_DIR")
    environment = os.environ | dict.fromkeys(names, caches)
    command = [sys.executable, __file__, *args]
    return subprocess.check_output(command, env=environment, text=True)


def compile_times(jobs: list[str], layers: int | None) -> bool:
    rows, meets = [["first", "peer, s", "amp_fx, s", "over peer"]], True
    with tempfile.TemporaryDirectory() as built:
        _python(built, "--build")
        for job in jobs:
            peer, ours = (in_new_process(job, setup, layers, built) for setup in (PEER, OURS))
            rows.append([job, f"{peer:.1f}", f"{ours:.1f}", f"{ours / peer:.2f}"])
            print(*rows[-1], file=sys.stderr, flush=True)
            meets &= ours <= MOST_TIME * peer
    print(table(rows))
    return meets


def speeds(jobs: list[str], layers: int | None, rounds: int) -> bool:
    model, meets = load(layers), True
    rows = [["once compiled", "whole graph, ms", "speed of the pieces (quartiles)"]]
    for job in jobs:
        models = {on: amp_fx.compile(sharing_weights(model), regional=on) for on in (True, False)}
        calls = {str(on): job_of(job, each) for on, each in models.items()}
        for call in (*calls.values(), *calls.values()):
            call()
        times = timing.wall_times(calls, model.device, rounds)
        found = timing.speedup(times["True"], over=times["False"])
        rows.append(
            [job, f"{min(times['False']) * 1e3:.0f}", "{:.3f} ({:.3f}-{:.3f})".format(*found)]
        )
        meets &= found.median >= LEAST_SPEED
    print(table(rows))
    return meets


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS[:2])
    parser.add_argument("--only", choices=["compile", "speed"])
    parser.add_argument("--layers", type=int, help="instead of all 30")
    parser.add_argument("--rounds", type=round_count, default=30)
    parser.add_argument("--first", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--build", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.build or given.first:
        print(first_call(*given.first, given.layers) if given.first else library.available())
        return 0
    meets = given.only == "speed" or compile_times(given.jobs, given.layers)
    return not (
        (given.only == "compile" or speeds(given.jobs, given.layers, given.rounds)) and meets
    )


if __name__ == "__main__":
    sys.exit(main())
