"""``amp_fx::fp8_linear``: linear layers that share an input, with all three products in fp8.

With ``x = s * X`` and ``weight = t * W``, where each row has its own scale, and the gradient ``g``:

    result             = s * (X @ W.T) * t.T
    gradient of x      = (g * t.T) @ W        rounded with a scale for each row of g
    gradient of weight = (g * s).T @ X        rounded with a scale for each column of g

The scales that lie along a summed dimension move into the gradient. So backward needs only X and W,
which are rounded once and kept in 8 bits. The gradients of siblings stand side by side, and one
product gives the input's.

``amp_fx::fp8_fused_linear`` is the same with our Triton kernels, which also take in a norm before
the layers, and a gated activation with one more layer after them.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from amp_fx.compat import gpu
from amp_fx.passes.gpu import row_scales
from amp_fx.passes.gpu.row_scales import Rounded
from amp_fx.triton_kernels import ops

FP8 = torch.float8_e4m3fn
MULTIPLE = 16  # of every size but the rows of the left operand


@dataclasses.dataclass(frozen=True)
class _Settings:
    dtype: torch.dtype  # of the results
    has_triton: bool = False
    activation: str | None = None  # the results are two halves, and one gates the other
    gate: int = 0  # which half


def _product(
    left: Rounded,
    right: Rounded,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    *,
    is_forward: bool = False,
) -> Tensor:
    """``left @ right.T + bias``. A gradient's long sum does not take the fast accumulator."""
    is_wide = dtype == torch.float32
    written = torch.bfloat16 if is_wide and not gpu.fp8_writes_float32(left.values) else dtype
    inside = None if bias is None or is_wide else bias.to(dtype).contiguous()
    result = gpu.scaled_mm(
        left.values, right.values.T, left.scales, right.scales.T, inside, written, is_forward
    ).to(dtype)
    return result + bias if is_wide and bias is not None else result


def _turned(parts: Sequence[Tensor]) -> Rounded:
    """The transpose of fp8 matrices, one under the other. Tensor cores read only along the sum."""
    # Through bfloat16, which is exact, because not every backend pads fp8.
    turned = [row_scales.padded(part.bfloat16(), MULTIPLE).T.to(FP8) for part in parts]
    values = torch.cat(turned, 1) if len(turned) > 1 else turned[0].contiguous()
    return Rounded(values, values.new_ones(values.shape[0], 1, dtype=torch.float32))


def _rounded_gradients(
    parts: Sequence[Tensor], of_weights: Tensor | None, of_x: Tensor | None, settings: _Settings
) -> tuple[Any, Any]:
    """The gradients side by side: by rows times `of_weights`, and by columns times `of_x`."""
    if settings.has_triton:
        rows = row_scales.padded_size(parts[0].shape[0], MULTIPLE)
        both = ops.home_of("fp8").round_gradients(
            list(parts), of_weights, of_x, rows, settings.activation, settings.gate
        )
        return Rounded(*both[:2]), Rounded(*both[2:])
    whole, by_rows, by_columns = torch.cat(list(parts), 1), None, None
    if of_weights is not None:
        by_rows = row_scales.rounded(whole * of_weights.T, FP8)
    if of_x is not None:
        by_columns = row_scales.rounded(row_scales.padded(whole * of_x, MULTIPLE).T, FP8)
    return by_rows, by_columns


class _Layers(torch.autograd.Function):
    """`x` is there for its gradient, and `values` and `scales` are what is multiplied."""

    @staticmethod
    def forward(
        ctx: Any, settings: _Settings, x: Tensor, values: Tensor, scales: Tensor, *parameters: Any
    ) -> tuple[Tensor, ...]:
        weights = [row_scales.rounded(weight, FP8) for weight in parameters[::2]]
        results = [
            _product(Rounded(values, scales), weight, settings.dtype, bias, is_forward=True)
            for weight, bias in zip(weights, parameters[1::2], strict=True)
        ]
        halves: Sequence[Any] = (None, None)
        if settings.activation:
            halves = results if len(results) == 2 else results[0].chunk(2, 1)
            gate, other = halves[settings.gate], halves[1 - settings.gate]
            kernels = ops.home_of("fp8")
            gated = kernels.round_gated(gate, other, settings.activation)
            ctx.mark_non_differentiable(*gated)
            results, halves = [kernels.stand_in(gated[0], settings.dtype), *gated], (gate, other)
        ctx.set_materialize_grads(False)
        ctx.settings, ctx.rows = settings, values.shape[0]
        ctx.weights = [(w.shape[0], w.dtype, w.stride(1) != 1) for w in parameters[::2]]
        ctx.save_for_backward(
            *halves,
            *((values, scales) if any(ctx.needs_input_grad[4::2]) else (None, None)),
            *(itertools.chain(*weights) if ctx.needs_input_grad[1] else ()),
        )
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        gate, other, values, scales, *weights = ctx.saved_tensors
        settings, wanted = ctx.settings, ctx.needs_input_grad[4:]
        given = next((gradient for gradient in gradients if gradient is not None), None)
        if given is None:
            return (None,) * len(ctx.needs_input_grad)
        if settings.activation:
            parts, gradients = [given, gate, other], (given,) * len(ctx.weights)
        else:
            parts = [
                given.new_zeros(ctx.rows, width) if gradient is None else gradient
                for gradient, (width, *_) in zip(gradients, ctx.weights, strict=True)
            ]
        of_weights = torch.cat(weights[1::2]) if weights else None
        by_rows, by_columns = _rounded_gradients(parts, of_weights, scales, settings)
        of_x = _product(by_rows, _turned(weights[::2]), settings.dtype) if weights else None
        turned = None if values is None else _turned([values])
        of_parameters, start = list[Tensor | None]([None] * len(wanted)), 0
        for index, (width, dtype, is_turned) in enumerate(ctx.weights):
            if gradients[index] is not None and turned is not None and wanted[2 * index]:
                own = Rounded(*(each[start : start + width] for each in by_columns))
                of_parameters[2 * index] = (
                    _product(turned, own, dtype).T if is_turned else _product(own, turned, dtype)
                )
            if gradients[index] is not None and wanted[2 * index + 1]:
                of_parameters[2 * index + 1] = gradients[index].sum(0, dtype=torch.float32)
            start += width
        return None, of_x, None, None, *of_parameters


def _layers(
    settings: _Settings, x: Sequence[Tensor], weights: list[Tensor], biases: list[Tensor | None]
) -> Any:
    parameters = itertools.chain(*zip(weights, biases, strict=True))
    return _Layers.apply(settings, *x, *parameters)


def _with_rounded(x: Tensor) -> tuple[Tensor, ...]:
    return x, *row_scales.rounded(x.detach(), FP8)


def _shaped(results: Sequence[Tensor], x: Tensor) -> list[Tensor]:
    return [result.view(*x.shape[:-1], result.shape[1]) for result in results]


def linear(
    x: Tensor, weights: list[Tensor], biases: list[Tensor | None], dtype: torch.dtype, source: str
) -> list[Tensor]:
    """``F.linear(x, weight, bias)`` in `dtype`, for each weight and bias."""
    rows = _with_rounded(x.reshape(-1, weights[0].shape[1]))
    return _shaped(_layers(_Settings(dtype), rows, weights, biases), x)


def fused_linear(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    dtype: torch.dtype,
    source: str,
    norm: str | None = None,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 0.0,
    activation: str | None = None,
    gate: int = 0,
) -> list[Tensor]:
    """As `linear`, for up to three layers.

    With a `norm`, they read that of ``x + residual``, and the sum is one more result. With an
    `activation`, the results of all but the last layer form two halves. The activation of half
    number `gate`, times the other half, goes through the last layer, whose result is returned.
    """
    width, settings, total = weights[0].shape[1], _Settings(dtype, has_triton=True), []
    if norm is None:
        rows = _with_rounded(x.reshape(-1, width))
    else:
        summands = (each if each is None else each.reshape(-1, width) for each in (x, residual))
        *rows, summed = ops.home_of("fp8").round_normalized(  # type: ignore[assignment]
            *summands, norm_weight, norm_bias, eps, norm == "layer_norm", dtype
        )
        total = [] if residual is None else [summed]
    if activation is not None:
        gated = dataclasses.replace(settings, activation=activation, gate=gate)
        rows = _layers(gated, rows, weights[:-1], biases[:-1])
        weights, biases = weights[-1:], biases[-1:]
    return _shaped([*_layers(settings, rows, weights, biases), *total], x)


_COMMON = "Tensor x, Tensor[] weights, Tensor?[] biases, ScalarType dtype, str source"
_LIBRARY = torch.library.Library("amp_fx", "FRAGMENT")
_LIBRARY.define(f"fp8_linear({_COMMON}) -> Tensor[]")
_LIBRARY.impl("fp8_linear", linear, "CompositeImplicitAutograd")
_LIBRARY.define(
    f"fp8_fused_linear({_COMMON}, str? norm=None, Tensor? residual=None, Tensor? norm_weight=None, "
    "Tensor? norm_bias=None, float eps=0.0, str? activation=None, int gate=0) -> Tensor[]"
)
_LIBRARY.impl("fp8_fused_linear", fused_linear, "CompositeImplicitAutograd")
OP, FUSED_OP = torch.ops.amp_fx.fp8_linear.default, torch.ops.amp_fx.fp8_fused_linear.default
