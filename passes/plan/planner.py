"""Make a plan: roles, then the cost model, then aliasing, then the dtype of every value."""

import torch
from torch import fx

from amp_fx.passes.context import Context
from amp_fx.passes.graph import aliasing, saturation
from amp_fx.passes.graph.autocast import AutocastScope
from amp_fx.passes.graph.nodes import ITEM, NodeInfo, NodeInfos, is_pure_cast, source_line
from amp_fx.passes.plan import cost_model, dtypes, embeddings, groups, layouts, quantization, roles
from amp_fx.passes.plan.decisions import Decision, Plan
from amp_fx.passes.plan.dtypes import FP32, NodeDtypes
from amp_fx.passes.plan.flow import Flow
from amp_fx.passes.plan.heads import Heads
from amp_fx.passes.plan.roles import Choice
from amp_fx.policy import Role, formats, ops
from amp_fx.policy.tables import Authority

_ARGUMENT_NAMES = ("query", "key", "value")


def make(infos: NodeInfos, scopes: dict[fx.Node, AutocastScope], context: Context) -> Plan:
    planner = _Planner(infos, scopes, context)
    return Plan(tuple(map(planner.decide, infos.values())))


class _Planner:
    def __init__(
        self, infos: NodeInfos, scopes: dict[fx.Node, AutocastScope], context: Context
    ) -> None:
        self._infos, self._context = infos, context
        flow = Flow(infos)
        chooser = roles.Chooser(flow, scopes, context)
        self._choices = {node: chooser.choose(info, scopes[node]) for node, info in infos.items()}
        self._costs, heads = cost_model.CostModel(infos, context), Heads(flow, context)
        self._choices = self._costs.weigh(self._choices, scopes, heads)
        self._choices = quantization.choose(infos, self._choices, self._costs, heads, context)
        self._choices = embeddings.lower(infos, self._choices, context)
        self._groups = groups.find(infos, self._choices)
        for node, info in infos.items():
            self._choices[node] = self._with_aliasing(info, self._choices[node])
        self._types = dtypes.DtypeSolver(infos, self._choices, self._groups, context).solve()
        self._relayout: set[fx.Node] = set()

    def _with_aliasing(self, info: NodeInfo, choice: Choice) -> Choice:
        if choice.role is Role.KEEP or info.op == ITEM:
            return choice
        group = self._groups[info.node]
        if group.pinned and info.node is not group.root:
            return roles.keep(Authority.CONTRACT, group.pinned)
        if aliasing.is_view(info):
            return Choice(Role.FOLLOW, Authority.TABLE, "a view has the dtype of its input")
        if not info.in_place and aliasing.shares_input(info):
            return roles.keep(Authority.CONTRACT, "its result shares memory with an input")
        return choice

    def decide(self, info: NodeInfo) -> Decision:
        node, context = info.node, self._context
        choice, types, group = self._choices[node], self._types[node], self._groups[node]
        inputs, mask = self._inputs(info, choice, types)
        # No float16 mask can saturate a row, and no GPU kernel can differentiate such a row.
        if is_manual := node.meta.get(saturation.SATURATES_KEY, False):
            inputs, mask = inputs | {info.argument(3, "attn_mask"): FP32}, types.result
        recast = [arg for arg in inputs if self._types[arg].stored != types.compute]
        if types.compute and not choice.kernel and layouts.may_change(info, recast, context):
            self._relayout.add(node)
        fold = (
            choice.role is Role.LOW and not choice.kernel and layouts.needs_folding(info, context)
        )
        has_bias = info.op == "linear" and info.argument(2, "bias") is not None
        parent = self._infos[info.first] if info.op == ITEM and info.first else info
        planned_view = aliasing.is_view(parent) and self._choices[parent.node].role is not Role.KEEP
        return Decision(
            name=node.name,
            op=info.op,
            module=context.modules.name(context.module_of(info))
            if node.op.startswith("call")
            else "",
            source=source_line(node),
            role=choice.role,
            dtype=choice.format.dtype if choice.format else types.compute or types.result,
            rule=f"{choice.by}: {choice.rule}"
            if choice.rule and choice.by is not Authority.COST_MODEL
            else str(choice.by),
            by=choice.by,
            decider=choice.rule,
            reason=self._reason(info, choice, types),
            flops=self._costs.flops(info),
            seconds=self._costs.seconds(info, choice, types.compute or info.dtype),
            format=choice.format,
            assigned=choice.kernel.name if choice.kernel else "",
            inputs=tuple((arg.name, dtype) for arg, dtype in inputs.items()),
            mask=mask,
            averages=formats.has_fp16_range(mask) or (is_manual and info.differentiable),
            result=types.result,
            stored=types.stored,
            view=planned_view and node is not group.root,
            mutable=group.mutable,
            pinned=group.pinned is not None,
            fold=fold,
            separate_bias=fold and has_bias and context.options.policy.mimics_autocast,
            relayout=parent.node in self._relayout,
        )

    def _inputs(
        self, info: NodeInfo, choice: Choice, types: NodeDtypes
    ) -> tuple[dict[fx.Node, torch.dtype], torch.dtype | None]:
        """The dtype in which each input is to arrive, and that of attention's mask."""
        as_stored = {arg: self._types[arg].stored or FP32 for arg in info.floats}
        compute = types.compute
        if compute is None:
            return {arg: as_stored[arg] for arg in self._of_any_dtype(info)}, None
        if choice.kernel and info.is_custom:  # our op has the traced signature
            return {}, None
        if aliasing.is_view(info) or choice.kernel:
            return as_stored, None
        if info.op in ops.NORM and set(as_stored.values()) != {compute}:
            return {arg: compute if arg is info.first else FP32 for arg in info.floats}, None
        promotes = choice.role is Role.FOLLOW and info.op in ops.PROMOTING
        if promotes and (info.in_place or dtypes.promoted(info, self._types) == compute):
            return as_stored, None
        if info.op not in ops.ATTENTION:
            return dict.fromkeys(info.floats, compute), None

        inputs = {info.argument(*where): compute for where in enumerate(_ARGUMENT_NAMES)}
        mask = info.argument(3, "attn_mask")
        if info.op == "flex_attention" or mask not in info.floats:
            return inputs, None
        assert info.device is not None
        if self._context.options.policy.mimics_autocast or as_stored[mask] == compute:
            return inputs | {mask: compute}, None
        if types.result == FP32 or self._context.runs_on_cpu(info.device):
            return inputs | {mask: FP32}, None
        if not saturation.may_saturate(mask):
            return inputs | {mask: compute}, None
        return inputs | {mask: FP32}, compute

    def _of_any_dtype(self, info: NodeInfo) -> list[fx.Node]:
        """The inputs of a kept node that need not be cast back."""
        follows = dtypes.follows_other(info, self._groups, self._context)
        if info.op == ITEM or info.op in ops.METADATA or follows:
            return info.floats
        # A cast that was traced as a no-op returns its input, which must then be the traced one.
        # So must the y of x.type_as(y), which names the dtype.
        if is_pure_cast(info) and info.dtype != self._infos[info.floats[0]].dtype:
            return info.floats[:1]
        return []

    def _reason(self, info: NodeInfo, choice: Choice, types: NodeDtypes) -> str:
        if info.node.op == "output":
            rounded = [
                arg.name
                for arg in info.floats
                if self._infos[arg].dtype in formats.HALF
                and self._types[arg].stored != self._infos[arg].dtype
            ]
            note = f", so {', '.join(rounded)} is rounded to autocast's dtype on its way out"
            return choice.reason + (note if rounded else "")
        is_solved = choice.role is Role.FOLLOW and not choice.greedy and types.compute is not None
        if not is_solved or aliasing.is_view(info):
            return choice.reason
        if types.compute != FP32:
            return "its inputs are 16-bit, and upcasting them would gain nothing"
        if any(self._types[arg].stored == FP32 for arg in dtypes.operands(info)):
            return "an input is float32"
        return "its result is not cast down next, or its kernel or constants need float32"
