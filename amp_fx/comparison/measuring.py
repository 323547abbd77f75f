"""Measure each setup, and time all of them in interleaved rounds."""

import contextlib
import dataclasses
import math
from typing import Any

import torch

from amp_fx import timing
from amp_fx.backend import Backend
from amp_fx.comparison import setups
from amp_fx.comparison.result import Comparison, Row
from amp_fx.comparison.setups import Setup, Step
from amp_fx.comparison.workload import Workload
from amp_fx.compat import memory
from amp_fx.errors import cause
from amp_fx.report import collect
from amp_fx.report.render import text

_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 40
_SECONDS, _SAMPLE_SECONDS = 10.0, 0.02  # for all rounds, and the least for one setup in a round


def measure(
    work: Workload, all_setups: list[Setup], rounds: int | None, limit: int, bar: Any
) -> Comparison:
    """Return a row for each setup. `limit` is the recompile limit of the user's own compiles."""
    rows, timers, notes = [], {}, []
    backend = Backend()  # so that a later compile of the user's still gives its warnings
    if all_setups[-1].freezes:
        notes.append("The compiled rows have frozen weights.")
    if work.is_random:
        notes.append("The call draws random numbers, so its error is without dropout.")
    with contextlib.ExitStack() as stack:
        for setup in all_setups:
            bar.set_postfix_str(f"compiling {setup.name}" if setup.options else setup.name)
            step = stack.enter_context(setups.compiled(work, setup, backend))
            try:
                rows.append(_untimed_row(step, backend, notes))
                timers[setup.name] = step.seconds
                notes += _notes_on_graphs(step, limit)
            except Exception as error:
                if setup.autocast is None:
                    raise
                rows.append(Row(setup.name))  # autocast fails on some valid programs
                notes.append(f"{setup.name} fails with {cause(error)}")
            bar.update()
        times = timing.interleaved(
            timers,
            rounds or _MOST_ROUNDS,
            budget=_SECONDS,
            min_rounds=rounds or _FEWEST_ROUNDS,
            sample_seconds=_SAMPLE_SECONDS,
            on_round=lambda number: bar.set_postfix_str(f"timing round {number}"),
        )
        bar.update()
    timed = (dataclasses.replace(row, times=tuple(times.get(row.name, ()))) for row in rows)
    return Comparison(_title(work), tuple(timed), tuple(notes))


def _untimed_row(step: Step, backend: Backend, notes: list[str]) -> Row:
    work, setup = step.work, step.setup
    compile_seconds = coverage = error = graphs = None
    if setup.options:
        compile_seconds, graphs = step.warm_up(), step.graphs.total()
    if setup.is_ours:
        with collect() as seen:
            step.each(lambda run: run() is None)
        coverage = seen.report.coverage
        if coverage < 0.9 or seen.report.summary.eight_bit_flops:
            notes.append(f"With {setup.name}, {text.headline(seen.report)}.")
    peaks = step.each(lambda run: memory.peak_bytes(run, work.device))
    if setup.options or work.has_half_tensors:
        error = _worst_error(step, backend)
    peak = None if None in peaks else max(peaks)
    return Row(setup.name, (), error, peak, compile_seconds, coverage, step.weight_bytes(), graphs)


def _worst_error(step: Step, backend: Backend) -> float | None:
    work = step.work
    if not work.reference(0):
        return None
    with contextlib.ExitStack() as stack:
        if work.is_random:
            step = stack.enter_context(setups.compiled(work, step.setup, backend, like_eager=True))
        errors = [step.error(index) for index in range(len(work.batches))]
    return max(errors, key=lambda each: math.inf if math.isnan(each) else each)


def _notes_on_graphs(step: Step, limit: int) -> list[str]:
    name, most = step.setup.name, max(step.graphs.values(), default=0)
    if step.setup.options and not most:
        return [f"Dynamo compiled no graph for {name}, so that row times eager code."]
    if most > limit:
        return [
            f"With {name}, Dynamo compiled one function {most} times. compare raised "
            f"torch._dynamo.config.recompile_limit from {limit}, beyond which calls run eagerly."
        ]
    return []


def _title(work: Workload) -> str:
    device, count = work.device, len(work.batches)
    where = f"{device}, {torch.get_num_threads()} threads" if device.type == "cpu" else device
    if work.trains:
        title = f"Forward and backward on {where}. The error is the gradients' relative L2."
    else:
        title = f"Inference on {where}. The error is the worst output's L2 over its spread."
    if count > 1:
        title += f"\nTimes are totals over {count} batches. Error and peak are the worst batch's."
    return title
