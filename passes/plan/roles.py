"""Give each node a role.

Precedence, highest first: the contract, the program, a user's rule, a dataflow rule, the cost
model, the table.
"""

import dataclasses

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.context import Context
from amp_fx.passes.device import Feature, Kernel
from amp_fx.passes.graph import examples, module_names, nodes
from amp_fx.passes.graph.autocast import Autocast, AutocastScope
from amp_fx.passes.graph.nodes import ITEM, NodeInfo, NodeInfos
from amp_fx.passes.plan import dataflow
from amp_fx.passes.plan.provenance import Provenance
from amp_fx.policy import Role, Rule, formats, ops, tables
from amp_fx.policy.formats import Format
from amp_fx.policy.hardware import Target
from amp_fx.policy.tables import LOW_ROLES, Authority

_NEEDS_LOSS_SCALING = (
    "{target} has only float16, in which small gradients underflow to zero, so this training graph "
    "stays in float32. Pass options={{'dtype': 'fp16'}} and use a torch.amp.GradScaler."
)


@dataclasses.dataclass(frozen=True)
class Choice:
    """A node's role, as each step of the planner leaves it."""

    role: Role
    by: Authority
    reason: str
    dtype: torch.dtype | None = None  # the 16-bit type of a low role
    greedy: bool = False  # a follow node that takes its widest input's dtype, whatever comes next
    rule: Rule | str | None = None  # a user's rule, or the name of a dataflow rule
    format: Format | None = None  # set if its operands are quantized; `dtype` is then its result's
    kernel: Kernel | None = None  # one that converts the operands itself, so they need no casts
    is_stored_low: bool = False  # it needs casts to run in float32, and none to run in `dtype`


def keep(by: Authority, reason: str) -> Choice:
    return Choice(Role.KEEP, by, reason)


def untouchable(info: NodeInfo, scope: AutocastScope, context: Context) -> Choice | None:
    """Why the contract or the program keeps a node as traced, if either does."""
    if not info.node.op.startswith("call"):
        return keep(Authority.CONTRACT, "a graph's inputs and outputs keep their traced dtypes")
    if not info.floats or info.device is None:
        return keep(Authority.CONTRACT, "it has no floating-point input")
    tensors = [*info.results, *(t for arg in info.floats for t in examples.tensors_of(arg))]
    for tensor in tensors:
        if tensor.dtype not in formats.MANAGED and (
            tensor.is_floating_point() or tensor.is_complex()
        ):
            return keep(
                Authority.CONTRACT, f"{formats.name_of(tensor.dtype)} work is never changed"
            )
        if not compat.can_cast(tensor):
            return keep(
                Authority.CONTRACT, "a sparse tensor or a tensor subclass may not survive a cast"
            )
    if info.op is None or info.observes:
        return keep(Authority.CONTRACT, "amp_fx cannot see what this call does")
    if info.node.kwargs.get("out") is not None:
        return keep(Authority.CONTRACT, "out= fixes the dtype of its result")
    if info.op in ops.CAST or any(isinstance(value, torch.dtype) for value in info.constants()):
        return keep(Authority.PROGRAM, "the program names the dtype of this value")
    state = _autocast(info, scope, context)
    if state is None:
        return keep(
            Authority.CONTRACT, f"PyTorch has no 16-bit default for device {info.device.type}"
        )
    if scope.as_traced:
        return keep(Authority.PROGRAM, scope.as_traced)
    if state.disabled:
        return keep(Authority.PROGRAM, "it is inside autocast(enabled=False)")
    return None


def writes_float32(info: NodeInfo, dtype: torch.dtype | None, context: Context) -> bool:
    """Whether a kernel runs this matmul at full speed from `dtype` to a float32 result."""
    is_fast = dtype in context.target_of(info).fast_dtypes()
    device, format = context.device(info), formats.find(dtype)
    return is_fast and device.offers(Feature.FLOAT32_RESULT, info, context, format)


def _autocast(info: NodeInfo, scope: AutocastScope, context: Context) -> Autocast | None:
    assert info.device is not None
    # A block for another device only hints at what the author meant, so a user's rule outranks it.
    literal = scope.guard is None or context.options.policy.mimics_autocast
    literal = literal or user_rule(info, context, Role.LOW) is not None
    return scope.governing(info.device.type, context.target(info.device).device, literal)


def user_rule(info: NodeInfo, context: Context, listed: Role | None) -> Rule | None:
    """The last rule that holds for a node. `listed` is the role that the table gives its op."""
    rules = context.options.policy.rules
    for rule in reversed(rules and context.modules.candidates(rules, context.module_of(info))):
        if rule.op not in (None, info.op, *info.origins):
            continue
        if rule.device not in (None, context.target_of(info).device):
            continue
        if rule.source and not rule.matches_source(nodes.source_line(info.node)):
            continue
        if rule.role in LOW_ROLES and rule.op != info.op and listed is not Role.LOW:
            continue
        match = context.modules.match(rule, context.module_of(info))
        if match is module_names.Match.YES:
            return rule
        if match is module_names.Match.SOME:
            context.partial_rules.add(rule)
            context.warn(
                f"the rule [{rule}] is not applied in a graph that serves several modules, because "
                "it matches only some of them. A graph break or regional compilation makes modules "
                "share a graph. Match all of them, remove the break, or compile that module alone "
                "with its own policy."
            )
    return None


class Chooser:
    """Chooses roles in graph order."""

    def __init__(
        self, flow: dataflow.Flow, scopes: dict[fx.Node, AutocastScope], context: Context
    ) -> None:
        self._flow, self._infos, self._context = flow, flow.infos, context
        self._policy = context.options.policy
        self._provenance = Provenance(flow.infos, scopes)

    def choose(self, info: NodeInfo, scope: AutocastScope) -> Choice:
        if info.op == ITEM:
            return Choice(Role.FOLLOW, Authority.TABLE, "it is one result of an earlier op")
        if fixed := untouchable(info, scope, self._context):
            self._warn_if_switched_off(info, scope)
            return fixed
        assert info.op is not None
        if info.op in ops.METADATA:
            return keep(Authority.CONTRACT, "it reads no values")
        if not _results_can_change(info, self._infos):
            return keep(Authority.CONTRACT, "its results are passed on as one tuple")
        device = self._context.target_of(info).device
        listed = self._policy.table(device).get(info.op)
        if info.in_place and self._policy.mimics_autocast:
            listed = None  # autocast lists no in-place op
        rule = user_rule(info, self._context, listed)
        if rule is None:
            choice = self._from_table(info, listed, tables.table_name(self._policy.base, device))
        else:
            reason = rule.reason or f"a rule of the policy says {rule.role}"
            choice = Choice(rule.role, Authority.RULE, reason, rule.dtype, greedy=True, rule=rule)
        if refusal := self._refusal(info, choice, listed):
            return refusal
        if choice.role in LOW_ROLES:
            choice = self._lowered(info, scope, choice)
        is_ours = choice.by is Authority.TABLE and not self._policy.mimics_autocast
        may_overflow = is_ours and choice.role is Role.LOW and formats.has_fp16_range(choice.dtype)
        if may_overflow and (protected := self._protected(info, dataflow.RANGE_RULES)):
            return protected
        if info.is_custom and choice.role is Role.LOW:
            return self._with_kernel(info, choice)
        # A float32 result prevents the overflow, and keeps the node on tensor cores.
        has_kernel = may_overflow and writes_float32(info, choice.dtype, self._context)
        if has_kernel and dataflow.residual_write(info, self._flow):
            by, name = Authority.DATAFLOW, dataflow.residual_write.__name__
            return Choice(Role.LOW_INPUTS, by, dataflow.RESIDUAL_WRITE, choice.dtype, rule=name)
        return choice

    def _with_kernel(self, info: NodeInfo, choice: Choice) -> Choice:
        """Assign a lowered custom op to our kernel. Without one, only a rule lowers it."""
        format = formats.find(choice.dtype)
        assert format is not None
        kernel = self._context.device(info).kernel_for(info.op, format)
        refusal = kernel.refusal(info, format, self._context) if kernel else "it has no kernel"
        if refusal is None:
            return dataclasses.replace(choice, kernel=kernel)
        if isinstance(choice.rule, Rule) and choice.rule.op == info.op:
            return choice
        return keep(Authority.TABLE, f"no rule names {info.op}, and {refusal}")

    def _protected(self, info: NodeInfo, rules: dataflow.Rules) -> Choice | None:
        holds = dataflow.first_to_hold(rules, info, self._flow)
        return holds and Choice(Role.FP32, Authority.DATAFLOW, rules[holds], rule=holds.__name__)

    def _from_table(self, info: NodeInfo, listed: Role | None, table: str) -> Choice:
        if self._policy.mimics_autocast:
            says = "does not list it" if listed is None else f"lists {info.op} as {listed}"
            return Choice(listed or Role.FOLLOW, Authority.TABLE, f"{table} {says}", greedy=True)
        if listed is None:
            return keep(Authority.TABLE, f"the {table} table does not list {info.op}")
        if info.dtype in formats.HALF and info.node not in self._provenance.by_autocast:
            name = formats.name_of(info.dtype)
            if info.node not in self._provenance.by_weights:
                return keep(Authority.PROGRAM, f"the program already runs it in {name}")
            if info.op in ops.EXACT - ops.ANY_VIEW:  # such as the cat of a cache
                return keep(Authority.PROGRAM, f"it only moves values of a {name} model")
        if listed is Role.LOW and (protected := self._protected(info, dataflow.RULES)):
            return protected
        return Choice(listed, Authority.TABLE, f"the {table} table lists {info.op} as {listed}")

    def _refusal(self, info: NodeInfo, choice: Choice, listed: Role | None) -> Choice | None:
        """Why a role cannot be given without risking a dtype error or a lost write."""
        if choice.role is Role.KEEP:
            return None
        named = isinstance(choice.rule, Rule) and choice.rule.op == info.op
        is_opaque = info.is_custom or isinstance(info.node.target, compat.HigherOrderOperator)
        is_known = info.op in ops.ATTENTION or (
            listed is Role.LOW and choice.role in (Role.LOW, Role.FP32)
        )
        if is_opaque and not (is_known or (named and info.is_custom)):
            return keep(Authority.TABLE, f"no rule names {info.op}")
        has_kernel = info.op in ops.HAS_16_BIT_KERNEL or info.is_custom or listed is Role.LOW
        if choice.role is not Role.FP32 and not has_kernel:
            return keep(Authority.CONTRACT, f"{info.op} is not known to have 16-bit kernels")
        follows_destination = has_kernel and choice.role not in LOW_ROLES
        if info.in_place and not (follows_destination and info.first in info.floats):
            return keep(Authority.CONTRACT, "it writes in place")
        if info.written and not info.in_place and info.op not in ops.NORM:
            return keep(Authority.CONTRACT, "it writes to an input")
        state = [t for arg in info.written if not info.in_place for t in examples.tensors_of(arg)]
        if info.layer is not None:
            state = [*info.layer.parameters(), *info.layer.buffers()]
        if any(t.is_floating_point() and t.dtype != torch.float32 for t in state):
            return keep(Authority.CONTRACT, "its weights and statistics are not float32")
        return None

    def _warn_if_trained(self, info: NodeInfo) -> None:
        weights = [arg for arg in info.floats if arg in self._provenance.weights]
        trained = [self._infos[arg].dtype for arg in weights if self._infos[arg].differentiable]
        if info.differentiable and (half := [dtype for dtype in trained if dtype in formats.HALF]):
            modules, ref = self._context.modules, self._context.module_of(info)
            module = modules.module(ref)
            if module is None or (modules.is_training(ref) and not compat.is_fsdp_managed(module)):
                self._context.warn(
                    f"some weights are already {formats.name_of(half[0])} and are being trained, "
                    "with no float32 master copy, so small updates are lost. Load the model in "
                    "float32, or freeze those weights."
                )

    def _warn_if_switched_off(self, info: NodeInfo, scope: AutocastScope) -> None:
        start = self._context.scope
        if info.op in ops.MATRIX and info.dtype == torch.float32 and scope == start and info.device:
            state = scope.on(info.device.type)
            is_off = state is not None and state.disabled and not scope.as_traced
            if is_off and not self._context.is_subgraph and self._context.caller.is_outermost:
                self._context.warn(
                    "this call is inside torch.autocast(enabled=False), so it runs in float32. "
                    "Remove that block for mixed precision."
                )

    def _lowered(self, info: NodeInfo, scope: AutocastScope, choice: Choice) -> Choice:
        """Pick the 16-bit type of a low role, or float32 where the target is slow in it."""
        by_rule = choice.by is Authority.RULE
        if len(own := self._provenance.weight_dtypes(info)) > 1:
            return Choice(Role.FP32, Authority.CONTRACT, "its weights are of both 16-bit types")
        if own or (info.node in self._provenance.by_weights and not choice.dtype):
            self._warn_if_trained(info)
            reason = choice.reason if by_rule else "the model's weights are already 16-bit"
            dtype = own[0] if own else info.dtype
            return dataclasses.replace(choice, reason=reason, dtype=dtype, is_stored_low=True)
        options, target = self._context.options, self._context.target_of(info)
        state = _autocast(info, scope, self._context)
        assert state is not None
        if state.dtype_is_chosen:
            reason = f"{choice.reason}, and the program's autocast block picks the dtype"
            return dataclasses.replace(choice, dtype=state.dtype, reason=reason)
        dtype = choice.dtype if choice.dtype in formats.HALF else self._named_dtype(state, target)
        if dtype is None:
            dtype = target.default_dtype()
            if formats.has_fp16_range(dtype) and self._context.is_training:
                self._context.warn(_NEEDS_LOSS_SCALING.format(target=target))
                reason = f"{target} has only float16, which is not safe without a loss scale"
                return Choice(Role.FP32, Authority.CONTRACT, reason)
        is_quantized = formats.is_quantized(choice.dtype) or options.format is not None
        weighed = options.cost_model and not self._policy.mimics_autocast
        weighed = weighed and (not by_rule or formats.is_quantized(choice.dtype))
        if weighed and dtype not in (fast := target.fast_dtypes()):
            cause = f"{target} has no fast {formats.name_of(dtype)}"
            if target.device == "cpu" and not self._context.caller.onednn:
                cause += " without oneDNN (torch.backends.mkldnn)"
            other = (
                f"options={{'dtype': '{formats.name_of(fast[0])}'}} is fast here, and "
                if fast
                else ""
            )
            if not (is_quantized and target.quantized_rates()):
                self._context.warn(
                    f"{cause}, so matrix work stays in float32. "
                    f"Passing {other}options={{'cost_model': False}} lowers it regardless."
                )
            return Choice(Role.FP32, Authority.COST_MODEL, cause, rule=choice.rule)
        return dataclasses.replace(choice, dtype=dtype)

    def _named_dtype(self, state: Autocast, target: Target) -> torch.dtype | None:
        """The 16-bit type that the options, the program or the model's weights ask for."""
        if self._context.options.dtype is not None:
            return self._context.options.dtype
        if state.enabled:
            return state.dtype
        if self._provenance.checkpoint_dtype:  # as for float32 adapters on a 16-bit model
            return self._provenance.checkpoint_dtype
        return state.dtype if self._policy.mimics_autocast else target.named_dtype(state.dtype)


def _results_can_change(info: NodeInfo, infos: NodeInfos) -> bool:
    """A cast applies to one tensor, so each result of a tuple must be taken out on its own."""
    taken_apart = all(
        infos[user].op == ITEM and isinstance(user.args[1], int) for user in info.node.users
    )
    given = all(isinstance(examples.value_of(arg), torch.Tensor) for arg in info.floats)
    return given and (taken_apart or not isinstance(examples.value_of(info.node), tuple | list))
