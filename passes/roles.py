"""Give each node a role.

Precedence, highest first: the contract, the program, a user's rule, a dataflow rule, the cost
model, the table.
"""

import dataclasses

import torch
from torch import fx

from amp_fx import compat, dtypes
from amp_fx.passes import dataflow, examples, scaled_matmul, sites, wide_matmul
from amp_fx.passes.context import Context
from amp_fx.passes.identify import ITEM, Step, Steps
from amp_fx.passes.regions import Autocast, Region
from amp_fx.policy import Role, Rule, ops, tables
from amp_fx.policy.hardware import onednn_is_on

_LOW_ROLES = (Role.LOW, Role.LOW_INPUTS)
_LOSS_SCALING = (
    "this training graph runs in float16, the default on {device}, where small gradients underflow "
    "to zero. Use loss scaling (torch.amp.GradScaler) or options={{'dtype': 'bf16'}}. "
    "Passing options={{'dtype': 'fp16'}} silences this warning."
)


@dataclasses.dataclass(frozen=True)
class Choice:
    role: Role
    rule: str  # what decided
    reason: str
    dtype: torch.dtype | None = None  # the 16-bit type of a low role
    greedy: bool = False  # a follow node that takes its widest input's dtype, whatever comes next
    headroom: int = 1  # as in a Decision


def keep(rule: str, reason: str) -> Choice:
    return Choice(Role.KEEP, rule, reason)


def assign(steps: Steps, regions: dict[fx.Node, Region], context: Context) -> dict[fx.Node, Choice]:
    chooser = Chooser(steps, context)
    return {node: chooser.choose(step, regions[node]) for node, step in steps.items()}


def untouchable(step: Step, region: Region, context: Context) -> Choice | None:
    """Why the contract or the program keeps a node as traced, if either does."""
    if not step.node.op.startswith("call"):
        return keep("contract", "a graph's inputs and outputs keep their traced dtypes")
    if not step.floats or step.device is None:
        return keep("contract", "it has no floating-point input")
    tensors = [*step.results, *(t for arg in step.floats for t in examples.tensors_of(arg))]
    for tensor in tensors:
        if tensor.dtype not in dtypes.MANAGED and (
            tensor.is_floating_point() or tensor.is_complex()
        ):
            return keep("contract", f"{dtypes.name_of(tensor.dtype)} work is never changed")
        if not compat.can_cast(tensor):
            return keep("contract", "a sparse tensor or a tensor subclass may not survive a cast")
    if step.op is None or step.observes:
        return keep("contract", "amp_fx cannot see what this call does")
    if step.node.kwargs.get("out") is not None:
        return keep("contract", "out= fixes the dtype of its result")
    if step.op in ops.CAST or any(isinstance(value, torch.dtype) for value in step.constants()):
        return keep("program", "the program names the dtype of this value")
    state = _autocast(step, region, context)
    if state is None:
        return keep("contract", f"PyTorch has no 16-bit default for device {step.device.type}")
    if region.as_traced:
        return keep("program", region.as_traced)
    if state.disabled:
        return keep("program", "it is inside autocast(enabled=False)")
    return None


def _autocast(step: Step, region: Region, context: Context) -> Autocast | None:
    """The state of the node's own device or, where that says nothing, of the target."""
    assert step.device is not None
    own = region.on(step.device.type)
    if own is not None and (own.enabled or own.disabled):
        return own
    return region.on(context.target(step.device).device)


def user_rule(step: Step, context: Context, listed: Role | None) -> Rule | None:
    """The last rule that holds for a node. `listed` is the role that the table gives its op."""
    assert step.device is not None
    rules = context.options.policy.rules
    for rule in reversed(rules and context.sites.candidates(rules, context.site(step))):
        if rule.op not in (None, step.op, *step.origins):
            continue
        if rule.device not in (None, context.target(step.device).device):
            continue
        if rule.role in _LOW_ROLES and rule.op != step.op and listed is not Role.LOW:
            continue
        match = context.sites.match(rule, context.site(step))
        if match is sites.Match.YES:
            return rule
        if match is sites.Match.SOME:
            context.warn(
                f"the rule [{rule}] is not applied in a graph that serves several modules, because "
                "it matches only some of them. A graph break or regional compilation makes modules "
                "share a graph. Match all of them, remove the break, or compile that module alone "
                "with its own policy."
            )
    return None


class Chooser:
    """Chooses roles in graph order."""

    def __init__(self, steps: Steps, context: Context) -> None:
        self._steps, self._context = steps, context
        self._policy = context.options.policy
        self._flow = dataflow.Flow(steps)
        self._by_autocast: set[fx.Node] = set()  # traced as 16-bit only because autocast was on
        self._weights: set[fx.Node] = set()  # parameters, and views of them

    def choose(self, step: Step, region: Region) -> Choice:
        self._note_provenance(step, region)
        if step.op == ITEM:
            return Choice(Role.FOLLOW, "table", "it is one result of an earlier op")
        if fixed := untouchable(step, region, self._context):
            return fixed
        assert step.op is not None and step.device is not None
        if step.op in ops.METADATA:
            return keep("contract", "it reads no values")
        if not _results_can_change(step, self._steps):
            return keep("contract", "its results are passed on as one tuple")
        device = self._context.target(step.device).device
        listed = self._policy.table(device).get(step.op)
        if step.in_place and self._policy.mimics_autocast:
            listed = None  # autocast lists no in-place op
        rule = user_rule(step, self._context, listed)
        if rule is None:
            choice = self._from_table(step, listed, tables.table_name(self._policy.base, device))
        else:
            reason = rule.reason or f"a rule of the policy says {rule.role}"
            choice = Choice(rule.role, f"rule: {rule}", reason, rule.dtype, greedy=True)
        if refusal := self._refusal(step, choice, listed, rule):
            return refusal
        if choice.role in _LOW_ROLES:
            choice = self._lowered(step, region, choice, by_rule=rule is not None)
        if self._needs_wide_result(step, choice):
            rule_name, reason = "dataflow: residual_write", dataflow.RESIDUAL_WRITE
            headroom = 1
            if self._context.options.cost_model:  # a float32 result has twice the bytes
                headroom = scaled_matmul.HEADROOM
                reason += f", so it is stored in float16 at 1/{headroom} of its size"
            return Choice(Role.LOW_INPUTS, rule_name, reason, choice.dtype, headroom=headroom)
        return choice

    def _needs_wide_result(self, step: Step, choice: Choice) -> bool:
        """Whether a float32 result prevents an overflow, and keeps the node on tensor cores."""
        return (
            (choice.role, choice.rule, choice.dtype) == (Role.LOW, "table", torch.float16)
            and not self._policy.mimics_autocast
            and wide_matmul.serves(step, choice.dtype, self._context)
            and dataflow.residual_write(step, self._flow)
        )

    def _note_provenance(self, step: Step, region: Region) -> None:
        node = step.node
        is_input = node.op in ("placeholder", "get_attr")
        if is_input and step.results:
            if isinstance(step.results[0], torch.nn.Parameter) or sites.owner_of(node) is not None:
                self._weights.add(node)
        elif (step.op in ops.ANY_VIEW or step.op == ITEM) and step.first in self._weights:
            self._weights.add(node)
        if step.dtype in dtypes.HALF and step.op not in ops.CAST and step.device is not None:
            state = region.on(step.device.type)
            converted = any(self._steps[arg].dtype != step.dtype for arg in step.floats)
            inherited = not self._by_autocast.isdisjoint(step.floats)
            if inherited or (converted and state is not None and state.enabled):
                self._by_autocast.add(node)

    def _from_table(self, step: Step, listed: Role | None, table: str) -> Choice:
        if self._policy.mimics_autocast:
            if listed is None:
                return Choice(Role.FOLLOW, "table", f"{table} does not list it", greedy=True)
            return Choice(listed, "table", f"{table} lists {step.op} as {listed}", greedy=True)
        if listed is None:
            return keep("table", f"the {table} table does not list {step.op}")
        if step.dtype in dtypes.HALF and step.node not in self._by_autocast:
            if listed is Role.LOW:
                self._weight_dtypes(step)
            return keep("program", f"the program already runs it in {dtypes.name_of(step.dtype)}")
        if listed is Role.LOW:
            for holds, reason in dataflow.RULES.items():
                if holds(step, self._flow):
                    return Choice(Role.FP32, f"dataflow: {holds.__name__}", reason)
        return Choice(listed, "table", f"the {table} table lists {step.op} as {listed}")

    def _refusal(
        self, step: Step, choice: Choice, listed: Role | None, rule: Rule | None
    ) -> Choice | None:
        """Why a role cannot be given without risking a dtype error or a lost write."""
        if choice.role is Role.KEEP:
            return None
        named = rule is not None and rule.op == step.op
        if (step.is_custom or isinstance(step.node.target, compat.HigherOrderOperator)) and not (
            (named and step.is_custom) or step.op in ops.ATTENTION
        ):
            return keep("table", f"no rule names {step.op}")
        has_kernel = step.op in ops.HAS_16_BIT_KERNEL or step.is_custom or listed is Role.LOW
        if choice.role is not Role.FP32 and not has_kernel:
            return keep("contract", f"{step.op} is not known to have 16-bit kernels")
        follows_destination = has_kernel and choice.role not in _LOW_ROLES
        if step.in_place and not (follows_destination and step.first in step.floats):
            return keep("contract", "it writes in place")
        if step.written and not step.in_place and step.op not in ops.NORM:
            return keep("contract", "it writes to an input")
        state = [t for arg in step.written if not step.in_place for t in examples.tensors_of(arg)]
        if step.layer is not None:
            state = [*step.layer.parameters(), *step.layer.buffers()]
        if any(t.is_floating_point() and t.dtype != torch.float32 for t in state):
            return keep("contract", "its weights and statistics are not float32")
        return None

    def _weight_dtypes(self, step: Step) -> list[torch.dtype]:
        """The 16-bit types that this node's weights already have."""
        found = [self._steps[arg].dtype for arg in step.floats if arg in self._weights]
        half = [dtype for dtype in dtypes.HALF if dtype in found]
        context = self._context
        if half and step.op in ops.MATRIX and not context.sites.is_sharded(context.site(step)):
            context.warn(
                f"some weights are already {dtypes.name_of(half[0])}, so their matrix work is not "
                "lowered and they have no float32 master copy. For mixed precision, load the model "
                "in float32."
            )
        return half

    def _lowered(self, step: Step, region: Region, choice: Choice, *, by_rule: bool) -> Choice:
        """Pick the 16-bit type of a low role, and let the cost model veto it."""
        assert step.device is not None
        if own := self._weight_dtypes(step):
            if len(own) > 1:
                return Choice(Role.FP32, "contract", "its weights are of both 16-bit types")
            return Choice(choice.role, "contract", "its weights are already 16-bit", own[0])

        options, target = self._context.options, self._context.target(step.device)
        state = _autocast(step, region, self._context)
        assert state is not None
        if state.dtype_is_chosen:
            reason = f"{choice.reason}, and the program's autocast block picks the dtype"
            return dataclasses.replace(choice, dtype=state.dtype, reason=reason)
        asked = choice.dtype or options.dtype
        dtype = asked or state.dtype
        weighed = options.cost_model and not self._policy.mimics_autocast and not by_rule
        if weighed and dtype not in (fast := target.fast_dtypes()):
            cause = f"{target} has no fast {dtypes.name_of(dtype)}"
            if target.device == "cpu" and not onednn_is_on():
                cause += " without oneDNN (torch.backends.mkldnn)"
            other = (
                f"options={{'dtype': '{dtypes.name_of(fast[0])}'}} is fast here, and "
                if fast
                else ""
            )
            self._context.warn(
                f"{cause}, so matrix work stays in float32. "
                f"Passing {other}options={{'cost_model': False}} lowers it regardless."
            )
            return Choice(Role.FP32, "cost model", cause)
        if dtype == torch.float16 and not asked and not state.enabled and step.differentiable:
            self._context.warn(_LOSS_SCALING.format(device=target.device))
        return dataclasses.replace(choice, dtype=dtype)


def _results_can_change(step: Step, steps: Steps) -> bool:
    """A cast applies to one tensor, so each result of a tuple must be taken out on its own."""
    taken_apart = all(
        steps[user].op == ITEM and isinstance(user.args[1], int) for user in step.node.users
    )
    given = all(isinstance(examples.value_of(arg), torch.Tensor) for arg in step.floats)
    return given and (taken_apart or not isinstance(examples.value_of(step.node), tuple | list))
