"""Attention with dropout. PyTorch's CPU fallback holds all scores, and multiplies in float32.

The two draw different masks, so no timing chooses between them.
"""

import math
import operator
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.cpu_kernels.attention import attention
from amp_fx.passes import aliasing, aten_graph, examples, layout
from amp_fx.passes.context import Context
from amp_fx.passes.cpu import machine
from amp_fx.passes.identify import Step, Steps
from amp_fx.passes.plan import Plan
from amp_fx.policy import Role

_NAMES = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")
_MASKS = (torch.bool, torch.float32, torch.bfloat16)
_OURS = {
    "kernel": "cpu_attention",
    "kernel_reason": "the stock kernel for attention with dropout holds all scores, in float32",
}


def _arguments(step: Step) -> list[Any]:
    return [step.argument(*where) for where in enumerate(_NAMES)]


def applies(step: Step, context: Context) -> bool:
    """Whether our kernel can run this node, in bfloat16 or float32."""
    if step.op != "scaled_dot_product_attention":
        return False
    *operands, mask, dropout, causal, scale = _arguments(step)
    if not (isinstance(dropout, float) and 0 < dropout < 1 and machine.has_kernels(step, context)):
        return False
    from amp_fx.passes.cpu.attention import fits
    from amp_fx.passes.cpu.operands import is_supported

    if compat.keeps_eager_randomness(context.options.inductor):
        return False
    tensors = [examples.value_of(node) for node in (*operands, *([mask] if mask else []))]
    order = layout.dense_order(step.results[0])
    return (
        all(compat.is_plain(t) and all(aten_graph.hints(t.shape)) for t in tensors)
        and is_supported(*tensors[:3])
        and fits(*tensors[:3])
        and not (mask and (tensors[3].requires_grad or tensors[3].dtype not in _MASKS))
        and not (isinstance(causal, fx.Node) or isinstance(scale, fx.Node))
        and context.options.dtype != torch.float16
        and not any(rule.dtype == torch.float16 for rule in context.options.policy.rules)
        and order is not None
        and order[-1] == 3
        and machine.Setup.now().has_kernels
    )


def choose(
    gm: fx.GraphModule, steps: Steps, plan: Plan, context: Context
) -> dict[str, dict[str, str]]:
    changes = {}
    for step, decision in zip(steps.values(), plan.decisions, strict=True):
        is_planned = decision.role is not Role.KEEP and decision.dtype != torch.float16
        if is_planned and applies(step, context):
            _use_ours(gm, step, copies=step.differentiable and aliasing.may_be_written(step.node))
            changes[decision.name] = _OURS
    return changes


def _use_ours(gm: fx.GraphModule, step: Step, *, copies: bool) -> None:
    """The node itself stays, as the last of the new calls, so that the plan still names it.

    Our backward reads the result, which the stock one does not. So one that is written is a copy.
    """
    node = step.node
    q, k, v, mask, dropout, causal, scale = _arguments(step)
    key, mode = examples.key_of(node), compat.fake_mode_of(step.results)
    assert key is not None and mode is not None

    def call(target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        with gm.graph.inserting_before(node):
            new = gm.graph.call_function(target, args, kwargs)
        new.meta.update(node.meta)
        new.meta[key] = examples.evaluate(gm, new, mode)
        return new

    if mask is not None and examples.value_of(mask).dtype == torch.bool:
        blocked = call(torch.full_like, mask, -math.inf, dtype=torch.bfloat16)
        mask = call(torch.masked_fill, blocked, mask, 0.0)
    seed = call(torch.randint, 1 << 62, (), device="cpu")
    order = layout.dense_order(step.results[0])
    both = call(attention, q, k, v, mask, seed, dropout, bool(causal), scale, order)
    # Inductor would drop a clone.
    last = (torch.neg, (call(torch.neg, call(operator.getitem, both, 0)),)) if copies else None
    node.op, node.kwargs = "call_function", {}
    node.target, node.args = last or (operator.getitem, (both, 0))
