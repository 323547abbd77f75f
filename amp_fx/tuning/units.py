"""The units of the search and their costs. A unit is the nodes of one module and one op."""

import dataclasses
import enum
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch

from amp_fx.options import Options
from amp_fx.passes.plan import Decision
from amp_fx.policy import Policy, Role, formats
from amp_fx.policy.tables import LOW_ROLES
from amp_fx.tuning.graphs import Graphs, Key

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
Nodes = dict[Key, Ran]


def _nodes(graphs: Graphs, options: Options, ops: set[str] | None = None) -> Nodes:
    found: Nodes = defaultdict(list)
    for graph in graphs.all:
        decisions = graphs.decisions(graph, options)
        wanted = ops or {d.op or "" for d in decisions if d.role in LOW_ROLES}
        for decision in decisions:
            if decision.flops or decision.op in wanted:
                found[graphs.key(graph, decision)].append((decision, graphs.calls[graph]))
    return found


def unused_rules(graphs: Graphs) -> Iterator[str]:
    rules = graphs.options.policy.rules
    plans = (graphs.decisions(graph, graphs.options) for graph in graphs.all if rules)
    used = {decision.decider for plan in plans for decision in plan}
    return (str(rule) for rule in rules if rule not in used)


def find(graphs: Graphs, options: Options) -> list[Unit]:
    """Return every unit of matrix work or of a lowered op, in the order in which they run."""
    allowed = _nodes(graphs, graphs.options)
    units = [_unit(key, nodes) for key, nodes in allowed.items()]
    ops = {unit.op for unit in units if unit.is_low}

    def planned(role: Role | None, dtype: torch.dtype | None = None) -> Nodes:
        policy: Policy = options.policy
        for op in sorted(ops) if role else ():
            policy = policy.with_rule(op=op, role=role, dtype=dtype)
        return _nodes(graphs, dataclasses.replace(options, policy=policy), ops)

    if not ops:
        own = low_inputs = exact = allowed
    else:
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
