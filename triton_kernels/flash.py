"""Flash attention: the public function, its ops, their launches and their autograd."""

import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from torch.library import triton_op

from amp_fx import compat
from amp_fx.compat import gpu
from amp_fx.errors import OptionError
from amp_fx.triton_kernels import flash_configs, limits
from amp_fx.triton_kernels import flash_kernels as kernels
from amp_fx.triton_kernels.launching import (
    SOURCE,
    block_for,
    blocks_in,
    launch,
    strided,
    with_adjacent_columns,
)

_MAX_TILE = 128


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    compute_dtype: torch.dtype,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Compute ``F.scaled_dot_product_attention`` on operands that are cast as they are loaded.

    `q`, `k` and `v` are float32, bfloat16 or float16 in any mix, with any strides, and each
    gradient has its input's dtype. The mask, softmax and all sums stay in float32. It works eagerly
    and under ``torch.compile``, and has no second derivative.

    Args:
        q: The queries, as in SDPA. The head size is from 1 to 256. Above 128 the kernels may spill
            registers.
        k: The keys.
        v: The values, which may have a head size of their own.
        attn_mask: A boolean or an additive mask, which is not downcast. Memory is linear in length
            unless the mask needs a gradient, for which backward stores that of all scores.
        dropout_p: The probability of dropping a weight. It follows ``torch.manual_seed``, but draws
            other numbers than SDPA.
        is_causal: Whether to mask the keys after each query. It may be combined with `attn_mask`.
        scale: The factor of the scores, by default one over the square root of the head size.
        enable_gqa: Whether groups of query heads share a key and value head.
        compute_dtype: ``torch.bfloat16`` or ``torch.float16``, the dtype of the matmuls' operands.
        out_dtype: The dtype of the result, by default `compute_dtype`.

    Returns:
        The result of attention. A query whose keys are all masked gives zeros.

    Raises:
        OptionError: The kernel does not support an argument.
    """
    checked = (q, k, v, attn_mask, dropout_p, enable_gqa, compute_dtype, out_dtype)
    if reason := limits.attention(*checked):
        raise OptionError(f"attention: {reason}.")
    settings = (dropout_p, is_causal, scale, enable_gqa, compute_dtype, out_dtype or compute_dtype)
    return torch.ops.amp_fx.attention(q, k, v, attn_mask, *settings, None, SOURCE)


def _in_four_dimensions(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    compute_dtype: torch.dtype,
    out_dtype: torch.dtype,
    fill: float | None,
    source: str,
) -> Tensor:
    """The body of ``amp_fx::attention``. It broadcasts to [batch, head, position, feature]."""
    leading = limits.batch_shape(q, k, v, enable_gqa)
    assert leading is not None
    *batch, heads = [1] * (2 - len(leading)) + leading

    def shaped(tensor: Tensor, heads: int) -> Tensor:
        shape = (heads, *tensor.shape[-2:])
        if tensor.shape == (*batch, *shape) and len(batch) == 1:
            return tensor
        return tensor.expand(*batch, *shape).reshape(math.prod(batch), *shape)

    k_heads, v_heads = (t.shape[-3] if t.dim() > 2 else 1 for t in (k, v))
    if k_heads != v_heads and enable_gqa:
        k, v = (t.repeat_interleave(heads // t.shape[-3], -3) for t in (k, v))
    shared = k_heads if k_heads == v_heads else heads
    q, k, v = shaped(q, heads), shaped(k, shared), shaped(v, shared)
    if mask is not None:
        mask = mask[(None,) * (len(batch) + 3 - mask.dim())]
        if len(batch) > 1:
            is_shared = all(size == 1 for size in mask.shape[:-3])
            mask = mask.flatten(0, -4) if is_shared else shaped(mask, mask.shape[-3])
    # Drawn here, where PyTorch sees it: torch.manual_seed, checkpointing and CUDA graphs then work.
    seed = torch.randint(1 << 62, (1,), device=q.device) if dropout_p else None
    q, k, v = map(with_adjacent_columns, (q, k, v))
    scale = int(q.shape[-1]) ** -0.5 if scale is None else scale
    settings = (dropout_p, is_causal, scale, fill, compute_dtype)
    out = _forward(q, k, v, mask, seed, *settings, out_dtype)[0]
    return out if len(leading) == 2 else out.reshape(*leading, *out.shape[-2:])


BODIES = {"attention": _in_four_dimensions}  # of the ops in ops.py


@triton_op("amp_fx::attention_forward", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float,
    fill: float | None,
    compute_dtype: torch.dtype,
    out_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    if fill is not None:  # it stays in the schemas, because stored graphs pass None for it
        raise OptionError("attention: the kernel takes no fill value. Rewrite this graph again.")
    out = _laid_out_like(q, v.shape[-1], out_dtype)
    log_sum = q.new_empty(q.shape[:3], dtype=torch.float32)
    top = log_sum.new_empty((0,) if mask is None else q.shape[:3])
    call = _Call(q, k, v, mask, seed, dropout_p, is_causal, scale, compute_dtype, [out])
    tensors = (*strided(out, 3), log_sum, None if mask is None else top)
    call.launch(kernels.attention_forward, flash_configs.FORWARD, tensors)
    return out, log_sum, top


@triton_op("amp_fx::attention_backward", mutates_args=())
def _backward(
    grad: Tensor,
    out: Tensor,
    log_sum: Tensor,
    top: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float,
    fill: float | None,
    compute_dtype: torch.dtype,
    for_mask: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of q, k, v and, if `for_mask`, of the scores."""
    grad = with_adjacent_columns(grad)
    dq, dk, dv = (_laid_out_like(t, t.shape[-1], t.dtype) for t in (q, k, v))
    delta = torch.empty_like(log_sum)
    allocate = log_sum.new_zeros if is_causal else log_sum.new_empty  # masked tiles are skipped
    ds = allocate((*q.shape[:3], k.shape[2]) if for_mask else (0,))
    others = [grad, out, dq, dk, dv]
    call = _Call(q, k, v, mask, seed, dropout_p, is_causal, scale, compute_dtype, others)
    shared = (*strided(grad, 3), log_sum, top, delta)
    tensors = (*strided(out, 3), *shared, *strided(dq, 3), ds if for_mask else None)
    call.launch(
        kernels.attention_backward_queries, flash_configs.QUERIES, tensors, STORES_DS=for_mask
    )
    tensors = (*shared, *strided(dk, 3), *strided(dv, 3))
    call.launch(kernels.attention_backward_keys, flash_configs.KEYS, tensors)
    return dq, dk, dv, ds


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    out, log_sum, top = output
    ctx.mark_non_differentiable(log_sum, top)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(out, log_sum, None if inputs[3] is None else top, *inputs[:5])
    ctx.settings = inputs[5:-1]


def _differentiate(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 11
    saved, for_mask = ctx.saved_tensors, ctx.needs_input_grad[3]
    dq, dk, dv, ds = _backward(grad, *saved, *ctx.settings, for_mask)
    mask = saved[6]
    dmask = ds.sum_to_size(mask.shape).to(mask.dtype) if for_mask else None
    return dq, dk, dv, dmask, *[None] * 7


_forward.register_autograd(_differentiate, setup_context=_save)


class _Call:
    """The arguments that the three kernels have in common."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        seed: Tensor | None,
        dropout_p: float,
        is_causal: bool,
        scale: float,
        compute_dtype: torch.dtype,
        others: list[Tensor],
    ) -> None:
        self._q, self._k = q, k
        kind = kernels.NO_MASK
        masking: tuple[Any, ...] = (None, 0, 0, 0, 0)
        if mask is not None:
            kind = kernels.BOOLEAN if mask.dtype == torch.bool else kernels.ADDITIVE
            masking = (mask, *(0 if mask.shape[d] == 1 else mask.stride(d) for d in range(4)))
        self._inputs = (*strided(q, 3), *strided(k, 3), *strided(v, 3), *masking, seed)

        widths = q.shape[3], v.shape[3]
        blocks = [block_for(width, 16, limits.MAX_HEAD_SIZE) for width in widths]
        group = q.shape[1] // k.shape[1] if k.shape[1] else 1
        keep_scale = 1 / (1 - dropout_p) if dropout_p < 1 else 0.0
        sizes = (q.shape[1], group, q.shape[2], k.shape[2], *widths)
        self._numbers = (*sizes, float(scale), float(dropout_p), keep_scale)
        tensors = [q, k, v, *others] + ([] if mask is None else [mask])
        self._head_size = max(blocks)
        self._constants = {
            "LOW": tl.bfloat16 if compute_dtype == torch.bfloat16 else tl.float16,
            "INDEX": tl.int32 if all(map(_head_fits_32_bits, tensors)) else tl.int64,
            "KIND": kind.value,
            "CAUSAL": is_causal,
            "DROPS": seed is not None,
            "PADDED": not all(map(compat.known_equal, widths, blocks)),
            "BLOCK_D": blocks[0],
            "BLOCK_V": blocks[1],
        }

    def launch(self, kernel: Any, name: str, tensors: tuple[Any, ...], **constants: Any) -> None:
        split, block = (self._k, "BLOCK_N") if name == flash_configs.KEYS else (self._q, "BLOCK_M")
        if split.numel() == 0:
            return
        batch, heads, length, _ = split.shape
        launch(
            kernel,
            flash_configs.configs(name, self._head_size, gpu.nvidia_shared_memory(split.device)),
            lambda meta: batch * heads * blocks_in(length, meta[block]),
            *self._inputs,
            *tensors,
            *self._numbers,
            **self._constants,
            **constants,
        )


def _head_fits_32_bits(tensor: Tensor) -> bool:
    """Whether offsets within a head fit int32, which saves registers. Its start is always int64."""
    reach = sum((tensor.shape[d] + _MAX_TILE) * tensor.stride(d) for d in (2, 3))
    return bool(reach < 1 << 31)


def _laid_out_like(model: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """Allocate with heads interleaved if those of `model` are, so that merging needs no copy."""
    between_heads, between_rows = (compat.size_hint(model.stride(d)) or 0 for d in (1, 2))
    order = (0, 2, 1, 3) if 0 < between_heads < between_rows else (0, 1, 2, 3)
    return torch.empty_permuted((*model.shape[:3], width), order, dtype=dtype, device=model.device)
