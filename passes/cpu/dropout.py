"""Attention with dropout. PyTorch's CPU fallback holds all scores, and multiplies in float32."""

import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from amp_fx import choosing, compat
from amp_fx.passes import aten_graph, examples, layout
from amp_fx.passes.context import Context
from amp_fx.passes.cpu import machine
from amp_fx.passes.identify import Step, Steps
from amp_fx.passes.plan import Plan
from amp_fx.policy import Role

_NAMES = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")


def _arguments(step: Step) -> list[Any]:
    return [step.argument(*where) for where in enumerate(_NAMES)]


def applies(step: Step, context: Context) -> bool:
    """Whether our kernel is a candidate for this node."""
    if step.op != "scaled_dot_product_attention":
        return False
    *operands, mask, dropout, causal, scale = _arguments(step)
    if not (isinstance(dropout, float) and 0 < dropout < 1 and machine.has_kernels(step, context)):
        return False
    from amp_fx.compat import lowering
    from amp_fx.passes.cpu import attention
    from amp_fx.passes.cpu.operands import is_supported

    if context.options.inductor.get("fallback_random", lowering.setting("fallback_random")):
        return False  # the user wants the masks of eager mode
    tensors = [examples.value_of(node) for node in (*operands, *([mask] if mask else []))]
    order = layout.dense_order(step.results[0])
    return (
        all(compat.is_plain(t) and all(aten_graph.hints(t.shape)) for t in tensors)
        and is_supported(*tensors[:3])
        and attention.fits(*tensors[:3])
        and not (mask and (tensors[3].requires_grad or tensors[3].dtype == torch.float16))
        and not (isinstance(causal, fx.Node) or isinstance(scale, fx.Node))
        and context.options.dtype != torch.float16
        and order is not None
        and order[-1] == 3
    )


def choose(
    gm: fx.GraphModule, steps: Steps, plan: Plan, context: Context
) -> dict[str, dict[str, str]]:
    changes = {}
    for step, decision in zip(steps.values(), plan.decisions, strict=True):
        if decision.role is Role.KEEP or not applies(step, context):
            continue
        if not machine.Setup.now().has_kernels:
            continue
        q, k, _, mask, _, causal, _ = _arguments(step)
        verdict = _contest(examples.value_of(q), examples.value_of(k), bool(causal), bool(mask))
        if ours := verdict.name != choosing.STOCK:
            _use_ours(gm, step)
        changes[decision.name] = {"kernel": "cpu_attention" * ours, "kernel_reason": verdict.reason}
    return changes


def _contest(query: Tensor, key: Tensor, causal: bool, masked: bool) -> choosing.Verdict:
    """Two kernels draw different masks, so the dropout of the sample is too rare to drop any."""
    from amp_fx.cpu_kernels.attention import HEADS_INSIDE, attention
    from amp_fx.passes.cpu.attention import Problem

    rare, problem = 1e-12, Problem.of(query, key, causal, masked and not causal)
    return problem.contest(
        "attention with dropout",
        lambda q, k, v, mask, _: F.scaled_dot_product_attention(q, k, v, mask, rare, causal),
        lambda q, k, v, mask, _: attention(q, k, v, mask, None, rare, causal, None, HEADS_INSIDE)[
            0
        ],
        problem.inputs,
    )


def _use_ours(gm: fx.GraphModule, step: Step) -> None:
    """The node itself stays, as the last of the new calls, so that the plan still names it."""
    from amp_fx.cpu_kernels.attention import attention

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
    node.op, node.target, node.args, node.kwargs = "call_function", operator.getitem, (both, 0), {}
