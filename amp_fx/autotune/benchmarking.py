"""One contest: check each candidate against the stock kernel, time them, and keep the winner."""

import collections
import contextlib
import dataclasses
import functools
import math
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from amp_fx import compat
from amp_fx.autotune import cache
from amp_fx.compat import gpu
from amp_fx.errors import AmpFxWarning

STOCK = "stock"
Candidate = Callable[..., Any]

_CLOSE = 0.93
_ROUNDS = (3, 25)  # at least, at most
_SECONDS = 0.15  # for one contest, once it has had its least number of rounds
_ALLOWANCE, _WINDOW = 12.0, 60.0  # contests take at most so many of the last so many seconds

_lock = threading.RLock()
_spent: collections.deque[tuple[float, float]] = collections.deque()  # (when it ended, seconds)


@dataclasses.dataclass(frozen=True)
class Verdict:
    name: str
    reason: str


def size_class(size: int, limit: int | None = None) -> int:
    """The nearest power of two, which stands for all sizes around it."""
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
    """The fastest of `candidates` whose results agree with those of ``candidates[STOCK]``.

    Each is called with the real tensors of ``make_inputs()`` and returns tensors in any nesting.
    They agree if each relative L2 distance is within `tolerance`. Nothing is called where the
    verdict for `shape_class` is cached. A close result goes to `favoured`.
    Grad mode is off, and the random state is put back. If the contest fails, the stock one wins.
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
            with _on_the_device(device):
                verdict = _hold(kind, device, candidates, make_inputs(), tolerance, favoured)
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
    """Kernels differ in what they save for backward, and so in the collectives recomputed there."""
    ranks = torch.distributed
    return ranks.is_available() and ranks.is_initialized() and ranks.get_world_size() > 1


def _recently_spent() -> float:
    while _spent and _spent[0][0] < time.monotonic() - _WINDOW:
        _spent.popleft()
    return sum(seconds for _, seconds in _spent)


@contextlib.contextmanager
def _on_the_device(device: torch.device) -> Iterator[None]:

    start, gpus = time.monotonic(), [device] if device.type == "cuda" else []
    try:
        with compat.real_tensors(), torch.random.fork_rng(gpus), torch.no_grad():
            yield
    finally:
        _spent.append((time.monotonic(), time.monotonic() - start))


def _hold(
    kind: str,
    device: torch.device,
    candidates: Mapping[str, Candidate],
    inputs: Sequence[Any],
    tolerance: float,
    favoured: str,
) -> Verdict:
    expected = candidates[STOCK](*inputs)
    sound, dropped = {STOCK: candidates[STOCK]}, ""
    for name, kernel in candidates.items():
        if name == STOCK:
            continue
        if fault := _fault(kernel, inputs, expected, tolerance):
            message = f"amp_fx: the {kind} kernel {name!r} is not used, because it {fault}"
            warnings.warn(message, AmpFxWarning, stacklevel=2)
            dropped += f"; {name} was dropped, because it {fault}"
        else:
            sound[name] = kernel
    times = _time(sound, inputs, device)
    winner = min(times, key=lambda name: times[name] * (_CLOSE if name == favoured else 1))
    figures = ", ".join(f"{name} {seconds * 1e3:.3g} ms" for name, seconds in times.items())
    return Verdict(winner, f"timed on this device: {figures}{dropped}")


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
    """The best time of each, taking turns. Noise only ever adds time."""
    once = _on_a_gpu if device.type == "cuda" else _on_the_host
    best, end = dict.fromkeys(kernels, math.inf), time.perf_counter() + _SECONDS
    for done in range(_ROUNDS[1]):
        if done >= _ROUNDS[0] and time.perf_counter() > end:
            break
        for name, kernel in kernels.items():
            best[name] = min(best[name], once(functools.partial(kernel, *inputs), device))
    return best


def _on_the_host(call: Callable[[], Any], device: torch.device) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _on_a_gpu(call: Callable[[], Any], device: torch.device) -> float:
    """The card's own time. An eager call's Python can take longer, and compiled code has none.

    So the card is kept busy until the host has queued the whole call.
    """
    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        gpu.spin(2 * _on_the_host(call, device))
        start.record()
        call()
        end.record()
        end.synchronize()
    return start.elapsed_time(end) / 1e3
