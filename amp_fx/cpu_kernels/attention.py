"""Flash attention for the CPU, forward and backward, in the place of PyTorch's kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from amp_fx.cpu_kernels import library
from amp_fx.cpu_kernels.library import OPS

HEADS_INSIDE = (0, 2, 1, 3)  # the order in memory of [batch, head, position, feature]
_SETTINGS = "Tensor? mask, Tensor? seed, float dropout, bool causal, float? scale"

# Only the first has a derivative, whose dispatch costs as much as a small attention.
for _name in ("cpu_attention", "cpu_attention_forward"):
    library.define(
        f"{_name}(Tensor q, Tensor k, Tensor v, {_SETTINGS}, int[] order) -> (Tensor, Tensor)"
    )
library.define(
    "cpu_attention_backward(Tensor d_out, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, "
    f"{_SETTINGS}) -> (Tensor, Tensor, Tensor)"
)


def _empty(like: Tensor, order: Sequence[int]) -> Tensor:
    return torch.empty_permuted(like.shape, list(order), dtype=like.dtype, device=like.device)


def _forward_fake(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """`mask` is additive, `seed` is needed with dropout, and `order` lays out the output."""
    batch, heads, queries, _ = q.shape
    return _empty(q, rest[-1]), q.new_empty((batch, queries, heads), dtype=torch.float32).mT


def _backward_fake(d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(_empty(t, HEADS_INSIDE) for t in (q, k, v))


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    q, k, v, mask, seed, *ctx.settings, _ = inputs
    ctx.save_for_backward(q, k, v, *output, mask, seed)
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *attention_backward(d_out, *ctx.saved_tensors, *ctx.settings), *[None] * 6


attention = library.native("cpu_attention", _forward_fake, library.available)
attention_forward = library.native("cpu_attention_forward", _forward_fake, library.has_attention)
attention_backward = library.native("cpu_attention_backward", _backward_fake, library.available)
torch.library.register_autograd(attention, _differentiate, setup_context=_save, lib=OPS)
