"""``amp_fx::gpu_int8_linear``: linear layers that share an input, on int8 tensor cores.

Both operands are rotated by a Hadamard matrix, in blocks along K. That leaves the result as it is
and spreads outliers, which int8's uniform steps could not represent. The input's gradient is
computed the same way. The weights' gradients sum over rows, and stay in 16 bits.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from amp_fx.compat import gpu
from amp_fx.custom_ops.quantize import Quantized, pad_rows, quantize_rows

MAX_K = (2**31 - 1) // 127**2
ROTATION = 64
_ROWS = 32  # cuBLAS needs more than 16


def _hadamard_matrix(size: int, device: torch.device) -> Tensor:
    """A Hadamard matrix scaled by 1 / `size`, so that the rotation cannot overflow.

    It is a constant, because freezing folds nothing that is made from an ``arange``.
    """
    rows = [[(-1) ** (i & j).bit_count() / size for j in range(size)] for i in range(size)]
    return torch.tensor(rows, dtype=torch.bfloat16, device=device)


_cached_hadamard_matrix = functools.cache(_hadamard_matrix)


def _quantize(matrix: Tensor, hadamard: Tensor) -> Quantized:
    blocks = matrix.bfloat16().reshape(-1, len(hadamard)) @ hadamard
    return quantize_rows(blocks.view(matrix.shape), torch.int8)


def _rotation_for(matrix: Tensor) -> Tensor:
    block = math.gcd(int(matrix.shape[1]), ROTATION)
    is_real = gpu.is_real(matrix)
    return (_cached_hadamard_matrix if is_real else _hadamard_matrix)(block, matrix.device)


def quantize(weight: Tensor) -> Quantized:
    """Rotate and quantize a weight, as the op does on each call unless it is given scales."""
    return _quantize(weight, _rotation_for(weight))


def _matmuls(x: Tensor, weights: Sequence[Tensor], scales: Sequence[Tensor] = ()) -> list[Tensor]:
    """``x @ weight.T`` for each weight, in float32. With `scales`, the weights are quantized."""
    rows, hadamard = x.shape[0], _rotation_for(x)
    with torch.autocast(x.device.type, enabled=False):
        left = _quantize(pad_rows(x, _ROWS), hadamard)
        rights = [*map(Quantized, weights, scales)] or [_quantize(w, hadamard) for w in weights]
    return [
        gpu.int_mm(left.values, values.T)[:rows] * (own.T * len(hadamard)) * left.scales[:rows]
        for values, own in rights
    ]


def _with_biases(results: Sequence[Tensor], biases: Any, dtype: torch.dtype) -> tuple[Tensor, ...]:
    pairs = zip(results, biases, strict=True)
    return tuple((y if bias is None else y + bias).to(dtype) for y, bias in pairs)


class _Layers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        weights, biases = parameters[::2], parameters[1::2]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if any(ctx.needs_input_grad[2::2]) else None, *weights)
        return _with_biases(_matmuls(x, weights), biases, dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, *weights), wanted = ctx.saved_tensors, iter(ctx.needs_input_grad[2:])
        of_x, of_parameters = None, list[Tensor | None]()
        for gradient, weight in zip(gradients, weights, strict=True):
            wants_weight, wants_bias = next(wanted), next(wanted)
            if gradient is None:
                of_parameters += [None, None]
                continue
            if ctx.needs_input_grad[1]:
                (part,) = _matmuls(gradient, [weight.T])
                of_x = part if of_x is None else of_x + part
            of_parameters += [
                gradient.T @ x.to(gradient.dtype) if wants_weight else None,
                gradient.sum(0, dtype=torch.float32) if wants_bias else None,
            ]
        return None, of_x, *of_parameters


def linear(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    dtype: torch.dtype,
    source: str,
    weight_scales: list[Tensor] | None = None,
) -> list[Tensor]:
    """``F.linear(x, weight, bias)`` in `dtype`, for each weight and bias.

    With `weight_scales`, the weights are results of `quantize`, and there is no gradient.
    """
    rows = x.reshape(-1, weights[0].shape[1])
    if weight_scales:
        results = _with_biases(_matmuls(rows, weights, weight_scales), biases, dtype)
    else:
        parameters = (each for pair in zip(weights, biases, strict=True) for each in pair)
        results = _Layers.apply(dtype, rows, *parameters)
    return [result.view(*x.shape[:-1], result.shape[1]) for result in results]


_LIBRARY = torch.library.Library("amp_fx", "FRAGMENT")
_LIBRARY.define(
    "gpu_int8_linear(Tensor x, Tensor[] weights, Tensor?[] biases, ScalarType dtype, str source, "
    "Tensor[]? weight_scales=None) -> Tensor[]"
)
_LIBRARY.impl("gpu_int8_linear", linear, "CompositeImplicitAutograd")
OP = torch.ops.amp_fx.gpu_int8_linear.default
