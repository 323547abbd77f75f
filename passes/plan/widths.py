"""Which linear layers run in 8 bits. That is always asked for, by the `dtype` option or a rule."""

import dataclasses

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.context import Context
from amp_fx.passes.graph import products, strides
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.nodes import ITEM, NodeInfo, NodeInfos
from amp_fx.passes.plan.cost_model import CostModel
from amp_fx.passes.plan.roles import Choice
from amp_fx.policy import Role, Rule, formats, ops
from amp_fx.policy.tables import Authority

_TOWARDS_THE_END = ops.ANY_VIEW | ops.CAST | {ITEM, "clone", "mul", "div", "tanh", "pad"}
_READS_LOGITS = {"cross_entropy_loss", "log_softmax", "softmax", "argmax", "topk", "logsumexp"}
_VOCABULARY = 4096  # columns, at the least. No hidden layer is also eight times its input's width.


def choose(
    infos: NodeInfos, choices: dict[fx.Node, Choice], costs: CostModel, context: Context
) -> dict[fx.Node, Choice]:
    """`choices`, with 8 bits where they are asked for, can run, and pay."""
    choices = dict(choices)
    for node, info in infos.items():
        choice = choices[node]
        rule = choice.rule if isinstance(choice.rule, Rule) else None
        wanted = rule.dtype if rule and rule.dtype else context.options.scaled
        is_low = choice.role is Role.LOW or choice.by is Authority.COST_MODEL
        if wanted not in formats.SCALED or not is_low or info.op not in ops.MATRIX:
            continue
        name = formats.FORMATS[wanted].name
        reason = _why_not(info, wanted, infos, context, by_rule=rule is not None)
        is_weighed = context.options.cost_model and rule is None
        if reason is None and (loss := costs.weigh_scaled(info, wanted)) and is_weighed:
            reason = f"that does not pay: {loss}"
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
    return choices


def _why_not(
    info: NodeInfo, dtype: torch.dtype, infos: NodeInfos, context: Context, *, by_rule: bool
) -> str | None:
    assert info.device is not None
    target, name = context.target(info.device), formats.FORMATS[dtype].name
    if dtype not in (offered := target.scaled_rates()):
        other = "".join(f" It has {formats.FORMATS[each].name}." for each in offered)
        context.warn(f"{target} has no {name} path, so matrix work keeps its other types.{other}")
        return f"{target} has no path for it"
    found = products.operands(info)
    if found is None or tensor(found.right).dim() != 2 or not products.weight_behind(found.right):
        return "it is no linear layer"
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
    if not by_rule and _is_head(info, found, infos, context):
        return "it is the output head, whose error no later layer averages"
    return context.device(info).why_not_scaled(info, dtype, context)


def _is_head(info: NodeInfo, found: products.Operands, infos: NodeInfos, context: Context) -> bool:
    """Its result is logits: they end in a loss or a choice, or leave as a vocabulary's."""
    ends, pending = set(), [info.node]
    while pending:
        for user in pending.pop().users:
            if infos[user].op in _TOWARDS_THE_END:
                pending.append(user)
            elif infos[user].op not in ops.METADATA:
                ends.add(infos[user].op or user.op)
    if not ends <= _READS_LOGITS | {"output"}:
        return False
    weight = products.weight_behind(found.right)
    assert weight is not None
    columns, depth = tensor(found.right).shape[:: 1 if info.op == "linear" else -1]
    is_tied = any(infos[user].op == "embedding" for user in weight.users)
    module = context.module_of(info).name.lower()
    is_named = module.endswith(("head", "classifier", "score"))
    return (
        bool(ends & _READS_LOGITS) or is_tied or is_named or columns >= max(_VOCABULARY, 8 * depth)
    )
