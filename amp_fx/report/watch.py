"""`collect`: watch which graphs a program calls, and the matrix work that it does outside them."""

import collections
import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from amp_fx import compat
from amp_fx.errors import OptionError
from amp_fx.observe import eager_flops
from amp_fx.observe.calls import BACKEND_NAME
from amp_fx.observe.record import Record, observed_by
from amp_fx.passes.graph import stack
from amp_fx.policy import formats
from amp_fx.report import build, rules, uncaptured
from amp_fx.report.data import Graph, Uncaptured
from amp_fx.report.report import Report


@functools.cache
def _aten_name(op: Any) -> str:
    return (compat.qualified_name(op) or "").removeprefix("aten::")


class Watch(compat.EagerMode):
    """Counts what runs in calls of functions that were compiled with amp_fx. Forward only."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: dict[Record, collections.Counter[str]] = {}  # by the module that ran it
        self._work: dict[Uncaptured, list[int]] = {}  # all FLOPs, and those in 16 bits
        self._names = stack.Names()
        self._stops = compat.Stops()
        self._found_stops: list[compat.Stop] | None = None

    def finish(self) -> None:
        self._found_stops = self._stops.found()

    def graph_runs(self, record: Record) -> None:
        # DDP's optimizer runs graphs on fake tensors, and checkpointing runs them a second time.
        if not compat.is_compiling() and not (compat.in_backward() and record in self._calls):
            name = self._names.of(stack.modules_in(stack.frames()))
            self._calls.setdefault(record, collections.Counter())[name] += 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = _aten_name(func)
        formula = eager_flops.formula(name)
        is_matrix = formula is not None or name in eager_flops.COMPOSITES
        if not is_matrix or compat.in_backward() or compat.is_compiling():
            return func(*args, **kwargs)
        frames = stack.frames()
        inside = _uncaptured(frames)
        is_nested = any(getattr(arg, "is_nested", False) for arg in args)  # it has other kernels
        if inside is not None and compat.is_composite(func) and not is_nested:
            return self.in_parts(func, args, kwargs)
        result = func(*args, **kwargs)
        if inside is not None and formula is not None:
            flops, dtype = eager_flops.count(formula, args, result)
            if dtype.is_floating_point:
                modules = stack.modules_in(frames)
                place = uncaptured.of_eager_work(inside, modules, self._names.of(modules))
                counts = self._work.setdefault(place, [0, 0])
                counts[0] += flops
                counts[1] += flops if dtype in formats.HALF else 0
        return result

    def report(self, graphs_of: Callable[..., Any] = build.graphs) -> Report:
        records = list(self._calls)
        graphs: list[Graph] = []
        for number, (record, calls) in enumerate(list(self._calls.items())):
            graphs += graphs_of(record, f"graph_{number}", calls.total(), list(calls))
        stops = self._stops.found() if self._found_stops is None else self._found_stops
        work = [
            dataclasses.replace(g, flops=n, low_flops=low) for g, (n, low) in self._work.items()
        ]
        outside = uncaptured.merged(work, records, stops)
        return Report(
            graphs=tuple(graphs),
            uncaptured=outside,
            idle_rules=tuple(rules.idle(records, graphs, outside)),
            warnings=tuple(dict.fromkeys(w for record in records for w in record.plan.warnings)),
        )


class Collector:
    """The value of a ``with amp_fx.collect()`` block. It can still be read after the block."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    @property
    def report(self) -> Report:
        """The report on everything that has run in the block so far."""
        return self._watch.report()


@contextlib.contextmanager
def collect(*, min_coverage: float | None = None) -> Iterator[Collector]:
    """Collect the graphs of amp_fx that run in the block, whenever they were compiled.

    It causes no recompile. Eager matrix work counts only inside a call that was compiled with
    amp_fx, on the same thread. Every eager op in the block passes through Python, so use it for a
    few steps, and not for a timed run.

    Args:
        min_coverage: The smallest share of the matrix FLOPs, from 0 to 1, that must run in 16 bits
            or fewer. It is checked at the end of the block.

    Returns:
        A context manager that gives a `Collector`.

    Raises:
        CoverageError: The coverage is below `min_coverage`, as it is if no graph ran.
        OptionError: `min_coverage` is not a number from 0 to 1.
    """
    if min_coverage is not None:
        check_share(min_coverage)
    watch = Watch()
    collector = Collector(watch)
    try:
        with observed_by(watch.graph_runs), watch:
            yield collector
    finally:
        watch.finish()
    if min_coverage is not None:
        collector.report.require(min_coverage)


def check_share(share: object) -> None:
    is_number = isinstance(share, numbers.Real) and not isinstance(share, bool)
    if not is_number or not 0 <= share <= 1:  # type: ignore[operator]
        raise OptionError(f"The least coverage is a share from 0 to 1, such as 0.9, not {share!r}.")


def _uncaptured(frames: list[FrameType]) -> list[FrameType] | None:
    """Return the frames in the innermost compiled call, if it is ours and no graph is running."""
    for depth, frame in enumerate(frames):
        if frame.f_code.co_name == "run_graph" and not stack.is_users(frame.f_code.co_filename):
            return None
        if (backend := compat.backend_entered_by(frame)) is not None:
            name = backend if isinstance(backend, str) else getattr(backend, "__name__", "")
            return frames[:depth] if name == BACKEND_NAME else None
    return None
