"""Replace attention by our flash kernel: with dropout, and where it is faster than PyTorch's."""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from amp_fx import compat
from amp_fx.autotune import OURS, STOCK, Benchmark, Replacement, Verdict, size_class
from amp_fx.cpu_kernels import int8, library
from amp_fx.cpu_kernels.attention import (
    HEADS_INSIDE,
    attention,
    attention_backward,
    attention_forward,
)
from amp_fx.passes.context import Context
from amp_fx.passes.cpu import machine, samples
from amp_fx.passes.cpu.machine import Setup
from amp_fx.passes.cpu.operands import is_supported
from amp_fx.passes.device import Feature, Kernel
from amp_fx.passes.graph import aliasing, editing, examples, strides
from amp_fx.passes.graph import aten_graph as g
from amp_fx.passes.graph.aten_graph import value
from amp_fx.passes.graph.nodes import NodeInfo, NodeInfos
from amp_fx.passes.plan import Plan
from amp_fx.policy import formats

FORWARD = compat.aten_op("_scaled_dot_product_flash_attention_for_cpu.default")
BACKWARD = compat.aten_op("_scaled_dot_product_flash_attention_for_cpu_backward.default")
_MAX_LENGTH = 512  # of a sample
_FOR_MASKED_ROWS = Verdict(
    OURS, "the stock kernel's gradient is wrong for a row that a finite mask covers fully"
)
_NAMES = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")
_MASKS = (torch.bool, torch.float32, torch.bfloat16)
_FOR_DROPOUT = {
    "kernel": "cpu_attention",
    "kernel_reason": "the stock kernel for attention with dropout holds all scores, in float32",
}


@dataclasses.dataclass(frozen=True)
class Problem:
    """A class of attention shapes, which also gives the sizes that are timed."""

    dtype: torch.dtype
    heads: int
    queries: int
    keys: int
    width: int
    causal: bool
    masked: bool
    setup: Setup

    @classmethod
    def of(cls, q: Tensor, k: Tensor, causal: bool, masked: bool, setup: Setup) -> "Problem":
        batches, heads, queries, width = g.typical(q.shape)
        lengths = [size_class(n, _MAX_LENGTH) for n in (queries, g.typical(k.shape)[2])]
        enough = max(2 * setup.threads, setup.scaled(2 * _MAX_LENGTH**2) // math.prod(lengths))
        heads = size_class(batches * heads, enough)
        return cls(q.dtype, heads, lengths[0], lengths[1], width, causal, masked, setup)

    def inputs(self, backward: bool) -> list[Any]:
        lengths = (self.queries, self.keys, self.keys, self.queries)
        q, k, v, d_out = (
            samples.tensor((1, length, self.heads, self.width), self.dtype).transpose(1, 2)
            for length in lengths
        )
        if backward:
            return [d_out, q, k, v, *FORWARD(q, k, v, 0.0, self.causal)]
        mask = samples.tensor((self.queries, self.keys), self.dtype) if self.masked else None
        return [q, k, v, mask]

    def benchmark(self, backward: bool) -> Benchmark:
        settings = (None, 0.0, self.causal, None)  # seed, dropout, causal, scale
        candidates: dict[str, Callable[..., Any]]
        if backward:
            candidates = {
                STOCK: lambda *tensors: BACKWARD(*tensors, 0.0, self.causal),
                OURS: lambda *tensors: attention_backward(*tensors, None, *settings),
            }
        else:
            candidates = {
                STOCK: lambda *given: FORWARD(*given[:3], 0.0, self.causal, attn_mask=given[3]),
                OURS: lambda *tensors: attention_forward(*tensors, *settings, HEADS_INSIDE),
            }
        tolerance = samples.tolerance(self.dtype)
        return Benchmark(repr(self), candidates, lambda: self.inputs(backward), tolerance)


def match(node: fx.Node, setup: Setup) -> Replacement | None:
    given = compat.arguments(node)
    q, k, v, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    causal, scale = given["is_causal"], given["scale"]
    if not is_supported(q, k, v, *([mask] if mask else [])):
        return None
    if not (setup.has_kernels or _runs_beside_int8(node)):
        return None
    if given["dropout_p"] != 0 or isinstance(scale, fx.Node) or not _fits(*map(value, (q, k, v))):
        return None
    problem = Problem.of(value(q), value(k), causal, mask is not None, setup)
    settings = (mask, None, 0.0, causal, scale)
    test: Benchmark | Verdict
    replacement: tuple[Any, ...]
    if node.target is FORWARD:
        order = strides.dense_order(value(node)[0])
        if order is None or order[-1] != 3:
            return None
        name, test = "cpu_attention", problem.benchmark(backward=False)
        replacement = (attention_forward, q, k, v, *settings, order)
    else:
        tensors = (given["grad_out"], q, k, v, given["out"], given["logsumexp"])
        name = "cpu_attention_backward"
        test = problem.benchmark(backward=True) if mask is None else _FOR_MASKED_ROWS
        replacement = (attention_backward, *tensors, *settings)
    return Replacement(name, lambda _: g.replace(node, g.call(node, *replacement)), test)


def _runs_beside_int8(node: fx.Node) -> bool:
    """Whether the wide build has a kernel for this attention. Only int8 is worth that build."""
    ours = (int8.matmul, int8.projections)
    has_int8 = any(node.graph.find_nodes(op="call_function", target=op) for op in ours)
    is_float32 = node.target is FORWARD and value(g.source(node)).dtype == torch.float32
    return is_float32 and has_int8 and library.has_attention()


def _fits(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether there is one batch size, one head dimension, and whole groups of heads."""
    if {q.dim(), k.dim(), v.dim()} != {4} or not q.dtype == k.dtype == v.dtype:
        return False
    pairs = [
        *zip(k.shape, v.shape, strict=True),
        (q.shape[0], k.shape[0]),
        (q.shape[3], k.shape[3]),
    ]
    heads, key_heads = q.shape[1], k.shape[1]
    grouped = compat.known_equal(heads, key_heads) or compat.known_equal(heads % key_heads, 0)
    return grouped and all(compat.known_equal(*pair) for pair in pairs)


KERNEL = Kernel(
    "cpu_attention",
    accepts=machine.accepts,
    matchers={FORWARD: match, BACKWARD: match},
    features={Feature.MASKED_ATTENTION_BACKWARD: machine.has_kernels},
)


def _arguments(info: NodeInfo) -> list[Any]:
    return [info.argument(*where) for where in enumerate(_NAMES)]


def _takes_dropout(info: NodeInfo, context: Context) -> bool:
    """Whether our kernel can run this attention with dropout, in bfloat16 or float32."""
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
        all(compat.is_plain(t) and all(g.hints(t.shape)) for t in tensors)
        and is_supported(*tensors[:3])
        and _fits(*tensors[:3])
        and not (mask and (tensors[3].requires_grad or tensors[3].dtype not in _MASKS))
        and not (isinstance(causal, fx.Node) or isinstance(scale, fx.Node))
        and not formats.has_fp16_range(context.options.dtype)
        and not any(formats.has_fp16_range(rule.dtype) for rule in context.options.policy.rules)
        and order is not None
        and order[-1] == 3
        and Setup.now().has_kernels
    )


def _install_dropout(gm: fx.GraphModule, infos: NodeInfos, plan: Plan, context: Context) -> Plan:
    """The stock kernel draws other masks than ours, so autotuning may not choose between them."""
    machine.warn_if_forced_in_vain(infos, context)
    changes = {}
    for info, decision in zip(infos.values(), plan.decisions, strict=True):
        if (
            not decision.is_fixed
            and not formats.has_fp16_range(decision.dtype)
            and _takes_dropout(info, context)
        ):
            _replace_with_dropout(gm, info)
            changes[decision.name] = _FOR_DROPOUT
    return plan.changed(changes)


def _replace_with_dropout(gm: fx.GraphModule, info: NodeInfo) -> None:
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


DROPOUT_KERNEL = Kernel(
    "cpu_attention_with_dropout",
    accepts=machine.accepts,
    install=_install_dropout,
    features={Feature.ATTENTION_DROPOUT: _takes_dropout},
)
