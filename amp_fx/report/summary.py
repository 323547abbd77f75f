"""The totals that a report opens with."""

import collections
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence

from amp_fx.policy import formats
from amp_fx.policy.tables import Authority
from amp_fx.report.data import Graph, Node, Uncaptured

_ESTIMATES = re.compile(r"[;:,] an estimated .*")  # the cost model's estimates differ by shape
_DECLINED = re.compile(r"; (not \w+, because .*)")  # as the planner ends such a node's reason


@dataclasses.dataclass(frozen=True)
class Kept:
    """The nodes that stayed in float32 or float64, or were not quantized, for one reason.

    Attributes:
        rule: What decided them.
        reason: Why they were decided so.
        nodes: How many they are.
        flops: Their forward matrix FLOPs.
        ops: The names of their ops.
        modules: The names of their modules.
    """

    rule: str
    reason: str
    nodes: int
    flops: int
    ops: tuple[str, ...]
    modules: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Summary:
    """The totals of a report.

    A graph counts once for each call, at the sizes that it was traced with. Both branches of a
    ``torch.cond`` count.

    Attributes:
        flops: The forward matrix FLOPs, in the graphs and outside them.
        low_flops: The part of `flops` with operands of 16 bits or fewer.
        uncaptured_flops: The part of `flops` that ran outside the graphs, and not in 16 bits.
        casts: The number of forward casts that amp_fx added.
        cast_bytes: The bytes that those would read and write if none were fused.
        fp32: The nodes that stayed in float32, by reason, with the most FLOPs first.
        eight_bit_flops: The part of `low_flops` with quantized operands.
        unquantized: The matrix ops that stayed in 16 bits where 8 were asked for, by reason.
        saved_bytes: The memory that the graphs keep for backward, by format, without their inputs.
    """

    flops: int
    low_flops: int
    uncaptured_flops: int
    casts: int
    cast_bytes: int
    fp32: tuple[Kept, ...]
    eight_bit_flops: int = 0
    unquantized: tuple[Kept, ...] = ()
    saved_bytes: Mapping[str, int] = dataclasses.field(default_factory=dict, hash=False)

    @property
    def coverage(self) -> float:
        """The share of `flops` that is in `low_flops`."""
        return self.low_flops / self.flops if self.flops else 0.0


def summarize(graphs: Sequence[Graph], places: Sequence[Uncaptured]) -> Summary:
    work = [(node.flops * g.calls, node) for g in graphs for node in g.nodes if node.flops]
    lowered = sum(flops for flops, node in work if formats.is_low(node.dtype))
    return Summary(
        flops=sum(flops for flops, _ in work) + sum(place.flops for place in places),
        low_flops=lowered + sum(place.low_flops for place in places),
        uncaptured_flops=sum(place.flops - place.low_flops for place in places),
        casts=sum(len(graph.casts) * graph.calls for graph in graphs),
        cast_bytes=sum(cast.bytes * graph.calls for graph in graphs for cast in graph.casts),
        fp32=_kept(graphs, lambda node, _: why_kept(node)),
        unquantized=_kept(graphs, why_unquantized),
        saved_bytes=_saved_bytes(graphs),
        eight_bit_flops=sum(flops for flops, node in work if node.is_8_bit),
    )


def _saved_bytes(graphs: Sequence[Graph]) -> dict[str, int]:
    found: collections.Counter[str] = collections.Counter()
    for graph in graphs:
        for tensor in (tensor for node in graph.nodes for tensor in node.saved if tensor.nbytes):
            found[tensor.format] += tensor.nbytes * graph.calls
    return dict(found.most_common())


def why_kept(node: Node) -> tuple[str, str] | None:
    """Return the rule and the reason of the `Kept` that counts a node, if one does."""
    if node.kind != "compute" or formats.is_low(node.dtype) or node.bodies:
        return None
    # The table's reasons differ only in the op that they name.
    words = ("the op" if word == node.op else word for word in node.reason.split(" "))
    reason = " ".join(words) if node.rule == Authority.TABLE else node.reason
    return node.rule, _ESTIMATES.sub("", reason)


def why_unquantized(node: Node, graph: Graph) -> tuple[str, str] | None:
    """Return the rule and the reason of a matrix op in 16 bits, if 8 were asked for."""
    if not node.flops or node.format or not formats.is_low(node.dtype):
        return None
    if declined := _DECLINED.search(node.reason):
        return Authority.TABLE, _ESTIMATES.sub("", declined[1])
    if graph.requested:
        return node.rule, f"not {graph.requested}, because {_ESTIMATES.sub('', node.reason)}"
    return None


def _kept(
    graphs: Sequence[Graph], why: Callable[[Node, Graph], tuple[str, str] | None]
) -> tuple[Kept, ...]:
    groups: dict[tuple[str, str], list] = {}
    for graph in graphs:
        for node in graph.nodes:
            if key := why(node, graph):
                groups.setdefault(key, []).append((node, graph.calls))
    found = [
        Kept(
            *key,
            nodes=len(members),
            flops=sum(node.flops * calls for node, calls in members),
            ops=tuple(dict.fromkeys(node.op for node, _ in members)),
            modules=tuple(dict.fromkeys(node.module for node, _ in members if node.module)),
        )
        for key, members in groups.items()
    ]
    return tuple(sorted(found, key=lambda kept: (-kept.flops, -kept.nodes)))
