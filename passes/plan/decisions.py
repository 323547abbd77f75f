"""The plan: for each node a role, a dtype, the rule that decided, and why. Immutable data."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from amp_fx.passes.graph.nodes import ITEM
from amp_fx.policy import Role, Rule, formats
from amp_fx.policy.tables import Authority


@dataclasses.dataclass(frozen=True)
class Decision:
    name: str  # the node's
    op: str | None
    module: str  # its ``named_modules()`` name
    source: str  # file:line
    role: Role
    dtype: torch.dtype | None  # what the node computes in
    rule: str
    reason: str
    by: Authority = Authority.TABLE  # `rule` is this and the next, as text
    decider: Rule | str | None = None  # a user's rule, or the name of a dataflow rule
    flops: int = 0  # of a matrix op's forward pass, at the traced sizes
    seconds: float = 0.0  # a matrix op's estimated time as planned, with its casts and backward
    kernel: str = ""  # one of amp_fx's kernels, or "" for the stock lowering
    kernel_reason: str = ""  # why, if the node had a choice
    # The rest tells `apply` what to do.
    inputs: tuple[tuple[str, torch.dtype], ...] = ()  # an input that is not here arrives as traced
    mask: torch.dtype | None = None  # the dtype that attention's mask is fitted to
    averages: bool = False  # a row whose scores that mask swallows gets a query of zero
    result: torch.dtype | None = None  # what the op returns, if that is known
    stored: torch.dtype | None = None  # what its readers get
    view: bool = False  # it shares the memory of its first argument
    mutable: bool = False  # its memory is written at some point
    pinned: bool = False  # no reader may bypass the stored value
    fold: bool = False  # its first operand is made contiguous
    separate_bias: bool = False  # its bias is added after the product is rounded, as autocast does
    relayout: bool = False  # the traced strides must be put back on its result

    @property
    def is_fixed(self) -> bool:
        """Whether the stock kernel must run. Work that the program made 16-bit may take ours."""
        is_half = self.by is Authority.PROGRAM and self.dtype in formats.HALF
        return self.role is Role.KEEP and not is_half


@dataclasses.dataclass(frozen=True)
class Plan:
    decisions: tuple[Decision, ...]
    subgraphs: tuple[tuple[str, "Plan"], ...] = ()  # by attribute name
    warnings: tuple[str, ...] = ()
    partial_rules: frozenset[Rule] = frozenset()  # match only some users of a shared graph
    traced_as: str = ""  # of a subgraph: the attribute that Dynamo gave it

    def walk(self) -> list[Decision]:
        """The decisions of this graph, then those of its subgraphs."""
        return [*self.decisions, *(d for _, plan in self.subgraphs for d in plan.walk())]

    def changed(self, changes: Mapping[str, Mapping[str, Any]], path: str = "") -> "Plan":
        """A copy in which these nodes have these fields. One in a subgraph is ``body/node``."""
        decisions = (
            dataclasses.replace(d, **fields) if (fields := changes.get(path + d.name)) else d
            for d in self.decisions
        )
        bodies = ((name, plan.changed(changes, f"{path}{name}/")) for name, plan in self.subgraphs)
        return dataclasses.replace(self, decisions=tuple(decisions), subgraphs=tuple(bodies))

    def __str__(self) -> str:
        shown = [d for d in self.walk() if d.dtype is not None and d.op not in (None, ITEM)]
        rows = [("node", "module", "role", "dtype", "reason")]
        rows += [(d.name, d.module, d.role, formats.name_of(d.dtype), d.reason) for d in shown]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
