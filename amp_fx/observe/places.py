"""The static facts that a probe needs about its node: its op, its inputs and its decision."""

import dataclasses
from collections.abc import Hashable, Mapping

import torch
from torch import fx

from amp_fx import compat
from amp_fx.observe.metrics import MASK
from amp_fx.passes.graph import examples
from amp_fx.passes.graph.nodes import ITEM
from amp_fx.passes.plan import Decision, Plan
from amp_fx.policy import formats, ops
from amp_fx.policy.tables import LOW_ROLES

Key = tuple[Hashable, str, str]  # the traced graph, the path of a subgraph in it, and the node

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_SUMS = {"add", "sub", "rsub", "cat", "stack"}


@dataclasses.dataclass(frozen=True)
class Place:
    key: Key
    like: str  # the node of the float32 graph that holds the same value
    blamed: Decision  # the node's own or, for one that the rewrite added, a planned neighbour's
    lowered_by: Decision  # the node whose rule would keep this value in float32
    op: str
    inputs: tuple[str, ...]
    names_infinity: bool
    is_input: bool
    is_uninitialised: bool

    @property
    def is_cast(self) -> bool:
        return self.like != self.key[2]

    @property
    def casts_inside(self) -> bool:
        """Whether the op downcasts or quantizes its operands itself, so no cast node shows it."""
        return self.key[2] == self.blamed.name and bool(self.blamed.format or self.blamed.assigned)

    @property
    def is_exact(self) -> bool:
        return self.is_input or self.op in ops.EXACT or self.op == ITEM

    @property
    def is_sum(self) -> bool:
        return self.op in _SUMS


def is_uninitialised(op: object) -> bool:
    return str(getattr(op, "__name__", op)).partition(".")[0] in _UNINITIALISED


def names_infinity(arguments: object) -> bool:
    leaves = compat.pytree.tree_leaves(arguments)
    return any(isinstance(value, float) and abs(value) > MASK for value in leaves)


def of(graph: fx.Graph, plan: Plan, where: tuple[Hashable, str]) -> dict[fx.Node, Place]:
    by_name = {decision.name: decision for decision in plan.decisions}
    planned = {node: by_name[node.name] for node in graph.nodes if node.name in by_name}
    names = {node: node.name for node in graph.nodes}
    for node, decision in list(planned.items()):
        if decision.separate_bias:  # the node's value is the sum that follows it
            total = next(iter(node.users))
            names[node], names[total], planned[total] = total.name, node.name, decision
    places: dict[fx.Node, Place] = {}
    for node in graph.nodes:
        like = blamed = node
        while like not in planned and like.target == "to":
            like = like.all_input_nodes[0]
        if like is not node and node.args[1] == torch.float32:
            blamed = like
        while blamed not in planned and blamed.users:
            blamed = next(iter(blamed.users))
        if node.op == "output" or blamed not in planned:
            continue
        places[node] = Place(
            (*where, names[node]),
            names[like],
            planned[blamed],
            _lowered_by(node, blamed, planned, places),
            (planned[node].op or "") if node in planned else "",
            tuple(names[arg] for arg in node.all_input_nodes),
            names_infinity((node.args, node.kwargs)),
            node.op in ("placeholder", "get_attr"),
            is_uninitialised(node.target),
        )
    return places


def _lowered_by(
    node: fx.Node,
    blamed: fx.Node,
    planned: Mapping[fx.Node, Decision],
    earlier: Mapping[fx.Node, Place],
) -> Decision:
    """Return the lowered op that makes a node 16-bit: itself, the one before, or the one after."""
    own = planned[blamed]
    if own.role in LOW_ROLES:
        return own
    for arg in node.all_input_nodes:
        dtypes = [tensor.dtype for tensor in examples.tensors_of(arg)]
        is_half = own.op == ITEM or any(dtype in formats.HALF for dtype in dtypes)
        if is_half and arg in earlier and earlier[arg].lowered_by.role in LOW_ROLES:
            return earlier[arg].lowered_by
    while blamed.users and (blamed not in planned or planned[blamed].dtype in formats.HALF):
        blamed = next(iter(blamed.users))
        if blamed in planned and planned[blamed].role in LOW_ROLES:
            return planned[blamed]
    return own
