"""The totals that a report opens with."""

import dataclasses
import re
from collections.abc import Sequence

from amp_fx.policy.tables import Authority
from amp_fx.report.data import LOW, Graph, Node, Uncaptured

_ESTIMATES = re.compile(r"[;:,] an estimated .*")  # the cost model's, which differ for each shape


@dataclasses.dataclass(frozen=True)
class Kept:
    """The nodes that stayed in float32, or wider, for one reason."""

    rule: str
    reason: str
    nodes: int
    flops: int
    ops: tuple[str, ...]
    modules: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Summary:
    """Each graph counts once for each time that it ran."""

    flops: int  # forward matrix work, in the graphs and outside them
    low_flops: int  # the part with operands of 16 bits or fewer
    uncaptured_flops: int  # the part outside the graphs that is not 16-bit
    casts: int
    cast_bytes: int
    fp32: tuple[Kept, ...]  # the most matrix work first
    eight_bit_flops: int = 0  # the part of `low_flops` with 8-bit operands

    @property
    def coverage(self) -> float:
        return self.low_flops / self.flops if self.flops else 0.0

    @classmethod
    def of(cls, graphs: Sequence[Graph], places: Sequence[Uncaptured]) -> "Summary":
        work = [(n.flops * g.calls, n.dtype in LOW) for g in graphs for n in g.nodes if n.flops]
        return cls(
            flops=sum(flops for flops, _ in work) + sum(place.flops for place in places),
            low_flops=sum(flops for flops, low in work if low) + sum(g.low_flops for g in places),
            uncaptured_flops=sum(place.flops - place.low_flops for place in places),
            casts=sum(len(graph.casts) * graph.calls for graph in graphs),
            cast_bytes=sum(cast.bytes * graph.calls for graph in graphs for cast in graph.casts),
            fp32=_kept(graphs),
            eight_bit_flops=sum(n.flops * g.calls for g in graphs for n in g.nodes if n.is_8_bit),
        )


def why_kept(node: Node) -> tuple[str, str] | None:
    """The rule and the reason of the `Kept` that counts a node, if one does."""
    if node.kind != "compute" or node.dtype in LOW or node.bodies:
        return None
    # The table's reasons differ only in the op that they name.
    words = ("the op" if word == node.op else word for word in node.reason.split(" "))
    reason = " ".join(words) if node.rule == Authority.TABLE else node.reason
    return node.rule, _ESTIMATES.sub("", reason)


def _kept(graphs: Sequence[Graph]) -> tuple[Kept, ...]:
    groups: dict[tuple[str, str], list] = {}
    for graph in graphs:
        for node in graph.nodes:
            if key := why_kept(node):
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
