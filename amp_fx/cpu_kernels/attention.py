"""Attention in blocks, forward and backward. It stands in for PyTorch's CPU flash kernel."""

import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from amp_fx.cpu_kernels import library
from amp_fx.cpu_kernels.library import ABSENT, OPS, describe, with_dense_rows

HEADS_INSIDE = (0, 2, 1, 3)  # the order in memory of [batch, head, position, width]
_LAYOUT = struct.Struct("10q2d60q")
_SETTINGS = "Tensor? mask, Tensor? seed, float dropout, bool causal, float? scale"

# Only the first has a derivative. That costs each call as much as a small attention takes.
for _name in ("cpu_attention", "cpu_attention_forward"):
    OPS.define(
        f"{_name}(Tensor q, Tensor k, Tensor v, {_SETTINGS}, int[] order) -> (Tensor, Tensor)",
        tags=(torch.Tag.flexible_layout,),
    )
OPS.define(
    "cpu_attention_backward(Tensor d_out, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, "
    f"{_SETTINGS}) -> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.flexible_layout,),
)


def _empty(like: Tensor, order: Sequence[int]) -> Tensor:
    return torch.empty_permuted(like.shape, list(order), dtype=like.dtype, device=like.device)


def _results(q: Tensor, order: Sequence[int]) -> tuple[Tensor, Tensor]:
    batch, heads, queries, _ = q.shape
    return _empty(q, order), q.new_empty((batch, queries, heads), dtype=torch.float32).mT


def _call(
    name: str,
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
    mask: Tensor | None,
    seed: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> None:
    """`inputs` are q, k and v. `results` are the output, its lse and, in backward, gradients."""
    q, k, v = map(with_dense_rows, inputs)
    batches, heads, queries, width = q.shape
    if mask is not None:
        mask = with_dense_rows(mask.expand(*mask.shape[:-1], k.shape[2]))
        mask = mask.expand(batches, heads, queries, -1)
    out, lse, *gradients = results
    library.call(
        name,
        _LAYOUT,
        *(q.dtype is torch.bfloat16, batches, heads, k.shape[1], queries, k.shape[2], width),
        *(causal, 0 if seed is None else int(seed), width**-0.5 if scale is None else scale),
        dropout,
        *(*describe(q), *describe(k), *describe(v), *describe(mask), *describe(out)),
        *(lse.data_ptr(), False, *lse.stride(), 1),
        *([field for t in gradients for field in describe(t)] or ABSENT * 4),
    )


def _forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """`mask` is additive, `seed` is needed with dropout, and `order` lays out the output."""
    *settings, order = rest
    results = _results(q, order)
    if q.numel() and k.numel():
        _call("amp_fx_attention", (q, k, v), results, *settings)
        return results
    return results[0].zero_(), results[1].zero_()


def _forward_fake(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return _results(q, rest[-1])


def _backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *settings: Any
) -> tuple[Tensor, ...]:
    gradients = _backward_fake(d_out, q, k, v)
    if not (q.numel() and k.numel()):
        return tuple(gradient.zero_() for gradient in gradients)
    results = (with_dense_rows(out), lse, with_dense_rows(d_out), *gradients)
    _call("amp_fx_attention_backward", (q, k, v), results, *settings)
    return gradients


def _backward_fake(d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(_empty(t, HEADS_INSIDE) for t in (q, k, v))


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    q, k, v, mask, seed, *ctx.settings, _ = inputs
    ctx.save_for_backward(q, k, v, *output, mask, seed)
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *attention_backward(d_out, *ctx.saved_tensors, *ctx.settings), *[None] * 6


attention = library.register("cpu_attention", _forward, _forward_fake)
attention_forward = library.register("cpu_attention_forward", _forward, _forward_fake)
attention_backward = library.register("cpu_attention_backward", _backward, _backward_fake)
torch.library.register_autograd(attention, _differentiate, setup_context=_save, lib=OPS)
