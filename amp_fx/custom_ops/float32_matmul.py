"""``amp_fx::wide_matmul``: a matmul of two 16-bit operands whose result is float32.

``torch.mm(..., out_dtype=torch.float32)`` runs on tensor cores, but has no derivative and no CPU
kernel (2.11 to 2.14). Inductor must not see it either: where a size is 1, its decompositions of mm
and bmm ignore `out_dtype` and round the result. So it runs inside an op of our own.
"""

import functools
from typing import Any

import torch
from torch import Tensor


@functools.cache
def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def has_kernel(left: Tensor, right: Tensor) -> bool:
    """Whether ``torch.mm`` accepts `out_dtype` for these operands."""
    if not left.is_cuda or torch.version.hip or not (left.numel() and right.numel()):
        return False
    if left.dtype == torch.bfloat16:
        return _capability(left.device) >= (8, 0)
    accumulates_in_fp16 = torch.backends.cuda.matmul.allow_fp16_accumulation
    return _capability(left.device) >= (7, 0) and not accumulates_in_fp16


def matrices(tensor: Tensor, batched: bool) -> Tensor:
    """Flatten the leading dimensions into the rows, or into one batch dimension."""
    return tensor.flatten(0, -3) if batched else torch.atleast_2d(tensor).flatten(0, -2)


def result_shape(left: Tensor, right: Tensor, transposed: bool) -> tuple[int, ...]:
    return (*left.shape[:-1], right.shape[-2 if transposed else -1])


def matmul(left: Tensor, right: Tensor, transposed: bool, source: str) -> Tensor:
    """`right` is one matrix or has the batch of `left`. A linear layer's weight is `transposed`.

    `source` is a hash of this code, because AOTAutograd's cache key leaves out the backward.
    """
    batched = right.dim() > 2
    a, b = matrices(left, batched), matrices(right.mT if transposed else right, batched)
    multiply: Any = torch.bmm if batched else torch.mm
    if has_kernel(a, b):
        result = multiply(a, b, out_dtype=torch.float32)
    else:
        result = multiply(a.float(), b.float())
    return result.contiguous().view(result_shape(left, right, transposed))


def _fake(left: Tensor, right: Tensor, transposed: bool, source: str) -> Tensor:
    return left.new_empty(result_shape(left, right, transposed), dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    left, right, ctx.transposed, _ = inputs
    ctx.half, ctx.batched = left.dtype, right.dim() > 2
    wants_left, wants_right = ctx.needs_input_grad[:2]
    ctx.save_for_backward(left if wants_right else None, right if wants_left else None)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Two 16-bit matmuls, the same as for the `low` role."""
    left, right = ctx.saved_tensors
    gradient = gradient.to(ctx.half)
    of_left = of_right = None
    if right is not None:
        of_left = gradient @ (right if ctx.transposed else right.mT)
    if left is not None:
        if not ctx.batched:
            left, gradient = matrices(left, False), matrices(gradient, False)
        of_right = gradient.mT @ left if ctx.transposed else left.mT @ gradient
    return of_left, of_right, None, None


# Not torch.library.custom_op, whose wrappers cost several microseconds more in each call.
_LIBRARY = torch.library.Library("amp_fx", "FRAGMENT")
_LIBRARY.define("wide_matmul(Tensor left, Tensor right, bool transposed, str source) -> Tensor")
_LIBRARY.impl("wide_matmul", matmul, "CompositeExplicitAutograd")
torch.library.register_fake("amp_fx::wide_matmul", _fake, lib=_LIBRARY)
torch.library.register_autograd("amp_fx::wide_matmul", _backward, setup_context=_save, lib=_LIBRARY)
OP = torch.ops.amp_fx.wide_matmul.default
