"""Look up the nodes of a graph after the plan's casts have been inserted."""

import bisect
import dataclasses
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.graph import aliasing, examples, nodes, walks
from amp_fx.passes.graph.examples import is_float, tensor
from amp_fx.passes.graph.nodes import NodeInfos, first_input
from amp_fx.passes.plan import Decision, Plan
from amp_fx.policy import ops

ATTENTION, LAYER_NORM, RMS_NORM = "attention", "layer_norm", "rms_norm"


@dataclasses.dataclass
class Match:
    """Nodes whose work one of our ops can do."""

    op: str
    arguments: dict[str, Any]  # the op's, in order, with nodes in the place of tensors
    core: list[fx.Node]  # the nodes whose roles decide whether the op may run
    inside: list[fx.Node]  # all that it replaces, of which only the result may be read elsewhere
    result: fx.Node  # the node that its output replaces
    absorbed: list[fx.Node]  # nodes before it that it reads past, and that others may still read
    total: fx.Node | None = None  # the residual sum, which is a norm's second output
    # The casts after the result that the op makes needless, and the views that lead to them.
    casts: list[fx.Node] = dataclasses.field(default_factory=list)
    views: list[fx.Node] = dataclasses.field(default_factory=list)
    refusal: str | None = None

    def traced(self) -> dict[str, Any]:
        """The value that each argument had while tracing."""
        return {name: compat.hint(examples.value_of(arg)) for name, arg in self.arguments.items()}


class Reader:
    """Looks up traced and added nodes alike, with their decisions and their order."""

    def __init__(self, gm: fx.GraphModule, infos: NodeInfos, plan: Plan) -> None:
        self.infos = infos
        self.plan: dict[fx.Node, Decision] = dict(zip(infos, plan.decisions, strict=True))
        self.position = {node: index for index, node in enumerate(gm.graph.nodes)}
        # No read may move across these, because they write memory or change grad mode.
        barriers = aliasing.barriers(infos) & self.position.keys()
        self._barriers = sorted(barriers, key=self.position.__getitem__)

    def op(self, node: Any) -> str | None:
        """A traced node's op, or the method that an added node calls."""
        if not isinstance(node, fx.Node):
            return None
        if node in self.infos:
            is_other = self.infos[node].layer is not None or self.plan[node].kernel
            return None if is_other else self.infos[node].op
        return str(node.target) if node.op == "call_method" else None

    def is_cast(self, node: Any) -> bool:
        if self.op(node) not in ops.CAST or not is_float(first_input(node)):
            return False
        return is_float(node) and tensor(node).device == tensor(first_input(node)).device

    def past_casts(self, node: Any, passed: list[fx.Node]) -> Any:
        """The value behind casts and changes of layout, which are added to `passed`."""
        while copy := [node] if self.is_cast(node) else self._relayout(node):
            passed += copy
            node = first_input(copy[-1])
        return node

    def _relayout(self, node: Any) -> list[fx.Node]:
        """The nodes of a ``strides.restore`` that ends here, last first."""
        if self.op(node) == "contiguous":
            return [node]
        found = []
        for op in ("permute", "contiguous", "permute"):
            if self.op(node) != op or node in self.infos:
                return []
            found.append(node)
            node = first_input(node)
        return found

    def past_upcasts(self, node: Any, passed: list[fx.Node]) -> Any:
        """What `node` is an exact copy of, where a kernel could read that instead."""
        while self.is_cast(node) and self.can_bypass(node):
            if tensor(node).dtype not in (torch.float32, tensor(first_input(node)).dtype):
                break
            passed.append(node)
            node = first_input(node)
        return node

    def can_bypass(self, node: fx.Node) -> bool:
        """Whether no hook watches this value, and nothing writes to it."""
        observed = any(user in self.infos and self.infos[user].observes for user in node.users)
        return not observed and not (node in self.plan and self.plan[node].mutable)

    def base(self, node: fx.Node) -> fx.Node:
        """The node whose memory this one is a view of."""
        return walks.back(node, lambda each: self.op(each) in nodes.VIEWS)[-1]

    def final_readers(self, node: fx.Node) -> list[fx.Node]:
        """The nodes that read its memory, directly or through views."""
        ends = walks.ends(node, lambda user: self.op(user) in nodes.VIEWS)
        readers = (end for end in ends if not nodes.is_export_check(end))
        return [end for end in readers if self.op(end) not in ops.METADATA]

    def is_undisturbed(self, group: Collection[fx.Node]) -> bool:
        """Whether no other node between these writes memory or changes grad mode."""
        places = [self.position[node] for node in group]
        start, end = (
            bisect.bisect(self._barriers, place, key=self.position.__getitem__)
            for place in (min(places), max(places))
        )
        return all(barrier in group for barrier in self._barriers[start:end])

    def why_kept(self, node: fx.Node) -> str | None:
        return f"it runs as traced: {self.plan[node].reason}" if self.plan[node].is_fixed else None
