"""The units of the search and their costs. A unit is the nodes of one module and one op."""

import dataclasses
import enum
import glob
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx

from amp_fx.observe.replay import TracedGraph
from amp_fx.options import Options
from amp_fx.passes.graph.nodes import ORIGINS_KEY
from amp_fx.passes.plan import Decision, Plan
from amp_fx.policy import Role, Rule, formats, ops
from amp_fx.policy.tables import LOW_ROLES

_ATTENTION = "scaled_dot_product_attention"
_LEAST_COST = 0.05  # of a float32 result or of a vetoed node, as a share of the node's own
_MOST_COST = 0.8  # above this share of float32's cost, low_inputs is not worth its error


class Unquantized(enum.StrEnum):
    """A level that no role names, because the role low stands for a quantized format."""

    HALF = "16 bits"


Level = Role | Unquantized


@dataclasses.dataclass(eq=False)
class Unit:
    module: str  # a glob
    op: str
    role: Level  # under the policy that the search starts from
    dtype: torch.dtype | None = None
    flops: float = 0.0
    # For each role that the unit may have:
    seconds: dict[Level, float] = dataclasses.field(default_factory=dict)
    low_flops: dict[Level, float] = dataclasses.field(default_factory=dict)
    cost: dict[Level, float] = dataclasses.field(default_factory=dict)  # what the search minimises

    half: torch.dtype | None = None  # its 16-bit dtype, if the search is for a quantized format
    format: formats.Format | None = None  # that format, if this unit can take it

    @property
    def is_low(self) -> bool:
        return self.role in (*LOW_ROLES, Unquantized.HALF)

    @property
    def middle(self) -> Level:
        """The level between its lowest and float32."""
        return Unquantized.HALF if self.half else Role.LOW_INPUTS


Roles = Mapping[Unit, Level]  # for every unit
Ran = list[tuple[Decision, int]]  # each with the number of times that it ran
Key = tuple[str, str]  # a glob on module names, and an op
Nodes = dict[Key, Ran]


def named_ops(gm: Any, plan: Plan) -> Iterator[tuple[str, Decision, fx.Node | None]]:
    """Yield each decision, with the op that a rule names to reach it, and its node if that is left.

    Whether attention is split into matmuls depends on the device, on dropout and on the options. A
    rule that names the whole op holds either way.
    """
    nodes = {node.name: node for node in gm.graph.nodes}
    for decision in plan.decisions:
        op, node = decision.op or "", nodes.get(decision.name)
        if node is not None and op in ops.MATRIX and _ATTENTION in node.meta.get(ORIGINS_KEY, ()):
            op = _ATTENTION
        yield op, decision, node
    for name, body in plan.subgraphs:
        yield from named_ops(gm.get_submodule(name), body)


def glob_for(graph: TracedGraph, name: str) -> str:
    """After a graph break, blocks share their nodes, and a rule must match all of those blocks."""
    parts = glob.escape(name).split(".")
    globs = [".".join(parts)]  # the most specific first
    for position, part in enumerate(parts):
        if part.isdigit():
            parts[position] = "*"
            globs.append(".".join(parts))
    globs += [".".join(["*", *parts[start:]]) for start in range(1, len(parts))]
    matches_all = graph.caller.modules.matches_all
    return next((g for g in globs if matches_all(Rule(Role.FP32, module=g or None), name)), "")


def _nodes(calls: Mapping[TracedGraph, int], options: Options, tuned: set[str]) -> Nodes:
    found: Nodes = defaultdict(list)
    for graph, count in calls.items():
        decisions = list(named_ops(*graph.rewritten(options)))
        wanted = tuned or {op for op, decision, _ in decisions if decision.role in LOW_ROLES}
        for op, decision, _ in decisions:
            if decision.flops or op in wanted:
                found[glob_for(graph, decision.module), op].append((decision, count))
    return found


def without_vetoes(options: Options) -> Options:
    """The cost model's vetoes depend on sizes. A policy must hold where there are none."""
    inner = options.inner if isinstance(options.inner, str) else "eager"
    return dataclasses.replace(options, cost_model=False, kernels="inductor", inner=inner)


def find(calls: Mapping[TracedGraph, int], options: Options) -> list[Unit]:
    """Return every unit of matrix work or of a lowered op, in the order in which they run."""
    allowed = _nodes(calls, without_vetoes(options), set())
    units = [_unit(key, nodes) for key, nodes in allowed.items()]
    tuned = {unit.op for unit in units if unit.is_low}

    def planned(role: Role | None, dtype: torch.dtype | None = None) -> Nodes:
        policy = options.policy
        for op in sorted(tuned) if role else ():
            policy = policy.with_rule(op=op, role=role, dtype=dtype)
        return _nodes(calls, dataclasses.replace(options, policy=policy), tuned) if tuned else {}

    own = planned(None) if options.cost_model else allowed
    low_inputs, exact = planned(Role.LOW_INPUTS), planned(Role.FP32)
    halves = [d.result for nodes in allowed.values() for d, _ in nodes if d.format]
    half = planned(Role.LOW, halves[0]) if halves else {}
    for unit in units:
        key = unit.module, unit.op
        if halves and unit.role is Role.LOW:
            unit.half = halves[0] if unit.format else unit.dtype
            _weigh_formats(unit, *(each.get(key, allowed[key]) for each in (own, half, exact)))
            continue
        _price(unit, unit.role, own.get(key, allowed[key]))
        if not unit.is_low:
            continue
        _price(unit, Role.FP32, exact.get(key, allowed[key]))
        low_inputs_nodes = low_inputs.get(key, [])
        # A low_inputs rule would also lower a node of this unit that is float32 for a reason.
        if (
            unit.role is Role.LOW
            and low_inputs_nodes
            and all(d.role in LOW_ROLES for d, _ in allowed[key])
        ):
            _price(unit, Role.LOW_INPUTS, low_inputs_nodes)
        _weigh(unit, options, has_kernel=all(bool(d.kernel) for d, _ in low_inputs_nodes))
    return units


def _unit(key: Key, nodes: Ran) -> Unit:
    roles = [decision.role for decision, _ in nodes]
    role = next((role for role in (*LOW_ROLES, Role.FP32) if role in roles), roles[0])
    dtype, format = next(
        ((d.dtype, d.format) for d, _ in nodes if d.role in LOW_ROLES), (None, None)
    )
    return Unit(*key, role, dtype, sum(d.flops * calls for d, calls in nodes), format=format)


def _price(unit: Unit, role: Level, nodes: Ran) -> None:
    unit.seconds[role] = sum(d.seconds * calls for d, calls in nodes)
    unit.low_flops[role] = sum(d.flops * calls for d, calls in nodes if formats.is_low(d.dtype))
    unit.cost[role] = 0.0


def _weigh_formats(unit: Unit, own: Ran, half: Ran, exact: Ran) -> None:
    """Set the cost of each format. A unit that gains nothing from quantizing starts in 16 bits."""
    if any(decision.format for decision, _ in own):
        _price(unit, Role.LOW, own)
    else:
        unit.role = Unquantized.HALF
    _price(unit, Unquantized.HALF, half)
    _price(unit, Role.FP32, exact)
    least = _LEAST_COST * unit.seconds[Role.FP32] + 1e-12
    for level in unit.seconds.keys() - {unit.role}:
        unit.cost[level] = max(unit.seconds[level] - unit.seconds[unit.role], least)
    if unit.role is Role.LOW and unit.seconds[Unquantized.HALF] > unit.seconds[Role.FP32]:
        del unit.cost[Unquantized.HALF]


def _weigh(unit: Unit, options: Options, has_kernel: bool) -> None:
    """Set the cost of each role: the time lost or, without the cost model, the 16-bit FLOPs."""
    seconds, own = unit.seconds, unit.seconds[unit.role]
    if options.cost_model:
        whole = max(seconds[Role.FP32] - own, _LEAST_COST * seconds[Role.FP32], 1e-12)
        share = (seconds.get(Role.LOW_INPUTS, own) - own) / whole
        is_fast = seconds.get(Role.LOW_INPUTS, own) < seconds[Role.FP32] and share < _MOST_COST
    else:
        whole, share, is_fast = max(unit.flops, 1.0), 0.0, has_kernel
    unit.cost[Role.FP32] = whole
    if unit.role is Role.LOW and Role.LOW_INPUTS in seconds:
        unit.cost[Role.LOW_INPUTS] = whole * max(share, _LEAST_COST)
        if not is_fast:
            del unit.cost[Role.LOW_INPUTS]


def cost(roles: Roles) -> float:
    return sum(unit.cost[role] for unit, role in roles.items())


def speedup(roles: Roles) -> float:
    """Return the estimated speed-up of the matrix work over float32."""
    seconds = sum(unit.seconds[role] for unit, role in roles.items())
    exact = sum(unit.seconds.get(Role.FP32, unit.seconds[unit.role]) for unit in roles)
    return exact / seconds if seconds else 1.0


def low_share(roles: Roles) -> float:
    """Return the share of the matrix FLOPs that has 16-bit or quantized operands."""
    flops = sum(unit.flops for unit in roles)
    return sum(unit.low_flops[role] for unit, role in roles.items()) / flops if flops else 0.0
