"""Turn the record of a compile into the graphs of a report."""

import collections
import copy
import math
from collections.abc import Iterable, Iterator, Mapping

from torch import fx

from amp_fx.observe.record import Record
from amp_fx.observe.snapshot import Entry, Snapshot, Value
from amp_fx.passes.graph.nodes import ITEM
from amp_fx.passes.plan import Decision, Plan
from amp_fx.policy import formats, ops
from amp_fx.report.data import Cast, Graph, Node

Modules = tuple[fx.GraphModule, fx.GraphModule]

_PLUMBING = ops.ANY_VIEW | ops.METADATA | {ITEM}
_ENDS = {"placeholder": "input", "get_attr": "input", "output": "output"}


def graphs(
    record: Record,
    name: str,
    calls: int = 1,
    served: Iterable[str] = (),
    modules: Modules | None = None,
) -> Iterator[Graph]:
    """Yield the graph, then its subgraphs, which are named ``<name>/<attribute>``."""
    requested = record.options.format

    def walk(
        name: str, plan: Plan, before: Snapshot, after: Snapshot, calls: int, own: Modules | None
    ) -> Iterator[Graph]:
        builder = _Builder(name, plan, before, after)
        nodes = tuple(map(builder.node, plan.decisions))
        casts = tuple(builder.casts())
        yield Graph(
            *(name, record.function, calls, tuple(served), nodes, casts, (before, after), own),
            # A pending check is filled in later, and a report must not change.
            check=copy.copy(record.check) if plan is record.plan else None,
            policy=record.check.policy(record.options.policy),
            requested=requested.name if requested and requested.is_quantized else None,
        )
        uses: collections.Counter[str] = collections.Counter()
        for node in nodes:  # the second body of an autograd.Function is its backward
            uses.update(node.bodies[:1] if node.op == "autograd_function_apply" else node.bodies)
        for attribute, body in plan.subgraphs:
            traced = attribute if attribute in before.bodies else body.traced_as
            yield from walk(
                f"{name}/{attribute}",
                body,
                before.bodies[traced],
                after.bodies[attribute],
                calls * uses[f"{name}/{attribute}"],
                own and (getattr(own[0], traced), getattr(own[1], attribute)),
            )

    return walk(name, record.plan, record.before, record.after, calls, modules)


class _Builder:
    def __init__(self, name: str, plan: Plan, before: Snapshot, after: Snapshot) -> None:
        self._name, self._before, self._after = name, before.entries, after.entries
        self._bodies = after.bodies
        self._planned = {decision.name for decision in plan.decisions}
        self._sources = {key: entry.inputs for key, entry in self._after.items()}
        self._users: dict[str, list[str]] = collections.defaultdict(list)
        for key, entry in self._after.items():
            for arg in entry.inputs:
                self._users[arg].append(key)

    def node(self, decision: Decision) -> Node:
        entries = self._after if decision.name in self._after else self._before
        # An inlined node that the rewrite dropped again is in neither graph.
        entry = entries.get(decision.name) or Entry("call_function", "", (), (), (), None)
        given = [entries[arg] for arg in entry.inputs]
        arrive = [dtype for _, dtype in decision.inputs]
        arrive = arrive or [value.dtype for arg in given for value in arg.values]
        results = [value.dtype for value in entry.values]
        if decision.result is not None and len(results) <= 1:
            results = [decision.result]
        dtype = decision.dtype or next(iter(results), None)
        bodies = [a.target for a in given if a.kind == "get_attr" and a.target in self._bodies]
        is_float = dtype is not None and (dtype.is_floating_point or decision.format is not None)
        computes = is_float and decision.op not in _PLUMBING and not decision.view
        return Node(
            name=decision.name,
            op=_ENDS.get(entry.kind) or decision.op or _target_name(entry),
            module=decision.module,
            source=decision.source or _definition(_module_class(entry)),
            role=str(decision.role),
            dtype=formats.name_of(dtype) if dtype else None,
            rule=decision.rule,
            reason=decision.reason,
            dtypes_in=tuple(map(formats.name_of, arrive)),
            dtypes_out=tuple(map(formats.name_of, results)),
            shape=entry.values[0].shape if entry.values else None,
            inputs=self._inputs(decision.name),
            kind=_ENDS.get(entry.kind) or ("compute" if computes or bodies else "plumbing"),
            module_type=getattr(_module_class(entry), "__name__", ""),
            flops=decision.flops,
            seconds=decision.seconds,
            kernel=decision.kernel,
            kernel_reason=decision.kernel_reason,
            bodies=tuple(f"{self._name}/{body}" for body in bodies),
            format=decision.format.name if decision.format else None,
            saved=decision.saved,
        )

    def _inputs(self, name: str) -> tuple[str, ...]:
        traced = self._before.get(name)
        if traced is not None and self._planned.issuperset(traced.inputs):
            return traced.inputs
        return self._nearest(name, self._sources)

    def _nearest(self, name: str, edges: Mapping[str, Iterable[str]]) -> tuple[str, ...]:
        """Find the nearest planned nodes along `edges`, skipping those that the rewrite added."""
        found: dict[str, None] = {}
        pending = [*edges.get(name, ())][::-1]
        while pending:
            if (other := pending.pop()) not in found:
                found[other] = None
                pending += [] if other in self._planned else [*edges.get(other, ())][::-1]
        return tuple(other for other in found if other in self._planned)

    def casts(self) -> Iterator[Cast]:
        for name, entry in self._after.items():
            if name in self._planned or entry.target != "to":
                continue
            source = entry.inputs[0]
            given = self._after[source].values
            if given and entry.values and given[0].dtype != entry.values[0].dtype:
                origins = (source,) if source in self._planned else self._inputs(source)
                yield Cast(
                    name,
                    next(iter(origins), source),
                    self._nearest(name, self._users),
                    formats.name_of(given[0].dtype),
                    formats.name_of(entry.values[0].dtype),
                    _bytes(given[0]) + _bytes(entry.values[0]),
                )


def _bytes(value: Value) -> int:
    return math.prod(size or 0 for size in value.shape) * value.dtype.itemsize


def _target_name(entry: Entry) -> str:
    target = entry.target
    return target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)


def _module_class(entry: Entry) -> object:
    return list(entry.module_stack.values())[-1][1] if entry.module_stack else None


def _definition(module_class: object) -> str:
    """Return where a module's forward is defined, for a node that has no line of user code."""
    code = getattr(getattr(module_class, "forward", None), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""
