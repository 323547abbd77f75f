"""The plan: a role, a dtype and a reason for each node. It is immutable data."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from tabulate import tabulate
from torch import fx

from amp_fx.passes.graph.nodes import ITEM, NodeInfos
from amp_fx.policy import Role, Rule, formats
from amp_fx.policy.formats import Format
from amp_fx.policy.tables import Authority


@dataclasses.dataclass(frozen=True)
class SavedTensor:
    """A tensor that forward keeps for a node's gradient.

    Attributes:
        shape: Its sizes, as traced.
        format: The format that it is kept in, such as ``"int8"`` or ``"bf16"``, or
            ``"recomputed"`` if backward computes it again.
        nbytes: The memory that it holds, with its scales.
        reason: Why `save_dtype` does not quantize it, or "".
    """

    shape: tuple[int, ...]
    format: str
    nbytes: int
    reason: str


@dataclasses.dataclass(frozen=True)
class Decision:
    """What the plan decided for one node.

    Attributes:
        name: The node's name in the graph.
        op: The op that it runs, or None for an input, the output or a function that is no op.
        module: The ``named_modules()`` name of the module that it belongs to.
        source: The user's line of code, as ``file:line``.
        role: Its role.
        dtype: The dtype that it computes in. For a quantized node, this is the storage dtype.
        rule: What decided the role, such as ``"table"``, ``"cost model"`` or a rule.
        reason: Why, as a sentence.
        flops: The FLOPs of a matrix op's forward pass, at the traced sizes.
        seconds: A matrix op's estimated time as planned, with its casts and its backward.
        kernel: The name of the amp_fx kernel that runs it, or "" for the stock kernel.
        kernel_reason: Why that kernel runs, if there was a choice.
        saved: What forward keeps for its gradient, besides the graph's inputs. A tensor that
            several nodes need is listed once. `explain` fills it in, as does `save_dtype`.
    """

    name: str
    op: str | None
    module: str
    source: str
    role: Role
    dtype: torch.dtype | None
    rule: str
    reason: str
    by: Authority = Authority.TABLE  # `rule` is this and `decider`, as text
    decider: Rule | str | None = None  # a user's rule, or the name of a dataflow rule
    flops: int = 0
    seconds: float = 0.0
    kernel: str = ""
    kernel_reason: str = ""
    saved: tuple[SavedTensor, ...] = ()
    format: Format | None = None  # set if its operands are quantized
    assigned: str = ""  # the `Kernel` that must run it, and that converts its operands
    # The rest tells `apply` what to do.
    inputs: tuple[tuple[str, torch.dtype], ...] = ()  # an input that is not here arrives as traced
    mask: torch.dtype | None = None  # the dtype that attention's mask is converted to
    averages: bool = False  # a row that this mask saturates gets a query of zero
    result: torch.dtype | None = None  # the dtype that the op returns, if that is known
    stored: torch.dtype | None = None  # the dtype that its users get
    view: bool = False  # it shares the memory of its first argument
    mutable: bool = False  # its memory is written at some point
    pinned: bool = False  # no user may bypass the stored value
    fold: bool = False  # its first operand is made contiguous
    separate_bias: bool = False  # its bias is added after the matmul is rounded, as under autocast
    relayout: bool = False  # the traced strides must be restored on its result

    @property
    def is_fixed(self) -> bool:
        """Whether the stock kernel must run. Work that the program made 16-bit may use ours."""
        is_half = self.by is Authority.PROGRAM and self.dtype in formats.HALF
        return self.role is Role.KEEP and not is_half


@dataclasses.dataclass(frozen=True)
class Plan:
    """The decisions for one graph. ``print(plan)`` shows them as a table.

    Attributes:
        decisions: One for each node, in graph order.
        subgraphs: The plans of the bodies of higher-order ops, each with its attribute name.
        warnings: The messages that planning gave.
    """

    decisions: tuple[Decision, ...]
    subgraphs: tuple[tuple[str, "Plan"], ...] = ()
    warnings: tuple[str, ...] = ()
    partial_rules: frozenset[Rule] = frozenset()  # these match only some users of a shared graph
    traced_as: str = ""  # of a subgraph: the attribute that Dynamo gave it
    freezes: bool = False  # ``freeze=True`` holds for this graph

    def walk(self) -> list[Decision]:
        """The decisions of this graph, then those of its subgraphs."""
        return [*self.decisions, *(d for _, plan in self.subgraphs for d in plan.walk())]

    def assigned_to(self, kernel: str, infos: NodeInfos) -> dict[fx.Node, Decision]:
        """The nodes that a kernel must run, with their decisions.

        Args:
            kernel: The kernel's name.
            infos: The nodes that this plan was made for.
        """
        pairs = zip(infos, self.decisions, strict=True)
        return {node: decision for node, decision in pairs if decision.assigned == kernel}

    def changed(self, changes: Mapping[str, Mapping[str, Any]], path: str = "") -> "Plan":
        """A copy with some fields of some decisions replaced.

        Args:
            changes: The new fields, by node name. A node in a subgraph is named ``body/node``.
            path: The prefix of this plan's own nodes in `changes`.
        """
        decisions = (
            dataclasses.replace(d, **fields) if (fields := changes.get(path + d.name)) else d
            for d in self.decisions
        )
        bodies = ((name, plan.changed(changes, f"{path}{name}/")) for name, plan in self.subgraphs)
        return dataclasses.replace(self, decisions=tuple(decisions), subgraphs=tuple(bodies))

    def __str__(self) -> str:
        shown = [d for d in self.walk() if d.dtype is not None and d.op not in (None, ITEM)]
        rows = [(d.name, d.module, d.role, formats.name_of(d.dtype), d.reason) for d in shown]
        headers = ("node", "module", "role", "dtype", "reason")
        return tabulate(rows, headers, "plain", disable_numparse=True)
