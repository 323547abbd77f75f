"""Watch a program run: which graphs it calls, and the matrix work that it does outside them."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from types import FrameType
from typing import Any

from amp_fx import compat
from amp_fx.observe import eager_flops
from amp_fx.observe.calls import BACKEND_NAME
from amp_fx.observe.record import Record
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
        if inside is not None and compat.is_composite(func) and not any(map(_is_nested, args)):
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


def _is_nested(value: object) -> bool:
    """Composites have other kernels for nested tensors."""
    return getattr(value, "is_nested", False)


def _uncaptured(frames: list[FrameType]) -> list[FrameType] | None:
    """Return the frames in the innermost compiled call, if it is ours and no graph is running."""
    for depth, frame in enumerate(frames):
        if frame.f_code.co_name == "run_graph" and not stack.is_users(frame.f_code.co_filename):
            return None
        if (backend := compat.backend_entered_by(frame)) is not None:
            name = backend if isinstance(backend, str) else getattr(backend, "__name__", "")
            return frames[:depth] if name == BACKEND_NAME else None
    return None
