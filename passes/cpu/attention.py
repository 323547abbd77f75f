"""Match fused attention, forward and backward, and benchmark PyTorch's flash kernel and ours."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from amp_fx import compat
from amp_fx.autotune import OURS, STOCK, Benchmark, Replacement, Verdict, size_class
from amp_fx.cpu_kernels.attention import HEADS_INSIDE, attention_backward, attention_forward
from amp_fx.passes.cpu import machine, samples
from amp_fx.passes.cpu.machine import Setup
from amp_fx.passes.cpu.operands import is_supported
from amp_fx.passes.device import Feature, Kernel
from amp_fx.passes.graph import aten_graph as g
from amp_fx.passes.graph import strides
from amp_fx.passes.graph.aten_graph import value

FORWARD = compat.aten_op("_scaled_dot_product_flash_attention_for_cpu.default")
BACKWARD = compat.aten_op("_scaled_dot_product_flash_attention_for_cpu_backward.default")
_MAX_LENGTH = 512  # of a sample
_FOR_MASKED_ROWS = Verdict(
    OURS, "the stock kernel's gradient is wrong for a row that a finite mask covers fully"
)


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

    def inputs(self) -> list[Any]:
        """q, k, v, the mask and the gradient of the output."""
        lengths = (self.queries, self.keys, self.keys, self.queries)
        q, k, v, d_out = (
            samples.tensor((1, length, self.heads, self.width), self.dtype).transpose(1, 2)
            for length in lengths
        )
        mask = samples.tensor((self.queries, self.keys), self.dtype) if self.masked else None
        return [q, k, v, mask, d_out]

    def benchmark(
        self, stock: Callable[..., Any], ours: Callable[..., Any], inputs: Any
    ) -> Benchmark:
        return Benchmark(
            repr(self), {STOCK: stock, OURS: ours}, inputs, samples.tolerance(self.dtype)
        )


def match(node: fx.Node, setup: Setup) -> Replacement | None:
    given = compat.arguments(node)
    q, k, v, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    causal, scale = given["is_causal"], given["scale"]
    if not is_supported(q, k, v, *([mask] if mask else [])) or not setup.has_kernels:
        return None
    if given["dropout_p"] != 0 or isinstance(scale, fx.Node) or not fits(*map(value, (q, k, v))):
        return None
    problem = Problem.of(value(q), value(k), causal, mask is not None, setup)
    settings = (mask, None, 0.0, causal, scale)
    test: Benchmark | Verdict
    replacement: tuple[Any, ...]
    if node.target is FORWARD:
        order = strides.dense_order(value(node)[0])
        if order is None or order[-1] != 3:
            return None
        name, test = "cpu_attention", _forward_benchmark(problem)
        replacement = (attention_forward, q, k, v, *settings, order)
    else:
        tensors = (given["grad_out"], q, k, v, given["out"], given["logsumexp"])
        name = "cpu_attention_backward"
        test = _backward_benchmark(problem) if mask is None else _FOR_MASKED_ROWS
        replacement = (attention_backward, *tensors, *settings)
    return Replacement(name, lambda _: g.replace(node, g.call(node, *replacement)), test)


def fits(q: Tensor, k: Tensor, v: Tensor) -> bool:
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


def _forward_benchmark(p: Problem) -> Benchmark:
    return p.benchmark(
        lambda q, k, v, mask, _: FORWARD(q, k, v, 0.0, p.causal, attn_mask=mask),
        lambda q, k, v, mask, _: attention_forward(
            q, k, v, mask, None, 0.0, p.causal, None, HEADS_INSIDE
        ),
        p.inputs,
    )


def _backward_benchmark(p: Problem) -> Benchmark:
    def inputs() -> list[Any]:
        q, k, v, _, d_out = p.inputs()
        return [d_out, q, k, v, *FORWARD(q, k, v, 0.0, p.causal)]

    return p.benchmark(
        lambda *tensors: BACKWARD(*tensors, 0.0, p.causal),
        lambda *tensors: attention_backward(*tensors, None, None, 0.0, p.causal, None),
        inputs,
    )


KERNEL = Kernel(
    "cpu_attention",
    accepts=machine.accepts,
    matchers={FORWARD: match, BACKWARD: match},
    features={Feature.MASKED_ATTENTION_BACKWARD: machine.has_kernels},
)
