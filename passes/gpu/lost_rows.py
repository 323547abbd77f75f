"""The keys' gradient from the rows of a written-out attention whose scores a mask has swallowed.

A fused kernel gets such a row right only with a query of zero, which leaves the keys no gradient
from it. ``amp_fx::with_lost_rows`` returns attention's result, and adds that gradient in backward.
"""

import importlib.util
from typing import Any

import torch
from torch import Tensor, fx

from amp_fx import sources
from amp_fx.passes.apply import masks
from amp_fx.passes.graph import editing, mask_sizes
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.nodes import NodeInfos
from amp_fx.passes.plan import Plan
from amp_fx.triton_kernels import ops


def restore_gradients(gm: fx.GraphModule, infos: NodeInfos, plan: Plan) -> None:
    """Our Triton attention needs none of this."""
    shares: dict[fx.Node, Any] = {}
    for (node, info), decision in zip(infos.items(), plan.decisions, strict=True):
        if not node.meta.pop(mask_sizes.SWALLOWS_KEY, False) or decision.kernel:
            continue
        zeroed, key, value, mask = tuple[Any, ...](node.args[:4])
        if not (decision.averages and info.differentiable and tensor(key).requires_grad):
            continue
        _kernel(tensor(node))  # imported here, outside any trace
        (query, lost), readers = masks.before_losing_scores(zeroed), list(node.users)
        with editing.inserting(gm, node.next, node) as new:
            if mask not in shares:
                shares[mask] = (new.proxy(lost) / new.proxy(mask).float().exp().sum(-1, True)).node
            given = (node, query, key, value, mask, shares[mask], node.kwargs["scale"])
            result = new.call(OP, *map(new.proxy, given), sources.digest()).node
            new.known[result] = tensor(node)
        for reader in readers:
            reader.replace_input_with(node, result)


class _WithLostRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, key: Tensor, scale: float, *others: Tensor) -> Tensor:
        ctx.save_for_backward(out, *others)
        ctx.scale = scale
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = gradients
        return grad, _kernel(grad)(grad, *ctx.saved_tensors, ctx.scale), *[None] * 5


def _kernel(like: Tensor) -> Any:
    if like.is_cuda and importlib.util.find_spec("triton"):
        return ops.home_of("lost_rows").key_gradient
    return torch.ops.amp_fx.lost_rows_backward


def _with_lost_rows(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, share: Tensor, scale: float, _: str
) -> Tensor:
    """`share` is 0 for an ordinary row, and for a lost one the weight of each key that it sees."""
    return _WithLostRows.apply(out, k, scale, q.detach(), v.detach(), mask.detach(), share.detach())


def _backward(
    grad: Tensor, out: Tensor, q: Tensor, v: Tensor, mask: Tensor, share: Tensor, scale: float
) -> Tensor:
    """Without Triton. It waits for the device to learn which rows are lost."""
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
    "with_lost_rows(Tensor out, Tensor q, Tensor k, Tensor v, Tensor mask, Tensor share, "
    "float scale, str source) -> Tensor"
)
_LIBRARY.impl("with_lost_rows", _with_lost_rows, "CompositeImplicitAutograd")
_LIBRARY.define(
    "lost_rows_backward(Tensor grad, Tensor out, Tensor q, Tensor v, Tensor mask, Tensor share, "
    "float scale) -> Tensor"
)
_LIBRARY.impl("lost_rows_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("amp_fx::lost_rows_backward", _backward_fake, lib=_LIBRARY)
OP = torch.ops.amp_fx.with_lost_rows.default
