"""Attention with dropout. PyTorch's CPU fallback holds all scores, and multiplies in float32.

The two kernels draw different masks, so autotuning may not choose between them.
"""

import math
import operator
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.cpu_kernels.attention import attention
from amp_fx.passes.context import Context
from amp_fx.passes.cpu import machine
from amp_fx.passes.cpu.attention import fits
from amp_fx.passes.cpu.operands import is_supported
from amp_fx.passes.device import Feature, Kernel
from amp_fx.passes.graph import aliasing, aten_graph, editing, examples, strides
from amp_fx.passes.graph.nodes import NodeInfo, NodeInfos
from amp_fx.passes.plan import Plan
from amp_fx.policy import formats

_NAMES = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")
_MASKS = (torch.bool, torch.float32, torch.bfloat16)
_OURS = {
    "kernel": "cpu_attention",
    "kernel_reason": "the stock kernel for attention with dropout holds all scores, in float32",
}


def _arguments(info: NodeInfo) -> list[Any]:
    return [info.argument(*where) for where in enumerate(_NAMES)]


def _applies(info: NodeInfo, context: Context) -> bool:
    """Whether our kernel can run this node, in bfloat16 or float32."""
    if info.op != "scaled_dot_product_attention":
        return False
    *operands, mask, dropout, causal, scale = _arguments(info)
    if not (isinstance(dropout, float) and 0 < dropout < 1 and machine.has_kernels(info, context)):
        return False
    if context.fallback_random:
        return False
    tensors = [examples.value_of(node) for node in (*operands, *([mask] if mask else []))]
    order = strides.dense_order(info.results[0])
    return (
        all(compat.is_plain(t) and all(aten_graph.hints(t.shape)) for t in tensors)
        and is_supported(*tensors[:3])
        and fits(*tensors[:3])
        and not (mask and (tensors[3].requires_grad or tensors[3].dtype not in _MASKS))
        and not (isinstance(causal, fx.Node) or isinstance(scale, fx.Node))
        and not formats.has_fp16_range(context.options.dtype)
        and not any(formats.has_fp16_range(rule.dtype) for rule in context.options.policy.rules)
        and order is not None
        and order[-1] == 3
        and machine.Setup.now().has_kernels
    )


def _install(gm: fx.GraphModule, infos: NodeInfos, plan: Plan, context: Context) -> Plan:
    machine.warn_if_forced_in_vain(infos, context)
    changes = {}
    for info, decision in zip(infos.values(), plan.decisions, strict=True):
        if (
            not decision.is_fixed
            and not formats.has_fp16_range(decision.dtype)
            and _applies(info, context)
        ):
            _use_ours(gm, info)
            changes[decision.name] = _OURS
    return plan.changed(changes)


def _use_ours(gm: fx.GraphModule, info: NodeInfo) -> None:
    """Our backward reads the result, so a program that writes to the result gets a copy."""
    copies = info.differentiable and aliasing.may_be_written(info.node)
    with editing.inserting(gm, info.node) as new:
        q, k, v, mask, dropout, causal, scale = map(new.proxy, _arguments(info))
        if mask is not None and examples.value_of(mask.node).dtype == torch.bool:
            mask = torch.full_like(mask, -math.inf, dtype=torch.bfloat16).masked_fill(mask, 0.0)
        seed = new.call(torch.randint, 1 << 62, (), device="cpu")
        order = strides.dense_order(info.results[0])
        result = new.call(attention, q, k, v, mask, seed, dropout, bool(causal), scale, order)
        result = new.call(operator.getitem, result, 0)
        result = editing.lasting_copy(result) if copies else result
    editing.become(info.node, result.node)


KERNEL = Kernel(
    "cpu_attention_with_dropout",
    accepts=machine.accepts,
    install=_install,
    features={Feature.ATTENTION_DROPOUT: _applies},
)
