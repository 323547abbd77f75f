"""``amp_fx::wide_matmul``: the product of two 16-bit operands, as float32 and never rounded.

``torch.mm(..., out_dtype=torch.float32)`` runs on tensor cores, but has no derivative and no CPU
kernel (2.11 to 2.14). Inductor must not see it either: where a size is 1, its decompositions of mm
and bmm ignore `out_dtype` and round the result. So it runs inside an op of our own.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from amp_fx import compat
from amp_fx.passes.context import Context
from amp_fx.passes.graph import examples, matmuls, strides
from amp_fx.passes.graph.nodes import NodeInfo

_RUN_CUSTOM_OPS = ("inductor", "eager", "aot_eager", "cudagraphs")  # prefixes of backends' names


def fits(info: NodeInfo) -> bool:
    """Whether the op can stand for this node."""
    found = matmuls.operands(info)
    if found is None or not info.results:
        return False
    values = [examples.value_of(node) for node in found if node is not None]
    if not all(map(compat.is_plain, (*values, *info.results))):
        return False
    left, right, result = *values[:2], info.results[0]
    same_batch = left.dim() == right.dim() > 2 and all(
        map(compat.known_equal, left.shape[:-2], right.shape[:-2])
    )
    if info.op == "matmul" and examples.OURS in info.node.meta:
        same_batch = False  # a symbolic_trace graph may yet be called with sizes that broadcast
    contiguous = strides.dense_order(result) == list(range(result.dim()))
    return contiguous and (right.dim() == 2 or same_batch)


def serves(info: NodeInfo, dtype: torch.dtype | None, context: Context) -> bool:
    """Whether this node runs as the op, on tensor cores, when its role is `low_inputs`."""
    if info.device is None or why_no_op(info.device, context):
        return False
    return dtype in context.target(info.device).fast_dtypes() and fits(info)


def why_no_op(device: torch.device, context: Context) -> str | None:
    """Why no op of ours that calls cuBLAS can run here. CPU tensors may stand in for the card's."""
    target, inner = context.target(device), context.options.inner
    if target.device != "cuda" or not (target.arch or "sm").startswith("sm"):
        return f"its kernels need an NVIDIA card, and the target is {target}"
    if device.type not in ("cuda", "cpu"):
        return f"its kernels do not take {device.type} tensors"
    if not callable(inner) and not inner.startswith(_RUN_CUSTOM_OPS):
        return f"the inner backend {inner} cannot run amp_fx's ops"
    return None


@functools.cache
def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def has_kernel(left: Tensor, right: Tensor) -> bool:
    """PyTorch raises for `out_dtype` in each of the other cases."""
    if not left.is_cuda or torch.version.hip or not (left.numel() and right.numel()):
        return False
    if left.dtype == torch.bfloat16:
        return _capability(left.device) >= (8, 0)
    accumulates_in_fp16 = torch.backends.cuda.matmul.allow_fp16_accumulation
    return _capability(left.device) >= (7, 0) and not accumulates_in_fp16


def matrices(tensor: Tensor, batched: bool) -> Tensor:
    """One matrix with all the rows, or one batch with all the matrices."""
    return tensor.flatten(0, -3) if batched else torch.atleast_2d(tensor).flatten(0, -2)


def result_shape(left: Tensor, right: Tensor, transposed: bool) -> tuple[int, ...]:
    return (*left.shape[:-1], right.shape[-2 if transposed else -1])


def product(left: Tensor, right: Tensor, transposed: bool, source: str) -> Tensor:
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
_LIBRARY.impl("wide_matmul", product, "CompositeExplicitAutograd")
torch.library.register_fake("amp_fx::wide_matmul", _fake, lib=_LIBRARY)
torch.library.register_autograd("amp_fx::wide_matmul", _backward, setup_context=_save, lib=_LIBRARY)
OP = torch.ops.amp_fx.wide_matmul.default
