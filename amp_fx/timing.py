"""Timers for the CPU and the GPU, interleaved timing rounds, and paired speed-ups."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from amp_fx.compat import gpu

Call = Callable[[], object]
Timer = Callable[[], float]  # runs something once and returns the seconds that it took

_MAX_SAMPLES = 100  # of one timer in one round
_BATCH_SECONDS = 0.1


class Speedup(NamedTuple):
    """The median and the quartiles of the speed-ups that were measured within each round."""

    median: float
    q1: float
    q3: float

    def __str__(self) -> str:
        return f"{self.median:.2f}x ({self.q1:.2f}-{self.q3:.2f})"


def wall_seconds(call: Call, device: torch.device, repeats: int = 1) -> float:
    """Return the mean wall time of `repeats` calls, with `device` synchronized at both ends."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


def gpu_seconds(call: Call, device: torch.device) -> float:
    """Return the GPU time of a call, measured by CUDA events. It makes the call twice.

    The Python of an eager call can take longer than its kernels, and compiled code has none. So a
    spin kernel keeps the GPU busy until the host has queued the whole call.
    """
    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        gpu.spin(2 * wall_seconds(call, torch.device("cpu")))
        start.record()
        call()
        end.record()
        end.synchronize()
    return start.elapsed_time(end) / 1e3


def interleaved(
    timers: Mapping[str, Timer],
    rounds: int,
    *,
    budget: float = math.inf,
    min_rounds: int = 2,
    sample_seconds: float = 0.0,
    alternate: bool = True,
    on_round: Callable[[int], object] = lambda number: None,
) -> dict[str, list[float]]:
    """Run every timer in each round, so that a drift in the machine's speed affects all alike.

    Args:
        timers: The timers, by name.
        rounds: The largest number of rounds.
        budget: The wall time in seconds after which no further round starts.
        min_rounds: The number of rounds that run whatever the budget.
        sample_seconds: Within a round, a timer is repeated until it has measured this many
            seconds, and its median counts.
        alternate: Whether odd rounds run in reverse order, so that no timer always runs first.
        on_round: It is called before each round with the round's number, from 1.

    Returns:
        The seconds of each timer in each round.
    """
    times: dict[str, list[float]] = {name: [] for name in timers}
    deadline = time.perf_counter() + budget
    for done in range(rounds):
        if done >= min_rounds and time.perf_counter() > deadline:
            break
        on_round(done + 1)
        for name in reversed(times) if alternate and done % 2 else times:
            samples = [timers[name]()]
            while sum(samples) < sample_seconds and len(samples) < _MAX_SAMPLES:
                samples.append(timers[name]())
            times[name].append(statistics.median(samples))
    return times


def wall_times(
    calls: Mapping[str, Call], device: torch.device, rounds: int, repeats: int | None = None
) -> dict[str, list[float]]:
    """Return the mean wall time of `repeats` calls of each function in each interleaved round.

    By default, `repeats` is as many calls as the fastest function makes in a tenth of a second.
    """
    if repeats is None:
        fastest = min(wall_seconds(call, device, 2) for call in calls.values())
        repeats = max(1, round(_BATCH_SECONDS / fastest))
    timers = {
        name: functools.partial(wall_seconds, call, device, repeats) for name, call in calls.items()
    }
    return interleaved(timers, rounds)


def speedup(times: Sequence[float], *, over: Sequence[float]) -> Speedup:
    """Return how much faster `times` are than `over`, paired by round. It needs two rounds."""
    ratios = [theirs / ours for theirs, ours in zip(over, times, strict=True)]
    q1, median, q3 = statistics.quantiles(ratios, n=4, method="inclusive")
    return Speedup(median, q1, q3)
