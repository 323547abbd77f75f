"""Check a later call of a graph whose first inputs were constant or fake.

If that call fails the check, it runs the repaired graph eagerly, and a guard makes Dynamo compile
again. That compile finds the added rules here.
"""

import copy
import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import CodeType
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.compat import frozen_weights, rerun
from amp_fx.freezing import store
from amp_fx.freezing.graphs import CALL
from amp_fx.observe import check
from amp_fx.observe.replay import Planned, TracedGraph, Variant
from amp_fx.observe.verdict import Check, Verdict, warnings_for
from amp_fx.options import Freeze, Options
from amp_fx.passes.graph.caller import Caller
from amp_fx.passes.plan import Plan

_MAX_CALLS = 64  # a graph that all blocks share is called many times in one warm-up
_REPAIRS = weakref.WeakKeyDictionary[CodeType, dict[Hashable, Check]]()
forget = _REPAIRS.clear


def earlier_repair(plan: Plan, options: Options) -> Check | None:
    """Return the repair that a later call found for an earlier compile of the same graph."""
    frame = compat.frame_being_compiled()
    known = _REPAIRS.get(frame[0]) if frame and options.check else None
    return known.get(_signature(plan, options)) if known else None


def _signature(plan: Plan, options: Options) -> Hashable:
    """Identify a graph of a frame, whatever its sizes. DDP splits a frame into several."""
    matmuls = tuple((d.module, d.op, d.source) for d in plan.walk() if d.flops)
    return options.policy, options.dtype, options.format, options.tolerance, matmuls


class Deferred:
    """Stands in for a compiled graph. Create it inside the backend, where it can add its guard."""

    def __init__(
        self,
        compiled: Callable[..., Any],
        graph: TracedGraph,
        plan: Plan,
        options: Options,
        outcome: Check,
        warn: Callable[[Iterable[str]], None],
    ) -> None:
        self._compiled, self._options, self._outcome = compat.undisabled(compiled), options, outcome
        self._warn, self._signature = warn, _signature(plan, options)
        self._waiting: list[tuple[TracedGraph, Callable[[], Caller | None]]] = []
        self._calls, self._orders = 0, []  # type: ignore[var-annotated]
        compat.copy_backend_attributes(self, compiled)
        if (frame := compat.frame_being_compiled()) is None:
            outcome.verdict = Verdict.SKIPPED
            return
        code, is_stale = weakref.ref(frame[0]), [False]
        self._code, self._is_stale = code, is_stale
        compat.guard_on(
            lambda: is_stale[0] and rerun.may_recompile(code()),  # type: ignore[arg-type]
            "a later call has failed the check",
        )
        if options.freeze is Freeze.FREE_WEIGHTS:
            # Once the weights are freed, no later call can be checked, or be run eagerly.
            known = store.Stored.repair_count
            compat.guard_on(
                lambda: outcome.verdict is Verdict.PENDING and store.Stored.repair_count > known,
                "another graph has been repaired",
            )
        bare = copy.copy(graph)
        del bare.caller
        self._waiting.append((bare, _weakly(graph.caller)))

    def __call__(self, *args: Any) -> Any:
        if not self._waiting:
            return self._compiled(*args)
        if any(map(rerun.is_fake, args)):  # DDP compiles the next bucket for these strides
            result = self._compiled(*args)
            self._orders = [_order(value) for value in result]
            return result
        repaired = None if compat.in_backward() or check.is_capturing() else self._check(args)
        if repaired is None or any(
            map(frozen_weights.is_freed, args)
        ):  # which only forms can serve
            return self._compiled(*args)
        if call := CALL.get():
            call.needs_originals = True
        result = _run_eagerly(*repaired, args)
        return tuple(map(_in_order, result, self._orders)) if self._orders else result

    def _check(self, args: Sequence[Any]) -> Planned | None:
        """Check this call if it has real data. Return the graph to run in place of a ruined one."""
        try:
            graph, caller = waiting = self._waiting.pop()
        except IndexError:  # another thread is checking
            return None
        self._calls += 1
        graph = copy.copy(graph)
        outcome = check.guarded(lambda: self._measure(graph, caller, args))
        if outcome.verdict is Verdict.PENDING and self._calls < _MAX_CALLS:
            self._waiting.append(waiting)
            return None
        if outcome.verdict is Verdict.PENDING:
            outcome = Check(Verdict.SKIPPED, f"its first {_MAX_CALLS} calls had constant inputs")
        code = self._code()
        if outcome.raised and (obstacle := _obstacle(code)):
            outcome = dataclasses.replace(outcome, verdict=Verdict.UNREPAIRED, reason=obstacle)
        elif outcome.raised and code is not None:
            _REPAIRS.setdefault(code, {})[self._signature] = outcome
            self._is_stale[0], graph.rules = True, outcome.rules
        self._settle(outcome)
        return Variant.planned(self._options).graph_for(graph) if graph.rules else None

    def _measure(
        self, graph: TracedGraph, caller: Callable[[], Caller | None], args: Sequence[Any]
    ) -> Check:
        if check.proves_nothing(graph, args):
            return Check(Verdict.PENDING)
        if (found := caller()) is None:
            return Check(Verdict.SKIPPED, "the model that it was traced for is gone")
        graph.caller = found
        planned = Variant.planned(self._options).graph_for(graph)
        return check.run(graph, planned, args, self._options)

    def _settle(self, outcome: Check) -> None:
        vars(self._outcome).update(
            vars(outcome), tolerance=outcome.tolerance or self._outcome.tolerance
        )
        self._warn(warnings_for(outcome, self._options.tolerance))


def _run_eagerly(gm: fx.GraphModule, plan: Plan, args: Sequence[Any]) -> Any:
    """Run a graph once. Backward gets copies of the inputs that a compiled call may write first."""
    mutable = {decision.name for decision in plan.decisions if decision.mutable}
    inputs = zip(gm.graph.find_nodes(op="placeholder"), args, strict=True)
    written = {compat.storage_id(a) for n, a in inputs if n.name in mutable and compat.has_data(a)}
    if not written:
        return gm.forward(*args)

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().clone() if compat.storage_id(tensor) in written else tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        return gm.forward(*args)


def _obstacle(code: CodeType | None) -> str | None:
    if rerun.saved_tensors_are_hooked():
        return "the graph is unchanged, because a checkpoint must recompute with the same one"
    if code is None or not rerun.may_recompile(code):
        return "the graph is unchanged, because Dynamo may not compile it again"
    return None


def _order(value: Any) -> list[int] | None:
    """Return a tensor's dimensions, from the largest stride to the smallest."""
    if not isinstance(value, torch.Tensor):
        return None
    strides = [compat.size_hint(stride) or 0 for stride in value.stride()]
    return sorted(range(value.dim()), key=lambda dim: -strides[dim])


def _in_order(value: Any, order: list[int] | None) -> Any:
    if order is None or _order(value) == order:
        return value
    return value.permute(order).contiguous().permute([order.index(d) for d in range(len(order))])


def _weakly(caller: Caller) -> Callable[[], Caller | None]:
    """Return a weak reference to a caller's state, so that a waiting graph keeps no model alive."""
    names = caller.modules.weak_ref()
    caller = dataclasses.replace(caller, modules=None)  # type: ignore[arg-type]

    def restored() -> Caller | None:
        found = names()
        return None if found is None else dataclasses.replace(caller, modules=found)

    return restored
