"""The keys' gradient from saturated rows, whose scores the mask absorbs. Most calls have none."""

import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op

from amp_fx.triton_kernels import limits
from amp_fx.triton_kernels.flash_kernels import load_rows, store_rows
from amp_fx.triton_kernels.launching import (
    Config,
    block_for,
    blocks_in,
    launch,
    with_adjacent_columns,
)

_CONFIG = Config(4, 1, (("BLOCK_M", 16), ("BLOCK_N", 32)))


# fmt: off
@triton.jit
def saturated_rows_backward(  # type: ignore[no-untyped-def]
    GRAD, grad_b, grad_h, grad_m, OUT, out_b, out_h, out_m, Q, q_b, q_h, q_m, V, v_b, v_h, v_n,
    MASK, mask_b, mask_h, mask_m, SHARE, share_b, share_h, share_m, DK, dk_b, dk_h, dk_n,
    heads, queries, keys, width, v_width, scale,
    BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):
    LOW: tl.constexpr = Q.dtype.element_ty
    blocks = tl.cdiv(keys, BLOCK_N)
    head = (tl.program_id(0) // blocks).to(tl.int64)
    b, h = head // heads, head % heads
    n = (tl.program_id(0) % blocks * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)
    shares = SHARE + b * share_b + h * share_h
    end = 0  # after the last saturated row
    for first in range(0, queries, 1024):
        rows = first + tl.arange(0, 1024)
        is_saturated = tl.load(shares + rows * share_m, rows < queries, 0.0) > 0
        end = tl.maximum(end, tl.max(tl.where(is_saturated, rows + 1, 0)).to(tl.int32))
    total = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    for start in range(0, end, BLOCK_M):
        m = (start + tl.arange(0, BLOCK_M)).to(tl.int64)
        share = tl.load(shares + m * share_m, m < queries, 0.0)
        v = load_rows(V + b * v_b + h * v_h, n, v_n, keys, v_width, BLOCK_V, True, LOW)
        q = load_rows(Q + b * q_b + h * q_h, m, q_m, queries, width, BLOCK_D, True, LOW)
        out = load_rows(OUT + b * out_b + h * out_h, m, out_m, queries, v_width, BLOCK_V, True, LOW)
        grad = load_rows(
            GRAD + b * grad_b + h * grad_h, m, grad_m, queries, v_width, BLOCK_V, True, LOW
        )
        inside = (n[:, None] < keys) & (m[None, :] < queries)
        at = b * mask_b + h * mask_h + m[None, :] * mask_m + n[:, None]
        weights = tl.exp(tl.load(MASK + at, inside, 0.0).to(tl.float32)) * share[None, :]
        mean = tl.sum(grad.to(tl.float32) * out.to(tl.float32), 1)
        ds = weights * (tl.dot(v, tl.trans(grad), input_precision="ieee") - mean[None, :])
        total += tl.dot(ds.to(LOW), q, input_precision="ieee")
    total *= tl.cast(scale, tl.float32)  # Inductor passes it as float64
    store_rows(DK + b * dk_b + h * dk_h, n, dk_n, keys, width, total, BLOCK_D, True)
# fmt: on


@triton_op("amp_fx::saturated_rows_key_gradient", mutates_args=())
def key_gradient(
    grad: Tensor, out: Tensor, q: Tensor, v: Tensor, mask: Tensor, share: Tensor, scale: float
) -> Tensor:
    """Return that gradient.

    Tensors are [batch, head, position, feature]. `mask` and `share` may have sizes of 1.
    """
    (batch, heads, queries, width), (keys, v_width) = q.shape, v.shape[2:]
    result = q.new_empty((batch, heads, keys, width))
    tensors = [*map(with_adjacent_columns, (grad, out, q, v, mask)), share, result]
    launch(
        saturated_rows_backward,
        [_CONFIG],
        lambda meta: batch * heads * blocks_in(keys, meta["BLOCK_N"]),
        *(
            each
            for t in tensors
            for each in (t, *(0 if t.shape[d] == 1 else t.stride(d) for d in range(3)))
        ),
        *(heads, queries, keys, width, v_width, float(scale)),
        BLOCK_D=block_for(width, 16, limits.MAX_HEAD_SIZE),
        BLOCK_V=block_for(v_width, 16, limits.MAX_HEAD_SIZE),
    )
    return result
