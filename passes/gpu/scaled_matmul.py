"""``amp_fx::scaled_matmul``: a float16 product with more range, and no more bytes.

cuBLAS divides its float32 sum by `HEADROOM` before it rounds, and the kernel that reads the result
multiplies it back. Inductor sees only the second half, because it would move addmm's `alpha` to
after the rounding.
"""

import threading
from typing import Any

import torch
from torch import Tensor

from amp_fx.passes.gpu import wide_matmul
from amp_fx.passes.gpu.wide_matmul import matrices

# Results reach 2.1e6. Those under 2e-3 become subnormal, with an error of up to 1e-6.
HEADROOM = 32
_LOCK = threading.Lock()


def _shrunk(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """``a @ b / HEADROOM + bias``, for matrices or batches of them."""
    if not wide_matmul.has_kernel(a, b):
        product = a.float() @ b.float() / HEADROOM
        return (product if bias is None else product + bias).to(a.dtype).contiguous()
    # cuBLAS may split a long sum, and store the parts in float16 before it scales them.
    with _LOCK:
        settings = torch.backends.cuda.matmul
        if rounds_parts := settings.allow_fp16_reduced_precision_reduction:
            settings.allow_fp16_reduced_precision_reduction = False
        try:
            return _by_cublas(a, b, bias)
        finally:
            if rounds_parts:
                settings.allow_fp16_reduced_precision_reduction = True


def _by_cublas(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None:
        return torch.addmm(bias, a, b, alpha=1 / HEADROOM)
    result = _shrunk_fake(a, b, bias)
    return (result.addmm_ if a.dim() == 2 else result.baddbmm_)(a, b, beta=0, alpha=1 / HEADROOM)


def _shrunk_fake(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[-1]))


class _Scaled(torch.autograd.Function):
    """Backward is that of a plain 16-bit product, so no gradient is scaled."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        wants_a, wants_b, _ = ctx.needs_input_grad
        ctx.save_for_backward(a if wants_b else None, b if wants_a else None)
        ctx.half, ctx.is_turned = a.dtype, b.stride(-1) != 1
        small = None if bias is None else (bias / HEADROOM).to(a.dtype)
        return torch.ops.amp_fx.shrunk_matmul(a, b, small).float() * HEADROOM

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), gradient = ctx.saved_tensors, gradients[0].to(ctx.half)
        of_b = None if a is None else (gradient.mT @ a).mT if ctx.is_turned else a.mT @ gradient
        of_bias = gradient.sum(0, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        return None if b is None else gradient @ b.mT, of_b, of_bias


def product(left: Tensor, right: Tensor, transposed: bool, _: str, bias: Tensor | None) -> Tensor:
    """As `wide_matmul.product`, plus a float32 `bias` for each column of one matrix."""
    batched = right.dim() > 2
    a, b = matrices(left, batched), matrices(right.mT if transposed else right, batched)
    return _Scaled.apply(a, b, bias).view(wide_matmul.result_shape(left, right, transposed))


_LIBRARY = torch.library.Library("amp_fx", "FRAGMENT")
_LIBRARY.define(
    "shrunk_matmul(Tensor a, Tensor b, Tensor? bias) -> Tensor", tags=(torch.Tag.flexible_layout,)
)
_LIBRARY.impl("shrunk_matmul", _shrunk, "CompositeExplicitAutograd")
torch.library.register_fake("amp_fx::shrunk_matmul", _shrunk_fake, lib=_LIBRARY)
_LIBRARY.define(
    "scaled_matmul(Tensor left, Tensor right, bool transposed, str source, Tensor? bias) -> Tensor"
)
_LIBRARY.impl("scaled_matmul", product, "CompositeImplicitAutograd")
OP = torch.ops.amp_fx.scaled_matmul.default
