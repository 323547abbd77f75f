"""Launches of the kernels that quantize a norm, a gated activation or gradients to fp8.

``amp_fx::fp8_fused_linear`` calls them. Each matrix is [row, column], and its row-wise scales are a
float32 column. ``custom_ops/fp8_quantize.py`` has the same functions in plain ops.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.library import triton_op

from amp_fx.compat import gpu
from amp_fx.triton_kernels import fp8_kernels as kernels
from amp_fx.triton_kernels import limits, norms
from amp_fx.triton_kernels.launching import (
    Config,
    blocks_in,
    launch,
    strided,
    with_adjacent_columns,
)

FP8 = torch.float8_e4m3fn
_MAX_BLOCK = 16384
_TILE = 64  # rows and columns of a gradient, which is stored both ways
_TRANSPOSE_TILE = 128


class _Normalized(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        *arguments, dtype = inputs
        values, total, _, _, scales = results = norms.forward(*arguments, FP8)
        norms.save(ctx, inputs, results)
        ctx.mark_non_differentiable(values, scales, *([total] if inputs[1] is None else []))
        return values.new_empty((), dtype=dtype).expand(values.shape), values, scales, total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        return norms.differentiate(ctx, gradients[0], gradients[3])


def quantize_normalized(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centers: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Quantize the norm of ``x + residual``. Return a placeholder, values, scales and the sum.

    The placeholder has no data. It receives the gradient, in `dtype`.
    """
    rows = [t if t is None else with_adjacent_columns(t) for t in (x, residual)]
    affine = [t if t is None else t.contiguous() for t in (weight, bias)]
    return _Normalized.apply(*rows, *affine, eps, centers, dtype)


def _activation_code(activation: str | None) -> int:
    return 0 if activation is None else 1 + limits.ACTIVATIONS.index(activation)


@triton_op("amp_fx::fp8_round_gated", mutates_args=())
def quantize_gated(gate: Tensor, other: Tensor, activation: str, keeps: bool) -> list[Tensor]:
    """Return values and scales of ``activation(gate) * other``, and if `keeps`, of both inputs."""
    rows, width = gate.shape
    kinds = [(width, FP8), (1, torch.float32)] * (3 if keeps else 1)
    results = [gate.new_empty(rows, columns, dtype=dtype) for columns, dtype in kinds]
    tile, configs = norms.tiling(width, _MAX_BLOCK)
    if gate.numel() != 0:
        launch(
            kernels.gated_to_fp8,
            configs[:1],
            lambda meta: blocks_in(rows, tile["ROWS"]),
            *(*strided(gate), *strided(other), *[*results, *[None] * 4][:6], rows, width),
            ACTIVATION=_activation_code(activation),
            KEEPS=keeps,
            **tile,
        )
    return results


@triton_op("amp_fx::fp8_turn", mutates_args=())
def transpose(values: Tensor, padded_rows: int) -> Tensor:
    """Transpose a contiguous matrix, padded with rows of zeros. Inductor's kernel is not tiled."""
    rows, width = values.shape
    result, across = values.new_empty(width, padded_rows), blocks_in(int(width), _TRANSPOSE_TILE)
    if padded_rows != 0:
        launch(
            kernels.transpose,
            [Config(warps=8)],
            lambda meta: blocks_in(padded_rows, _TRANSPOSE_TILE) * across,
            *(values, result, rows, padded_rows, width),
            ACROSS=across,
            BLOCK=_TRANSPOSE_TILE,
        )
    return result


@triton_op("amp_fx::fp8_round_gradients", mutates_args=())
def quantize_gradients(
    parts: list[Tensor],
    of_weights: Tensor | None,
    of_x: Tensor | None,
    padded_rows: int,
    activation: str | None,
    half: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Quantize ``g * of_weights.T``, and ``(g * of_x).T`` with padded rows, to values and scales.

    `g` is the concatenation of up to three `parts`. With an `activation`, the parts are the
    gradient of `quantize_gated` and the inputs that it kept, and `g` is the gradients of those
    inputs, with the gate's in this `half`. The results for an absent factor are empty.
    """
    first, rows = parts[0], parts[0].shape[0]
    widths = [int(part.shape[1]) for part in (parts[:1] if activation else parts)]
    width, across = sum(widths) * (2 if activation else 1), sum(blocks_in(w, _TILE) for w in widths)
    shapes = [(rows, width), (width, padded_rows)]
    shapes = [(0, 0) if by is None else s for by, s in zip((of_weights, of_x), shapes, strict=True)]
    by_rows, by_columns = (first.new_empty(shape, dtype=FP8) for shape in shapes)
    row_scales, column_scales = (first.new_empty(s[0], 1, dtype=torch.float32) for s in shapes)
    results = by_rows, row_scales, by_columns, column_scales
    if rows == 0 or (of_weights is None and of_x is None):
        return results
    amax = first.new_zeros(width + rows, dtype=torch.int32)
    given: list[Any]
    kept_scales: list[Any]
    if activation:
        given, kept_scales = [gpu.realized(first), *parts[1::2]], parts[2::2]
    else:
        given, kept_scales = [*map(gpu.realized, parts), None, None][:3], [None, None]
    factors = (of_weights, of_weights, of_x, of_x)
    written = [None if by is None else result for by, result in zip(factors, results, strict=True)]
    for finds_amax in (True, False):
        launch(
            kernels.gradients_to_fp8,
            [Config(warps=4)],
            lambda meta: blocks_in(padded_rows, _TILE) * across,
            *(each for part in given for each in strided(part)),
            *kept_scales,
            *(rows, padded_rows, of_weights, of_x, amax, *([None] * 4 if finds_amax else written)),
            **dict(zip(("A_WIDTH", "B_WIDTH", "C_WIDTH"), [*widths, 0, 0], strict=False)),
            WIDTH=width,
            ACTIVATION=_activation_code(activation),
            HALF=half,
            FINDS_AMAX=finds_amax,
            FOR_X=of_weights is not None,
            FOR_WEIGHTS=of_x is not None,
            ACROSS=across,
            ROWS=_TILE,
            BLOCK=_TILE,
        )
    return results
