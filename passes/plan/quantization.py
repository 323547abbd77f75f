"""Which linear layers run in 8 bits. That is always asked for, by the `dtype` option or a rule."""

import collections
import dataclasses

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.context import Context
from amp_fx.passes.graph import matmuls, strides
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.nodes import NodeInfo, NodeInfos
from amp_fx.passes.plan.cost_model import CostModel
from amp_fx.passes.plan.heads import Heads
from amp_fx.passes.plan.roles import Choice
from amp_fx.policy import Role, Rule, formats, ops
from amp_fx.policy.tables import Authority

_HEAD = "it is the output head, whose error no later layer averages"
_NO_LAYER = "it is no linear layer"
_NO_GAIN = "that does not pay"
_ADVICE = {
    _NO_LAYER: "they are convolutions or stacked experts, and only linear layers have that path",
    _NO_GAIN: "at these sizes, as in decoding, quantizing the weights on each call costs more than "
    "it saves. Set torch._inductor.config.freezing = True to quantize them once",
}


def choose(
    infos: NodeInfos,
    choices: dict[fx.Node, Choice],
    costs: CostModel,
    heads: Heads,
    context: Context,
) -> dict[fx.Node, Choice]:
    """`choices`, with 8 bits where they are asked for, can run, and pay."""
    choices = dict(choices)
    weights = collections.Counter[str | None]()  # their elements, by why they keep their type
    for node, info in infos.items():
        choice = choices[node]
        rule = choice.rule if isinstance(choice.rule, Rule) else None
        wanted = rule.dtype if rule and rule.dtype else context.options.scaled
        if wanted not in formats.QUANTIZED:
            continue
        if "grouped_mm" in str(info.op) and rule is None:
            weights[_NO_LAYER] += _weight_elements(info)
        is_low = choice.role is Role.LOW or choice.by is Authority.COST_MODEL
        if not is_low or info.op not in ops.MATRIX:
            continue
        name = formats.FORMATS[wanted].name
        reason = _why_not(info, wanted, None if rule else heads, context)
        is_weighed = context.options.cost_model and rule is None
        if reason is None and (loss := costs.weigh_scaled(info, wanted)) and is_weighed:
            reason = f"{_NO_GAIN}: {loss}"
        if rule is None and reason != _HEAD:
            weights[reason and reason.partition(":")[0]] += _weight_elements(info)
        elif rule is not None and reason is not None and _weight_elements(info):
            _warn(name, f"some layers of the rule [{rule}]", reason, context)
        if reason is not None:
            choices[node] = dataclasses.replace(
                choice, reason=f"{choice.reason}; not {name}, because {reason}"
            )
            continue
        reason = (
            rule and rule.reason
        ) or f"{'a rule' if rule else 'the dtype option'} asks for {name}"
        by = Authority.RULE if rule else Authority.TABLE
        result = choice.dtype or costs.result_dtype(info)
        choices[node] = Choice(Role.LOW, by, reason, result, rule=rule, scaled=wanted)
    served = weights.pop(None, 0)
    if context.options.scaled is not None and weights.total() > served:
        name, reason = formats.FORMATS[context.options.scaled].name, weights.most_common()[0][0]
        _warn(name, "most layers of a graph", str(reason), context)
    return choices


def _weight_elements(info: NodeInfo) -> int:
    held = (tensor(arg) for arg in info.floats if matmuls.weight_behind(arg) is not None)
    is_layer = info.op not in ops.ATTENTION
    return sum(compat.size_hint(weight.numel()) or 0 for weight in held if is_layer)


def _warn(name: str, layers: str, reason: str, context: Context) -> None:
    if not any(name in message for message in context.warnings):  # the device has said why
        cause = _ADVICE.get(reason, f"for such a layer, {reason}")
        context.warn(f"{layers} do not run in {name}: {cause}.")


def _why_not(
    info: NodeInfo, dtype: torch.dtype, heads: Heads | None, context: Context
) -> str | None:
    assert info.device is not None
    target, name = context.target(info.device), formats.FORMATS[dtype].name
    if dtype not in (offered := target.scaled_rates()):
        other = "".join(f" It has {formats.FORMATS[each].name}." for each in offered)
        context.warn(f"{target} has no {name} path, so matrix work keeps its other types.{other}")
        return f"{target} has no path for it"
    found = matmuls.operands(info)
    if found is None or tensor(found.right).dim() != 2 or not matmuls.weight_behind(found.right):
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
    return context.device(info).why_not_scaled(info, dtype, context)
