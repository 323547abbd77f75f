"""The record that the backend keeps of each compile, and the hooks that observe its graph."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.observe import check, deferred, repair
from amp_fx.observe.replay import TracedGraph
from amp_fx.observe.snapshot import Snapshot
from amp_fx.observe.verdict import Check, Verdict
from amp_fx.options import Options
from amp_fx.passes import pipeline
from amp_fx.passes.graph import stack
from amp_fx.passes.plan import Plan
from amp_fx.policy import Policy


@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    """One compile as plain data. It lives as long as the compiled graph does."""

    plan: Plan
    policy: Policy  # with the rules that the check added
    devices: frozenset[str]  # the types that a rule's `device` was compared with
    function: str  # the one that Dynamo was compiling
    before: Snapshot
    after: Snapshot
    ends_at: compat.Stop | None
    check: Check
    options: Options  # as the user gave them


ON_COMPILE: list[Callable[[Record], None]] = []
OBSERVERS: list[Callable[[Record], None]] = []  # called before each run of a graph


def rewrite(
    gm: fx.GraphModule, inputs: Sequence[Any], options: Options, graph: TracedGraph | None = None
) -> Record:
    """Rewrite `gm` in place, and return the record of that. With its traced `graph`, check it."""
    before = Snapshot.of(gm)
    if graph is None:
        plan, outcome = pipeline.run(gm, options), Check(Verdict.OFF, check.why_off(options))
    else:
        plan, outcome = check.rewrite(gm, graph, inputs, options, deferred.earlier_repair)
    outcome.tolerance = outcome.tolerance or options.tolerance or repair.default_tolerance(plan)
    frame = compat.frame_being_compiled()
    devices = {t.device.type for t in inputs if isinstance(t, torch.Tensor)}
    return Record(
        plan,
        outcome.policy(options.policy),
        frozenset([options.target.device] if options.target else devices),
        frame[0].co_name if frame and stack.is_users(frame[0].co_filename) else "",
        before,
        Snapshot.of(gm),
        compat.break_after(gm),
        outcome,
        options,
    )


def observable(compiled: Callable[..., Any], record: Record) -> Callable[..., Any]:
    """Wrap `compiled` so that it calls the observers. With no observer, that costs one test."""
    inner = compat.undisabled(compiled)

    def run_graph(*args: Any) -> Any:
        if not OBSERVERS:
            return inner(*args)
        for observer in tuple(OBSERVERS):
            observer(record)
        with compat.without_eager_modes():
            return inner(*args)

    return compat.copy_backend_attributes(run_graph, compiled)


@contextlib.contextmanager
def observed_by(observer: Callable[[Record], None]) -> Iterator[None]:
    OBSERVERS.append(observer)
    try:
        yield
    finally:
        OBSERVERS.remove(observer)
