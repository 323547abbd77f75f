"""Autotuning: check each candidate against the stock kernel, time them, and pick the fastest."""

import collections
import contextlib
import dataclasses
import functools
import logging
import math
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from amp_fx import compat, timing
from amp_fx.autotune import cache
from amp_fx.errors import AmpFxWarning

STOCK, OURS = "stock", "amp_fx"
log = logging.getLogger("amp_fx.kernels")
Candidate = Callable[..., Any]

_CLOSE = 0.93  # another kernel must take less than this share of the favoured one's time
_MIN_ROUNDS, _MAX_ROUNDS = 3, 25
_BUDGET = 0.15  # seconds for one benchmark, once it has run its minimum of rounds
_ALLOWANCE, _WINDOW = 12.0, 60.0  # autotuning takes at most 12 of the last 60 seconds

_lock = threading.RLock()
_spent: collections.deque[tuple[float, float]] = collections.deque()  # (when it ended, seconds)


@dataclasses.dataclass(frozen=True)
class Verdict:
    """The name of the chosen candidate, and why it was chosen."""

    name: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """The arguments of `fastest`. The stock candidate is the reference."""

    shape_class: str
    candidates: Mapping[str, Candidate]
    samples: Callable[[], Sequence[Any]]
    tolerance: float
    favoured: str = STOCK
    device: torch.device = dataclasses.field(default_factory=lambda: torch.device("cpu"))


@dataclasses.dataclass(frozen=True)
class Replacement:
    """What a matcher returns for a node that its kernel can run."""

    name: str  # the kernel's, as plans report it
    install: Callable[[str], None]  # puts the candidate of this name into the graph
    test: Benchmark | Verdict  # a verdict if nothing needs to be timed

    def choose(self, forced_by: str | None = None) -> tuple[str, str]:
        """Install the fastest candidate. Return its name, or "" for the stock one, and why."""
        if isinstance(test := self.test, Verdict):
            verdict = test
        elif forced_by and OURS in test.candidates:
            verdict = Verdict(OURS, f"kernels={forced_by!r} asks for it")
        elif forced_by:
            verdict = Verdict(STOCK, "amp_fx's kernel cannot run")
        else:
            given = (self.name, test.shape_class, test.device, test.candidates, test.samples)
            verdict = fastest(*given, tolerance=test.tolerance, favoured=test.favoured)
        log.debug("%s: the %s kernel runs: %s", self.name, verdict.name, verdict.reason)
        if verdict.name != STOCK:
            self.install(verdict.name)
        return {STOCK: "", OURS: self.name}.get(verdict.name, verdict.name), verdict.reason


def size_class(size: int, limit: int | None = None) -> int:
    """Return the nearest power of two, so that similar sizes share one benchmark."""
    nearest = 1 << round(math.log2(max(size, 1)))
    return nearest if limit is None else min(nearest, limit)


def fastest(
    kind: str,
    shape_class: str,
    device: torch.device,
    candidates: Mapping[str, Candidate],
    make_inputs: Callable[[], Sequence[Any]],
    *,
    tolerance: float,
    favoured: str = STOCK,
) -> Verdict:
    """Pick the fastest of `candidates` whose results agree with those of ``candidates[STOCK]``.

    Each is called with the real tensors of ``make_inputs()`` and returns tensors in any nesting.
    They agree if each relative L2 distance is within `tolerance`. Nothing is called where the
    verdict for `shape_class` is cached. A close result goes to `favoured`.
    Grad mode is off, and the random state is restored. A failed benchmark picks the stock kernel.
    """
    if len(candidates) == 1:
        return Verdict(STOCK, "no other kernel applies")
    if torch.are_deterministic_algorithms_enabled():
        return Verdict(STOCK, "nothing is timed under torch.use_deterministic_algorithms(True)")
    if has_peers():
        name = favoured if favoured in candidates else STOCK
        return Verdict(name, "nothing is timed on one of several ranks, so that all compile alike")
    key = cache.key(kind, shape_class, device, list(candidates))
    with _lock:
        entry = cache.read(key)
        if entry and entry.get("name") in list(candidates) and isinstance(entry.get("reason"), str):
            return Verdict(entry["name"], entry["reason"])
        if _recently_spent() > _ALLOWANCE:
            return Verdict(STOCK, "the time allowed for timing kernels had run out")
        try:
            with _benchmarking_on(device):
                verdict = _benchmark(kind, device, candidates, make_inputs(), tolerance, favoured)
        except torch.OutOfMemoryError:
            return Verdict(STOCK, "the device had no memory to spare for timing kernels")
        except Exception as error:  # compilers, drivers and allocators raise types of their own
            reason = f"the timing failed with {type(error).__name__}: {str(error).strip()[:300]}"
            message = f"amp_fx: {kind} keeps its stock kernel, because {reason}"
            warnings.warn(message, AmpFxWarning, stacklevel=2)
            return Verdict(STOCK, reason)
        cache.write(key, dataclasses.asdict(verdict))
        return verdict


def has_peers() -> bool:
    """Whether this process is one of several ranks, which must all pick the same kernels.

    Kernels differ in what they save for backward, and so in the collectives recomputed there.
    """
    ranks = torch.distributed
    return ranks.is_available() and ranks.is_initialized() and ranks.get_world_size() > 1


def _recently_spent() -> float:
    while _spent and _spent[0][0] < time.monotonic() - _WINDOW:
        _spent.popleft()
    return sum(seconds for _, seconds in _spent)


@contextlib.contextmanager
def _benchmarking_on(device: torch.device) -> Iterator[None]:
    start, gpus = time.monotonic(), [device] if device.type == "cuda" else []
    try:
        with compat.real_tensors(), torch.random.fork_rng(gpus), torch.no_grad():
            yield
    finally:
        _spent.append((time.monotonic(), time.monotonic() - start))


def _benchmark(
    kind: str,
    device: torch.device,
    candidates: Mapping[str, Candidate],
    inputs: Sequence[Any],
    tolerance: float,
    favoured: str,
) -> Verdict:
    expected = candidates[STOCK](*inputs)
    correct, dropped = {STOCK: candidates[STOCK]}, ""
    for name, kernel in candidates.items():
        if name == STOCK:
            continue
        if fault := _fault(kernel, inputs, expected, tolerance):
            message = f"amp_fx: the {kind} kernel {name!r} is not used, because it {fault}"
            warnings.warn(message, AmpFxWarning, stacklevel=2)
            dropped += f"; {name} was dropped, because it {fault}"
        else:
            correct[name] = kernel
    times = _time(correct, inputs, device)
    best = min(times, key=lambda name: times[name] * (_CLOSE if name == favoured else 1))
    figures = ", ".join(f"{name} {seconds * 1e3:.3g} ms" for name, seconds in times.items())
    return Verdict(best, f"timed on this device: {figures}{dropped}")


def _fault(kernel: Candidate, inputs: Sequence[Any], expected: Any, tolerance: float) -> str | None:
    try:
        result = kernel(*inputs)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # compilers and drivers raise types of their own
        return f"raised {type(error).__name__}: {str(error).strip()[:300]}"
    found, wanted = (compat.pytree.tree_leaves(value) for value in (result, expected))
    if [_signature(t) for t in found] != [_signature(t) for t in wanted]:
        return "returned other shapes or dtypes than the stock kernel"
    for got, want in zip(found, wanted, strict=True):
        if isinstance(want, torch.Tensor):
            distance, size = (got.float() - want.float()).norm(), want.float().norm()
            if not distance <= tolerance * size:
                return f"differed from the stock kernel by {distance / size:.2g}"
    return None


def _signature(value: Any) -> Any:
    return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else type(value)


def _time(
    kernels: Mapping[str, Candidate], inputs: Sequence[Any], device: torch.device
) -> dict[str, float]:
    """Return the minimum time of each kernel, since noise only ever adds time."""
    clock = timing.gpu_seconds if device.type == "cuda" else timing.wall_seconds
    timers = {
        name: functools.partial(clock, functools.partial(kernel, *inputs), device)
        for name, kernel in kernels.items()
    }
    # In a fixed order no kernel runs twice in a row, which would find its own data in the cache.
    times = timing.interleaved(
        timers, _MAX_ROUNDS, budget=_BUDGET, min_rounds=_MIN_ROUNDS, alternate=False
    )
    return {name: min(seconds) for name, seconds in times.items()}
