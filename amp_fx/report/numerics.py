"""Present what the probes measured: node statistics, culprits, and the first NaN or infinity."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from amp_fx.observe.blame import BACKWARD, FORWARD
from amp_fx.observe.culprits import Repair
from amp_fx.observe.probes import Fault, Stats
from amp_fx.observe.trial import Trial, renamed
from amp_fx.policy import Policy, formats, ops
from amp_fx.report.data import Culprit, Graph, Node, NonFinite

_MOST_CULPRITS = 8
_IN_FLOAT32_TOO = "It is not finite in float32 either, so no policy will help."
_INHERITED = "It is finite in a float32 run."
_OUTSIDE = "The cause is in the data, the weights or code outside the graphs."


def attach(graph: Graph, owner: Hashable, trial: Trial) -> Graph:
    """Add the statistics to a graph. A shared one shows its faulty user, or else the worst."""
    fault = trial.probes.fault
    shown = fault.step.caller if fault and fault.step.caller in graph.served else None
    # The rewrite drops a cast of the program's that has become a no-op. Its input is shown instead.
    kept = graph.snapshots[1].entries
    dropped = [n for n in graph.nodes if n.op in ops.CAST and n.name not in kept]
    same = {node.name: source for node in dropped for source in node.inputs[:1]}

    def stats(name: str, phase: str) -> Stats | None:
        found = trial.probes.stats.get(((owner, graph.path, same.get(name, name)), phase), {})
        if shown is not None or not found:
            return found.get(shown or "")
        return functools.reduce(Stats.worst, found.values())

    def module(node: Node) -> str:
        if fault and fault.step.place and fault.step.place.key[:2] == (owner, graph.path):
            return trial.module_of(fault.step, node.module)
        return node.module if shown is None else renamed(node.module, graph.served[0], shown)

    nodes = (
        dataclasses.replace(
            n, module=module(n), numerics=stats(n.name, FORWARD), gradient=stats(n.name, BACKWARD)
        )
        for n in graph.nodes
    )
    casts = (dataclasses.replace(c, numerics=stats(c.name, FORWARD)) for c in graph.casts)
    served = tuple(sorted(graph.served, key=lambda name: name != shown))
    return dataclasses.replace(graph, nodes=tuple(nodes), casts=tuple(casts), served=served)


def culprits(
    repairs: Sequence[Repair], graph_names: dict[Any, str], policy: Policy
) -> tuple[Culprit, ...]:
    """Describe the repairs, whose rules were tried on top of `policy`."""
    found = (
        Culprit(
            module=suspect.decision.module,
            source=suspect.decision.source,
            rule=repair.rule,
            op=suspect.decision.op or "",
            graph=graph_names.get(suspect.graph, "") + suspect.path,
            node=suspect.decision.name,
            phase=suspect.phase,
            cause=suspect.cause,
            error=suspect.error,
            remaining=repair.after,
            needs=repair.needs,
            policy=None
            if repair.after is None
            else Policy(policy.base, (*policy.rules, *repair.needs, repair.rule)),
        )
        for repair in repairs
        for suspect in repair.members
    )
    return tuple(found)[:_MOST_CULPRITS]


def best_repair(found: Sequence[Culprit], error: float, limit: float) -> Culprit | None:
    """Return the culprit whose tried rules are the fewest to meet `limit`, or else the best."""
    helped = [
        (c.remaining, c) for c in found if c.remaining is not None and c.remaining < error / 2
    ]
    best = min(helped, key=lambda pair: (max(pair[0], limit), len(pair[1].needs)), default=None)
    return best[1] if best else None


def advised(found: NonFinite | None, repair: Culprit | None) -> NonFinite | None:
    """Add the rules that were seen to remove a NaN, where a policy can help."""
    if found is None or found.advice in (_IN_FLOAT32_TOO, _OUTSIDE):
        return found
    tried = repair.advice if repair else "No rule that was tried removes it."
    return dataclasses.replace(found, advice=f"{found.advice} {tried}".strip())


def first_nonfinite(
    trial: Trial, reference: Trial, graphs: Sequence[Graph], graph_names: dict[Any, str]
) -> NonFinite | None:
    fault, outside = trial.probes.fault, trial.eager_fault
    # An infinity in an output may be a mask, and the float32 run then has it too.
    ends = [end for end in trial.probes.ends if end.error.is_broken or end.sample.has_nan]
    at = fault and fault.step.place
    if outside and (trial.has_eager_nan or (at.is_input if at else ends or outside.is_overflow)):
        cause = f"outside the graphs, {outside.cause}"
        advice = _IN_FLOAT32_TOO if reference.eager_fault else _INHERITED
        return NonFinite(FORWARD, "", "", outside.op, outside.module, outside.source, cause, advice)
    if fault and at:
        name = graph_names[at.key[0]] + at.key[1]
        return _locate(next(graph for graph in graphs if graph.name == name), fault)
    if ends:
        subject = "an output" if ends[0].phase == FORWARD else "a gradient"
        cause = f"{subject} is not finite, though no graph made it so"
        return NonFinite(ends[0].phase, "", "", "", "", "", cause, _OUTSIDE)
    return None


def _locate(graph: Graph, fault: Fault) -> NonFinite:
    at = fault.step.place
    assert at is not None
    name = at.key[2] if at.is_input else at.blamed.name
    node = next((node for node in graph.nodes if node.name == name), graph.nodes[-1])
    if fault.weight:  # it has no line of its own, and is shown where it is first read
        node = next((reader for reader in graph.nodes if name in reader.inputs), node)
        module, cause = fault.weight.rpartition(".")[0], f"the weight {fault.weight} is already"
        found = (node.op, module, node.source, f"{cause} {fault.what}", _IN_FLOAT32_TOO)
        return NonFinite(fault.phase, graph.name, node.name, *found)
    subject = f"its input {at.like}" if at.like not in (at.key[2], name) else "its result"
    if fault.phase == BACKWARD:
        subject = "the gradient that it passes back"
    found = (node.op, node.module, node.source, *_diagnosis(fault, node, subject))
    return NonFinite(fault.phase, graph.name, name, *found)


def _diagnosis(fault: Fault, node: Node, subject: str) -> tuple[str, str]:
    if node.kind == "input" and fault.phase == FORWARD:
        return f"this input of the graph is already {fault.what}", _OUTSIDE
    if fault.arrives or node.kind == "input":
        return "a gradient that is not finite arrives here", _OUTSIDE
    cause = f"{subject} is {fault.what} in {formats.name_of(fault.dtype)}"
    if fault.in_float32 is not None and not math.isfinite(fault.in_float32):
        return cause, _IN_FLOAT32_TOO
    limit = torch.finfo(fault.dtype).max
    if fault.in_float32 is not None and fault.in_float32 > limit:
        cause += f", which ends at {limit:.5g}; in float32 it reaches {fault.in_float32:.3g}"
        return cause, ""
    return cause, "" if fault.in_float32 is None else _INHERITED
