"""``amp_fx::with_saturated_rows``: attention's result, with one more gradient for the keys.

A row is saturated where its mask is so large that adding the scores changes nothing. A fused kernel
gets such a row right only with a query of zero, which gives the keys no gradient from it. This op
adds that gradient in backward.
"""

import importlib.util
from typing import Any

import torch
from torch import Tensor

from amp_fx.triton_kernels import ops


class _WithSaturatedRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, key: Tensor, scale: float, *others: Tensor) -> Tensor:
        ctx.save_for_backward(out, *others)
        ctx.scale = scale
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = gradients
        return grad, backward_kernel(grad)(grad, *ctx.saved_tensors, ctx.scale), *[None] * 5


def backward_kernel(like: Tensor) -> Any:
    if like.is_cuda and importlib.util.find_spec("triton"):
        return ops.module_of("saturated_rows").key_gradient
    return torch.ops.amp_fx.saturated_rows_backward


def _with_saturated_rows(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, share: Tensor, scale: float, _: str
) -> Tensor:
    """`share` is the weight of each unmasked key in a saturated row, and 0 in any other row."""
    return _WithSaturatedRows.apply(
        out, k, scale, q.detach(), v.detach(), mask.detach(), share.detach()
    )


def _backward(
    grad: Tensor, out: Tensor, q: Tensor, v: Tensor, mask: Tensor, share: Tensor, scale: float
) -> Tensor:
    """The fallback without Triton. It synchronizes with the device to find the rows."""
    rows = share.expand(*q.shape[:3], 1).flatten(0, 1).any(0).nonzero()[:, 0]
    weights = (mask.float().exp() * share).expand(*q.shape[:3], -1)[:, :, rows]
    with torch.autocast(q.device.type, enabled=False):
        grad, out, queries = (each[:, :, rows].float() for each in (grad, out, q))
        slopes = weights * (grad @ v.float().mT - (grad * out).sum(-1, True))
        return (scale * slopes.mT @ queries).to(q.dtype).contiguous()


def _backward_fake(grad: Tensor, out: Tensor, q: Tensor, v: Tensor, *others: Any) -> Tensor:
    return q.new_empty((*v.shape[:3], q.shape[3]))


_LIBRARY = torch.library.Library("amp_fx", "FRAGMENT")
_LIBRARY.define(
    "with_saturated_rows(Tensor out, Tensor q, Tensor k, Tensor v, Tensor mask, Tensor share, "
    "float scale, str source) -> Tensor"
)
_LIBRARY.impl("with_saturated_rows", _with_saturated_rows, "CompositeImplicitAutograd")
_LIBRARY.define(
    "saturated_rows_backward(Tensor grad, Tensor out, Tensor q, Tensor v, Tensor mask, "
    "Tensor share, float scale) -> Tensor"
)
_LIBRARY.impl("saturated_rows_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("amp_fx::saturated_rows_backward", _backward_fake, lib=_LIBRARY)
OP = torch.ops.amp_fx.with_saturated_rows.default
