"""The model's traced graphs, with each decision under the key of the rule that can change it."""

import collections
import dataclasses
import functools
import glob
from collections.abc import Iterator
from typing import Any

from amp_fx.observe.replay import Edit, Replay, TracedGraph, Variant
from amp_fx.options import Options
from amp_fx.passes.graph.nodes import ORIGINS_KEY
from amp_fx.passes.plan import Decision, Plan
from amp_fx.policy import Policy, Role, Rule, ops

Key = tuple[str, str]  # a glob on module names, and an op
_ATTENTION = "scaled_dot_product_attention"


class Graphs:
    def __init__(self, replay: Replay, options: Options) -> None:
        self.all = replay.graphs
        self.calls: collections.Counter[TracedGraph] = collections.Counter()  # over all batches
        # The cost model's vetoes depend on sizes. A policy must hold where there are none.
        self.options = dataclasses.replace(
            options,
            cost_model=False,
            kernels="inductor",
            inner=options.inner if isinstance(options.inner, str) else "eager",
        )
        self._glob_for = functools.cache(_glob_for)

    def under(self, policy: Policy, edit: Edit | None = None) -> Variant:
        return Variant.planned(dataclasses.replace(self.options, policy=policy), edit)

    def decisions(self, graph: TracedGraph, options: Options) -> list[Decision]:
        return with_attention_named(*graph.rewritten(options)).walk()

    def key(self, graph: TracedGraph, decision: Decision) -> Key:
        """Return the module glob and the op of the most specific rule that reaches a node."""
        return self._glob_for(graph, decision.module), decision.op or ""


def _glob_for(graph: TracedGraph, name: str) -> str:
    """After a graph break, blocks share their nodes, and a rule must match all of those blocks."""
    holds = functools.partial(graph.caller.modules.matches_all, name=name)
    return next(g for g in _generalizations(name) if holds(Rule(Role.FP32, module=g or None)))


def with_attention_named(gm: Any, plan: Plan) -> Plan:
    """Give the matmuls inside attention the name of the whole op.

    Whether attention is split into matmuls depends on the device, on dropout and on the options. A
    rule that names the whole op holds either way.
    """
    inside = {n.name for n in gm.graph.nodes if _ATTENTION in n.meta.get(ORIGINS_KEY, ())}
    parts = [d.name for d in plan.decisions if d.name in inside and d.op in ops.MATRIX]
    bodies = [(n, with_attention_named(gm.get_submodule(n), body)) for n, body in plan.subgraphs]
    named = plan.changed({name: {"op": _ATTENTION} for name in parts})
    return dataclasses.replace(named, subgraphs=tuple(bodies))


def _generalizations(name: str) -> Iterator[str]:
    """Yield globs that match a module name, the most specific first."""
    parts = glob.escape(name).split(".")
    yield ".".join(parts)
    for position, part in enumerate(parts):
        if part.isdigit():
            parts[position] = "*"
            yield ".".join(parts)
    for start in range(1, len(parts)):
        yield ".".join(["*", *parts[start:]])
    yield ""
