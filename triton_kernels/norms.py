"""Layer norm and RMS norm: the public functions, their ops, their launches and their autograd."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.library import triton_op

from amp_fx.errors import OptionError
from amp_fx.triton_kernels import limits
from amp_fx.triton_kernels import norm_kernels as kernels
from amp_fx.triton_kernels.launching import (
    SOURCE,
    Config,
    block_for,
    blocks_in,
    launch,
    strided,
    with_adjacent_columns,
)

_LOOP_BLOCK = 4096  # for wider rows
_MIN_TILE = 1024  # narrow rows are stacked up to this many elements
_MAX_SHARES = 512  # programs that fill a large GPU, and few partial weight gradients to sum


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """Compute ``F.layer_norm`` in float32, with a residual add before it and a cast after it.

    Tensors are float32, bfloat16 or float16 in any mix, with any strides. Each gradient has its
    input's dtype and is summed in float32. It works eagerly and under ``torch.compile``, and has no
    second derivative.

    Args:
        x: The input. It is normalized over the dimensions of `weight` or `bias`, or else its last.
        weight: The factor, or None.
        bias: The shift, or None.
        eps: What is added to the variance.
        residual: A tensor of the shape of `x` to add to it first.
        out_dtype: The dtype of the output, by default that of what is normalized.

    Returns:
        The output. With `residual` it is a tuple of the output and ``x + residual``, which has the
        dtype that PyTorch's add gives it.

    Raises:
        OptionError: The kernel does not support an argument.
    """
    return _checked("layer_norm", x, weight, bias, eps, residual, out_dtype)


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float | None,
    *,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """Compute ``F.rms_norm`` in float32, with a residual add before it and a cast after it.

    It takes the same dtypes and strides as `layer_norm`.

    Args:
        x: The input. It is normalized over the dimensions of `weight`, or else its last.
        weight: The factor, or None.
        eps: What is added to the mean square. None stands for float32's epsilon.
        residual: A tensor of the shape of `x` to add to it first.
        out_dtype: The dtype of the output, by default that of what is normalized.

    Returns:
        The output. With `residual` it is a tuple of the output and ``x + residual``, which has the
        dtype that PyTorch's add gives it.

    Raises:
        OptionError: The kernel does not support an argument.
    """
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _checked("rms_norm", x, weight, None, eps, residual, out_dtype)


def _checked(
    name: str,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Any:
    if reason := limits.norm(x, weight, bias, eps, residual, out_dtype):
        raise OptionError(f"{name}: {reason}.")
    dims = max([1] + [t.dim() for t in (weight, bias) if t is not None])
    op = torch.ops.amp_fx.layer_norm if name == "layer_norm" else torch.ops.amp_fx.rms_norm
    results = op(x, residual, weight, bias, dims, eps, out_dtype, SOURCE)
    return results[0] if residual is None else (results[0], results[1])


def _in_two_dimensions(
    centers: bool,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    dims: int,
    eps: float,
    out_dtype: torch.dtype | None,
    source: str,
) -> list[Tensor]:
    shape = math.prod(x.shape[:-dims]), math.prod(x.shape[-dims:])
    rows = [t if t is None else with_adjacent_columns(t.reshape(shape)) for t in (x, residual)]
    affine = [t if t is None else t.flatten().contiguous() for t in (weight, bias)]
    results = forward(*rows, *affine, eps, centers, out_dtype)
    return [t.view(x.shape) for t in results[: 1 if residual is None else 2]]


BODIES = {  # of the ops in ops.py
    "layer_norm": functools.partial(_in_two_dimensions, True),
    "rms_norm": functools.partial(_in_two_dimensions, False),
}


def tiling(width: int, max_block: int) -> tuple[dict[str, Any], list[Config]]:
    """Return the block that a program works on, and the configs to autotune, the default first."""
    whole = bool(width <= max_block)
    block = block_for(width, 16, max_block) if whole else _LOOP_BLOCK
    rows = max(1, _MIN_TILE // block)
    warps = min(16, rows * block // 256)
    return {"FULL": whole, "ROWS": rows, "BLOCK": block}, [Config(warps), Config(warps // 2)]


@triton_op("amp_fx::norm_forward", mutates_args=())
def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centers: bool,
    out_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the output, the sum, and each row's mean, reciprocal deviation and scale.

    An absent one is empty. Only an fp8 output has scales, and its rows must fit one block.
    """
    (rows, width), adds, quantizes = x.shape, residual is not None, out_dtype == torch.float8_e4m3fn
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    out = x.new_empty(x.shape, dtype=out_dtype or dtype)
    total = x.new_empty(x.shape if adds else (0,), dtype=dtype)
    mean = x.new_empty(rows if centers else 0, dtype=torch.float32)
    rstd = x.new_empty(rows, dtype=torch.float32)
    scales = x.new_empty(rows if quantizes else 0, 1, dtype=torch.float32)
    if x.numel() != 0:
        tile, configs = tiling(width, limits.MAX_SINGLE_BLOCK_NORM)
        launch(
            kernels.norm_forward,
            configs,
            lambda meta: blocks_in(rows, tile["ROWS"]),
            *(*strided(x), *strided(residual), weight, bias),
            *(out, total if adds else None, mean if centers else None, rstd),
            *(scales if quantizes else None, rows, width, eps),
            CENTERS=centers,
            ADDS=adds,
            SCALES=weight is not None,
            SHIFTS=bias is not None,
            QUANTIZES=quantizes,
            **tile,
        )
    return out, total, mean, rstd, scales


@triton_op("amp_fx::norm_backward", mutates_args=())
def _backward(
    grad: Tensor,
    sum_grad: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    dtype: torch.dtype,
    copy_dtype: torch.dtype | None,
    for_weight: bool,
    for_bias: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the input's gradient in one or two dtypes, and those of weight and bias in float32."""
    rows, width = x.shape
    tile, configs = tiling(width, limits.MAX_SINGLE_BLOCK_NORM)
    shares: Any = torch.sym_min(blocks_in(rows, tile["ROWS"]), _MAX_SHARES)
    dx = x.new_empty(x.shape, dtype=dtype)
    copy = x.new_empty(x.shape if copy_dtype else (0,), dtype=copy_dtype)
    dweight, dbias = (rstd.new_empty(shares, width if on else 0) for on in (for_weight, for_bias))
    if x.numel() != 0:
        inputs = (*strided(x), *strided(with_adjacent_columns(grad)))
        flags = {"CENTERS": mean is not None, "SCALES": weight is not None}
        sums = None if tile["FULL"] else rstd.new_empty(rows, 2)
        if sums is not None:
            launch(
                kernels.norm_backward_sums,
                configs,
                lambda meta: rows,
                *(*inputs, weight, mean, rstd, sums, rows, width),
                BLOCK=tile["BLOCK"],
                **flags,
            )
        launch(
            kernels.norm_backward,
            configs,
            lambda meta: shares * (1 if tile["FULL"] else blocks_in(width, tile["BLOCK"])),
            *inputs,
            *strided(None if sum_grad is None else with_adjacent_columns(sum_grad)),
            *(weight, mean, rstd, sums, dx, copy if copy_dtype else None),
            *(dweight if for_weight else None, dbias if for_bias else None, rows, width, shares),
            ADDS=sum_grad is not None,
            COPIES=copy_dtype is not None,
            SUMS_WEIGHT=for_weight,
            SUMS_BIAS=for_bias,
            **flags,
            **tile,
        )
    return dx, copy, dweight.sum(0), dbias.sum(0)


def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (x, residual, weight, _, _, centers, _), (_, total, mean, rstd, scales) = inputs, output
    ctx.mark_non_differentiable(mean, rstd, scales, *([total] if residual is None else []))
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x if residual is None else total, weight, mean if centers else None, rstd)
    ctx.dtypes = [None if t is None else t.dtype for t in (x, residual)]


def differentiate(
    ctx: Any, grad: Tensor | None, sum_grad: Tensor | None, *_: Any
) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    wanted = [dtype if on else None for dtype, on in zip(ctx.dtypes, needs[:2], strict=True)]
    if grad is None:  # only the sum was used
        return *(sum_grad if dtype else None for dtype in wanted), *[None] * 5
    dtype = wanted[0] or wanted[1] or ctx.dtypes[0]
    copy_dtype = None if wanted[1] == dtype else wanted[1]
    dx, copy, dweight, dbias = _backward(
        grad, sum_grad, *ctx.saved_tensors, dtype, copy_dtype, needs[2], needs[3]
    )
    grads = (dx, copy if copy_dtype else dx, dweight, dbias)
    return *(g if on else None for g, on in zip(grads, needs[:4], strict=True)), None, None, None


forward.register_autograd(differentiate, setup_context=save)
