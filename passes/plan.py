"""The plan: for each node a role, a dtype, the rule that decided, and why. Immutable data."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from amp_fx import dtypes
from amp_fx.passes import aliasing, cost_model, examples, layout, masks, narrow, roles
from amp_fx.passes.context import Context, source_line
from amp_fx.passes.identify import ITEM, Step, Steps
from amp_fx.passes.narrow import FP32, Typing
from amp_fx.passes.regions import Region
from amp_fx.passes.roles import Choice
from amp_fx.policy import Role, ops

_ARGUMENT_NAMES = ("query", "key", "value")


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
    flops: int = 0  # of a matrix op's forward pass, at the traced sizes
    seconds: float = 0.0  # a matrix op's estimated time as planned, with its casts and backward
    kernel: str = ""  # one of amp_fx's kernels, or "" for the stock lowering
    kernel_reason: str = ""  # why, if the node had a choice
    # The rest tells `apply` what to do.
    inputs: tuple[tuple[str, torch.dtype], ...] = ()  # an input that is not here arrives as traced
    mask: torch.dtype | None = None  # the dtype that attention's mask is fitted to
    averages: bool = False  # a row that the fitted mask hides everywhere averages the values
    headroom: int = 1  # a float32 result is rounded to 16 bits after a division by this, if above 1
    result: torch.dtype | None = None  # what the op returns, if that is known
    stored: torch.dtype | None = None  # what its readers get
    view: bool = False  # it shares the memory of its first argument
    mutable: bool = False  # its memory is written at some point
    pinned: bool = False  # no reader may bypass the stored value
    fold: bool = False  # its first operand is made contiguous
    separate_bias: bool = False  # its bias is added after the product is rounded, as autocast does
    relayout: bool = False  # the traced strides must be put back on its result


@dataclasses.dataclass(frozen=True)
class Plan:
    decisions: tuple[Decision, ...]
    subgraphs: tuple[tuple[str, "Plan"], ...] = ()  # by attribute name
    warnings: tuple[str, ...] = ()

    def walk(self) -> list[Decision]:
        """The decisions of this graph, then those of its subgraphs."""
        return [*self.decisions, *(d for _, plan in self.subgraphs for d in plan.walk())]

    def changed(self, changes: Mapping[str, Mapping[str, Any]]) -> "Plan":
        """A copy in which the decisions of these nodes have these fields."""
        decisions = (
            dataclasses.replace(d, **changes[d.name]) if d.name in changes else d
            for d in self.decisions
        )
        return dataclasses.replace(self, decisions=tuple(decisions))

    def __str__(self) -> str:
        shown = [d for d in self.walk() if d.dtype is not None and d.op not in (None, ITEM)]
        rows = [("node", "module", "role", "dtype", "reason")]
        rows += [(d.name, d.module, d.role, dtypes.name_of(d.dtype), d.reason) for d in shown]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def make(steps: Steps, regions: dict[fx.Node, Region], context: Context) -> Plan:
    return Plan(_Planner(steps, regions, context).decisions())


class _Planner:
    def __init__(self, steps: Steps, regions: dict[fx.Node, Region], context: Context) -> None:
        self._steps, self._context = steps, context
        self._choices = roles.assign(steps, regions, context)
        self._costs = cost_model.CostModel(steps, context)
        self._choices = self._costs.weigh(self._choices, regions)
        self._groups = aliasing.find(steps, self._choices)
        for node, step in steps.items():
            self._choices[node] = self._with_aliasing(step, self._choices[node])
        self._types = narrow.Narrowing(steps, self._choices, self._groups, context).solve()
        self._relayout: set[fx.Node] = set()

    def _with_aliasing(self, step: Step, choice: Choice) -> Choice:
        if choice.role is Role.KEEP or step.op == ITEM:
            return choice
        group = self._groups[step.node]
        if group.pinned and step.node is not group.root:
            return roles.keep("contract", group.pinned)
        if aliasing.is_view(step):
            return Choice(Role.FOLLOW, "table", "a view has the dtype of its input")
        if not step.in_place and aliasing.shares_input(step):
            return roles.keep("contract", "its result shares memory with an input")
        return choice

    def decisions(self) -> tuple[Decision, ...]:
        return tuple(map(self._decide, self._steps.values()))

    def _decide(self, step: Step) -> Decision:
        node, context = step.node, self._context
        choice, typing, group = self._choices[node], self._types[node], self._groups[node]
        inputs, mask = self._inputs(step, choice, typing)
        recast = [arg for arg in inputs if self._types[arg].stored != typing.compute]
        if typing.compute and layout.may_change(step, recast, context):
            self._relayout.add(node)
        fold = choice.role is Role.LOW and layout.needs_folding(step, context)
        has_bias = step.op == "linear" and step.argument(2, "bias") is not None
        is_item = step.op == ITEM
        parent = self._steps[step.first] if is_item and step.first else step
        planned_view = aliasing.is_view(parent) and self._choices[parent.node].role is not Role.KEEP
        return Decision(
            name=node.name,
            op=step.op,
            module=context.sites.name(context.site(step)) if node.op.startswith("call") else "",
            source=source_line(node)[0],
            role=choice.role,
            dtype=typing.compute or typing.result,
            rule=choice.rule,
            reason=self._reason(step, choice, typing),
            flops=self._costs.flops(step),
            seconds=self._costs.seconds(step, typing.compute or step.dtype),
            inputs=tuple((arg.name, dtype) for arg, dtype in inputs.items()),
            mask=mask,
            averages=not context.options.cost_model,  # in float16 that takes a pass over the query
            headroom=choice.headroom,
            result=typing.result,
            stored=typing.stored,
            view=planned_view and node is not group.root,
            mutable=group.mutable,
            pinned=group.pinned is not None,
            fold=fold,
            separate_bias=fold and has_bias and context.options.policy.mimics_autocast,
            relayout=parent.node in self._relayout,
        )

    def _inputs(
        self, step: Step, choice: Choice, typing: Typing
    ) -> tuple[dict[fx.Node, torch.dtype], torch.dtype | None]:
        """The dtype in which each input is to arrive, and that of attention's mask."""
        as_stored = {arg: self._types[arg].stored or FP32 for arg in step.floats}
        compute = typing.compute
        if compute is None:
            return {arg: as_stored[arg] for arg in self._of_any_dtype(step)}, None
        if aliasing.is_view(step):
            return as_stored, None
        if step.op in ops.NORM and set(as_stored.values()) != {compute}:
            return {arg: compute if arg is step.first else FP32 for arg in step.floats}, None
        promotes = choice.role is Role.FOLLOW and step.op in ops.PROMOTING
        if promotes and (step.in_place or narrow.promoted(step, self._types) == compute):
            return as_stored, None
        if step.op not in ops.ATTENTION:
            return dict.fromkeys(step.floats, compute), None

        inputs = {step.argument(*where): compute for where in enumerate(_ARGUMENT_NAMES)}
        mask = step.argument(3, "attn_mask")
        if step.op == "flex_attention" or mask not in step.floats:
            return inputs, None
        assert step.device is not None
        if self._context.options.policy.mimics_autocast or as_stored[mask] == compute:
            return inputs | {mask: compute}, None
        if typing.result == FP32 or self._context.runs_on_cpu(step.device):
            return inputs | {mask: FP32}, None
        if not masks.may_swallow(mask):
            return inputs | {mask: compute}, None
        return inputs | {mask: FP32}, compute

    def _of_any_dtype(self, step: Step) -> list[fx.Node]:
        """The inputs of a kept node that need not be cast back."""
        follows = narrow.follows_other(step, self._groups, self._context)
        if step.op == ITEM or step.op in ops.METADATA or follows:
            return step.floats
        # A cast that was traced as a no-op returns its input, which must then be the traced one.
        # So must the y of x.type_as(y), which names the dtype.
        if is_pure_cast(step) and step.dtype != self._steps[step.floats[0]].dtype:
            return step.floats[:1]
        return []

    def _reason(self, step: Step, choice: Choice, typing: Typing) -> str:
        if step.node.op == "output":
            rounded = [
                arg.name
                for arg in step.floats
                if self._steps[arg].dtype in dtypes.HALF
                and self._types[arg].stored != self._steps[arg].dtype
            ]
            note = f", so {', '.join(rounded)} is rounded to autocast's dtype on its way out"
            return choice.reason + (note if rounded else "")
        if choice.role is not Role.FOLLOW or choice.greedy or typing.compute is None:
            return choice.reason
        if aliasing.is_view(step):
            return choice.reason
        if typing.compute != FP32:
            return "its inputs are 16-bit, and widening them would gain nothing"
        if any(self._types[arg].stored == FP32 for arg in narrow.operands(step)):
            return "an input is float32"
        return "its result is not rounded next, or its kernel or constants need float32"


def is_pure_cast(step: Step) -> bool:
    """A cast of a floating tensor that changes nothing but the dtype."""
    if step.op not in ops.CAST or step.op == "_to_copy" or step.first not in step.floats:
        return False
    source, result = examples.value_of(step.first), examples.value_of(step.node)
    if not isinstance(result, torch.Tensor) or result.device != source.device:
        return False
    # Only a Dynamo graph is sure to run on the devices that it was traced on.
    named = torch.dtype | torch.device | str if examples.DYNAMO in step.node.meta else torch.dtype
    return all(value is False or isinstance(value, named) for value in step.constants())
