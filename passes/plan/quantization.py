"""Choose the linear layers to quantize. Only the `dtype` option or a rule asks for that."""

import collections
import dataclasses

from torch import fx

from amp_fx import compat
from amp_fx.passes.context import Context
from amp_fx.passes.device import Kernel
from amp_fx.passes.graph import matmuls, strides, weights
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.nodes import NodeInfo, NodeInfos
from amp_fx.passes.plan.cost_model import CostModel
from amp_fx.passes.plan.heads import Heads
from amp_fx.passes.plan.roles import Choice
from amp_fx.policy import Role, Rule, formats, ops
from amp_fx.policy.formats import Format
from amp_fx.policy.tables import Authority

_HEAD = "it is the output head, whose error no later layer averages"
_NO_LAYER = "it is not a linear layer"
_NO_GAIN = "that does not pay"
_NOT_FROZEN = "that does not pay unless the weight is frozen, as by freeze=True"
_ADVICE = {
    _NO_LAYER: "they are convolutions or stacked experts, and only linear layers have that path",
    _NO_GAIN: "at these sizes, on this hardware, quantizing costs about as much as it saves. Pass "
    "cost_model=False to quantize regardless",
    _NOT_FROZEN: "at these sizes, as in decoding, quantizing the weights on each call costs more "
    "than it saves. Use amp_fx.compile(model, freeze=True) to quantize them once",
}


def choose(
    infos: NodeInfos,
    choices: dict[fx.Node, Choice],
    costs: CostModel,
    heads: Heads,
    context: Context,
) -> dict[fx.Node, Choice]:
    """Return `choices` with quantization wherever it is asked for, has a kernel, and pays."""
    choices = dict(choices)
    elements = collections.Counter[str | None]()  # of weights, by why they are not quantized
    for node, info in infos.items():
        choice = choices[node]
        rule = choice.rule if isinstance(choice.rule, Rule) else None
        wanted = rule.format if rule and rule.format else context.options.format
        if wanted is None or not wanted.is_quantized:
            continue
        is_low = choice.role is Role.LOW or choice.by is Authority.COST_MODEL
        if not is_low or info.op not in ops.MATRIX:
            if "grouped_mm" in str(info.op) and rule is None:  # experts that are already 16-bit
                elements[_NO_LAYER] += _weight_elements(info)
            continue
        kernel = _kernel(info, wanted, context)
        if kernel is None:
            reason: str | None = _no_path(info, wanted, context)
        else:
            reason = _why_not(info, None if rule else heads) or kernel.refusal(
                info, wanted, context
            )
            if reason is None and context.options.cost_model and rule is None:
                loss = costs.quantization_loss(info, kernel)
                cause = _NOT_FROZEN if loss and costs.pays_if_frozen(info, kernel) else _NO_GAIN
                reason = loss and f"{cause}: {loss}"
        if rule is None and reason != _HEAD:
            elements[reason and reason.partition(":")[0]] += _weight_elements(info)
        elif rule is not None and reason is not None and _weight_elements(info):
            _warn(wanted, f"some layers of the rule [{rule}]", reason, context)
        if reason is not None:
            choices[node] = dataclasses.replace(
                choice, reason=f"{choice.reason}; not {wanted}, because {reason}"
            )
            continue
        reason = (
            rule and rule.reason
        ) or f"{'a rule' if rule else 'the dtype option'} asks for {wanted}"
        by = Authority.RULE if rule else Authority.TABLE
        result = choice.dtype or costs.result_dtype(info)
        choices[node] = Choice(
            Role.LOW, by, reason, result, rule=rule, format=wanted, kernel=kernel
        )
    served = elements.pop(None, 0)
    if context.options.format is not None and elements.total() > served:
        reason = elements.most_common()[0][0]
        _warn(context.options.format, "most layers of a graph", str(reason), context)
    return choices


def _weight_elements(info: NodeInfo) -> int:
    held = (tensor(arg) for arg in info.floats if weights.behind(arg) is not None)
    is_layer = info.op not in ops.ATTENTION
    return sum(compat.size_hint(weight.numel()) or 0 for weight in held if is_layer)


def _warn(format: Format, layers: str, reason: str, context: Context) -> None:
    if not any(format.name in message for message in context.warnings):  # the device has said why
        cause = _ADVICE.get(reason, f"for such a layer, {reason}")
        context.warn(f"{layers} do not run in {format}: {cause}.")


def _kernel(info: NodeInfo, format: Format, context: Context) -> Kernel | None:
    """The device's linear kernel for this format, if the target has its instructions."""
    assert info.device is not None
    kernel = context.device(info).kernel_for("linear", format)
    has_instructions = ("half", *context.target(info.device).quantized_rates())
    return kernel if kernel and kernel.cost.instructions in has_instructions else None


def _no_path(info: NodeInfo, format: Format, context: Context) -> str:
    assert info.device is not None
    target = context.target(info.device)
    offered = [row for row in formats.low() if row.is_quantized and _kernel(info, row, context)]
    others = "".join(f" It has {row}." for row in offered)
    context.warn(f"{target} has no {format} path, so matrix work keeps its other types.{others}")
    return f"{target} has no path for it"


def _why_not(info: NodeInfo, heads: Heads | None) -> str | None:
    """Why no kernel on any device may quantize this node."""
    found = matmuls.operands(info)
    if found is None or tensor(found.right).dim() != 2 or not weights.behind(found.right):
        return _NO_LAYER
    values = [tensor(node) for node in found if node is not None]
    columns = tensor(found.right).shape[info.op != "linear"]
    if not all(map(compat.is_plain, values)):
        return "an input is a tensor subclass, or is inside a torch.func transform"
    if not all(isinstance(size, int) and size for size in tensor(found.right).shape):
        return "its weight is empty or has a dynamic size"
    if found.addend is not None and not compat.same_shape(values[2].shape, [columns]):
        return "it adds more than a bias"
    if strides.dense_order(info.results[0]) != list(range(info.results[0].dim())):
        return "its result is not contiguous"
    if heads is not None and heads.is_head(info, found):
        return _HEAD
    return None
