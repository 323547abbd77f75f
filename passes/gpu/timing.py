"""Benchmark one of the Triton kernels against the stock one, on the user's GPU.

In doubt the stock kernel is chosen, because a benchmark in isolation cannot see what Inductor would
have fused across the op.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from amp_fx import autotune, compat, sources, triton_kernels
from amp_fx.autotune import OURS, STOCK, Benchmark, Verdict
from amp_fx.compat import gpu
from amp_fx.passes.gpu.reading import ATTENTION, LAYER_NORM, Match, Reader
from amp_fx.passes.graph import aten_graph as g
from amp_fx.passes.graph import nodes
from amp_fx.passes.graph.examples import tensor
from amp_fx.policy import ops

# Below these, launches from Python take longer than the kernels, so a timing would be noise.
MIN_FLOPS, MIN_ELEMENTS = 1 << 33, 1 << 25
_TOLERANCE = 2e-2  # two correct bf16 kernels differ by about a quarter of this


def benchmark(found: Match, reader: Reader, mode: str | None) -> Verdict | Benchmark:
    if reason := _why_not_benchmarked(found, reader):
        return Verdict(STOCK, reason)
    getattr(triton_kernels, found.op)  # imported here, outside any trace
    given = found.traced()
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    settings = {name: value for name, value in given.items() if name not in tensors}
    if found.op == ATTENTION:
        settings["scale"] = None  # it changes no time, and the usual one keeps softmax smooth
    trains = reader.infos[found.core[0]].differentiable
    needs_grad = [trains and t.requires_grad for t in tensors.values()]
    tunes = found.op != ATTENTION and (mode or "").startswith("max-autotune")

    def candidate(function: Callable[..., Any]) -> Callable[..., Any]:
        def forward(*inputs: Tensor) -> list[Tensor]:
            named = given | settings | dict(zip(tensors, inputs, strict=True))
            return compat.pytree.tree_leaves(function(found.op, **named))

        # In a graph, attention stays a library call, but a norm is Inductor's to fuse.
        return _Candidate(forward, needs_grad, compiles=found.op != ATTENTION, tunes=tunes)

    stock = _stock_attention if found.op == ATTENTION else _stock_norm
    described = [f"{name} {_shape_class(t)} {t.dtype}" for name, t in tensors.items()]
    described += [f"{name}={value}" for name, value in settings.items() if name != "eps"]
    return Benchmark(
        ", ".join([*described, f"gradients {needs_grad}", f"max-autotune {tunes}"]),
        {STOCK: candidate(stock), OURS: candidate(_ours)},
        lambda: [_random_like(t) for t in tensors.values()],
        tolerance=_TOLERANCE,
        device=tensor(found.core[0]).device,
    )


def _why_not_benchmarked(found: Match, reader: Reader) -> str | None:
    size = math.prod(g.hints(tensor(found.result).shape))
    if found.op == ATTENTION:
        if found.traced()["dropout_p"]:
            return "with dropout, its result cannot be checked against the stock kernel's"
        too_small = 4 * size * g.hints(tensor(found.arguments["k"]).shape)[-2] < MIN_FLOPS
    else:
        too_small = size < MIN_ELEMENTS
        inputs = [found.arguments[name] for name in ("x", "residual") if found.arguments[name]]
        after = [user for n in found.casts or [found.result] for user in reader.final_readers(n)]
        if not all(_is_stored(reader.base(node), reader) for node in inputs) or any(
            reader.op(user) not in ops.MATRIX for user in after
        ):
            return "Inductor fuses it with the ops around it, which our kernel would prevent"
    return "it is too small to be timed" if too_small else None


def _is_stored(node: fx.Node, reader: Reader) -> bool:
    """Whether this value is materialized in memory, whichever kernel reads it."""
    is_ours = isinstance(node.target, compat.OpOverload) and node.target.namespace == "amp_fx"
    shared = len(nodes.readers(node)) > 1
    return not node.op.startswith("call") or reader.op(node) in ops.MATRIX or is_ours or shared


def _shape_class(value: Tensor) -> list[int]:
    *outer, width = g.hints(value.shape) or (1,)
    return [*map(autotune.size_class, outer), width]


def _random_like(value: Tensor) -> Tensor:
    numbers = torch.randn(g.hints(value.shape), device=value.device)
    return numbers > -2 if value.dtype == torch.bool else numbers.to(value.dtype)


@dataclasses.dataclass
class _Candidate:
    """Runs a kernel's forward pass, and its backward pass for the inputs that need gradients."""

    forward: Callable[..., list[Tensor]]
    needs_grad: Sequence[bool]
    compiles: bool
    tunes: bool
    grads: Sequence[Tensor] = ()

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        pairs = zip(inputs, self.needs_grad, strict=True)
        leaves = [t.detach().requires_grad_(needs_grad) for t, needs_grad in pairs]
        # The backward pass stays on this thread, which holds the compiler's locks.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            if self.compiles:
                self.forward = gpu.compiled_alone(self.forward, leaves, self.tunes)
                self.compiles = False
            outputs = list(self.forward(*leaves))
            if not any(self.needs_grad):
                return outputs
            live = [out for out in outputs if out.requires_grad]
            self.grads = self.grads or [_seeded_like(out) for out in live]
            wanted = [leaf for leaf in leaves if leaf.requires_grad]
            grads = torch.autograd.grad(live, wanted, self.grads)
        return [*(out.detach() for out in outputs), *grads]


def _seeded_like(value: Tensor) -> Tensor:
    generator = torch.Generator(value.device).manual_seed(1 << 40)
    return torch.randn(value.shape, generator=generator, device=value.device).to(value.dtype)


def _ours(op: str, **arguments: Any) -> Any:
    return getattr(torch.ops.amp_fx, op)(*arguments.values(), sources.digest())


def _stock_attention(
    op: str,
    attn_mask: Tensor | None,
    compute_dtype: torch.dtype,
    out_dtype: torch.dtype,
    fill: None,  # the op's schema has it for stored graphs
    **arguments: Any,
) -> Tensor:
    q, k, v = (arguments.pop(name).to(compute_dtype) for name in "qkv")
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.to(compute_dtype)
    return F.scaled_dot_product_attention(q, k, v, attn_mask, **arguments).to(out_dtype)


def _stock_norm(
    op: str,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    dims: int,
    eps: float,
    out_dtype: torch.dtype,
) -> list[Tensor]:
    total = x if residual is None else x + residual
    weight, bias = (t if t is None else t.float() for t in (weight, bias))
    norm = functools.partial(F.layer_norm, bias=bias) if op == LAYER_NORM else F.rms_norm
    out = norm(total.float(), list(x.shape[-dims:]), weight, eps=eps).to(out_dtype)
    return [out] if residual is None else [out, total]
