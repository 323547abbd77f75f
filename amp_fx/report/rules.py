"""The rules of a whole run: those that decided no node, and those that the check added."""

import dataclasses
import difflib
from collections.abc import Sequence

from amp_fx.observe.record import Record
from amp_fx.policy import Policy, Rule, globs
from amp_fx.report.data import Graph, Node, Uncaptured

_MOST_HINTS = 50  # each takes a search among all module names


@dataclasses.dataclass(frozen=True)
class IdleRule:
    """A rule of the policy that decided no node.

    Attributes:
        rule: The rule.
        matched: Whether it matches nodes, all of which something of higher priority decided.
        note: What decided those nodes, or a hint at why it matches none.
    """

    rule: Rule
    matched: bool
    note: str


def checked_policies(graphs: Sequence[Graph]) -> list[Policy]:
    """Return each policy that the user gave, with the rules that its graphs' checks added."""
    added: dict[Policy, dict[Rule, None]] = {}
    for graph in graphs:
        if graph.check:
            own = graph.check.rules
            given = Policy(graph.policy.base, graph.policy.rules[len(own) :])
            added.setdefault(given, {}).update(dict.fromkeys(own))
    return [Policy(given.base, (*own, *given.rules)) for given, own in added.items()]


def idle(
    records: Sequence[Record], graphs: Sequence[Graph], places: Sequence[Uncaptured]
) -> list[IdleRule]:
    nodes = [node for graph in graphs for node in graph.nodes if node.kind != "input"]
    deciding = {decision.decider for record in records for decision in record.plan.walk()}
    rules = dict.fromkeys(rule for record in records for rule in record.options.policy.rules)
    devices = {None, *(device for record in records for device in record.devices)}
    served = [name for graph in graphs if len(graph.served) > 1 for name in graph.served]
    modules = "\n".join({node.module for node in nodes})
    found: list[IdleRule] = []
    for rule in (rule for rule in rules if rule not in deciding):
        is_near = rule.device in devices and globs.needs(rule.module or "")[1] in modules
        matched = [node for node in nodes if _matches(rule, node)] if is_near else []
        if any(rule in record.plan.partial_rules for record in records):
            found.append(IdleRule(rule, True, "It matches only some users of a shared graph."))
        elif matched:
            first = max(matched, key=lambda node: node.flops)
            note = f"Its nodes are decided otherwise, such as {first.name}: {first.reason}."
            found.append(IdleRule(rule, True, note))
        elif rule.device not in devices:
            found.append(IdleRule(rule, False, f"No graph is planned for {rule.device}."))
        elif len(found) >= _MOST_HINTS:
            found.append(IdleRule(rule, False, "It matches nothing that ran."))
        else:
            names = {*served, *(node.module for node in nodes)}
            found.append(IdleRule(rule, False, _hint(rule, names, nodes, places)))
    return found


def _matches(rule: Rule, node: Node) -> bool:
    kind = rule.module_type and rule.module_type.rpartition(".")[2]
    is_of_kind = rule.op in (None, node.op) and kind in (None, node.module_type)
    return (
        is_of_kind
        and rule.matches_source(node.source)
        and node.kind != "output"
        and rule.matches_name(node.module)
    )


def _hint(
    rule: Rule, modules: set[str], nodes: Sequence[Node], places: Sequence[Uncaptured]
) -> str:
    if rule.module is not None and not any(map(rule.matches_name, modules)):
        if any(place.flops and rule.matches_name(place.module) for place in places):
            return "That module runs outside the graphs."
        names = sorted({name for module in modules for name in globs.ancestors(module)})
        nearest = [name for name in names if name.endswith(f".{rule.module}")]
        nearest = nearest or difflib.get_close_matches(rule.module[:200], names, n=1)
        return f"Did you mean {nearest[0]!r}?" if nearest else "No module that ran has this name."
    if rule.op is not None:
        inside = sorted({n.op for n in nodes if n.flops and rule.matches_name(n.module)})
        return f"The matrix ops there are {', '.join(inside)}." if inside else "No such op ran."
    return "No module of this type ran there."
