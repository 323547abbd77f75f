"""``amp_fx::fp8_linear``: linear layers that share an input, with all three matmuls in fp8.

With ``x = s * X`` and ``weight = t * W``, where each row has its own scale, and the gradient ``g``:

    result             = s * (X @ W.T) * t.T
    gradient of x      = (g * t.T) @ W        quantized with a scale for each row of g
    gradient of weight = (g * s).T @ X        quantized with a scale for each column of g

The scales that lie along K move into the gradient. So backward needs only X and W, which are
quantized once and saved in 8 bits. The layers' gradients are concatenated, so that one matmul gives
the input's gradient.

``amp_fx::fp8_fused_linear`` gives the same values with our Triton kernels, and can fuse a norm.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from amp_fx import compat
from amp_fx.compat import gpu
from amp_fx.custom_ops import float32_matmul, fp8_quantize
from amp_fx.custom_ops.fp8_quantize import FP8, MULTIPLE, Quantizer
from amp_fx.custom_ops.quantize import Quantized, padded_size, quantize_rows
from amp_fx.triton_kernels import ops

# Up to here the row-wise kernel is no faster than bfloat16 on an H200, and the tensor-wise one
# takes 0.6 of that time. So the scales are applied afterwards, where Inductor fuses them.
FEW_ROWS = 16


@dataclasses.dataclass(frozen=True)
class _Settings:
    dtype: torch.dtype  # of the results
    quantizer: Any  # a `Quantizer`, or the module of Triton kernels with the same functions
    trains: bool
    from_kernel: bool = False  # a Triton kernel quantized the input, so Inductor cannot redo it
    activation: str | None = None  # the results are two halves, and one gates the other
    half: int = 0  # the gate's
    weight_scales: Sequence[Tensor] = ()  # if there are any, the weights are quantized already


def _matmul(
    left: Quantized,
    right: Quantized,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    *,
    is_forward: bool = False,
) -> Tensor:
    """``left @ right.T + bias``. Only forward uses fast accumulation: a gradient's K is long."""
    if left.values.dtype != FP8:  # cuBLAS needs an e4m3 operand, and bfloat16 holds any fp8 exactly
        sums = float32_matmul.OP(left.values.bfloat16(), right.values.bfloat16(), True, "")
    elif is_forward and (compat.size_hint(left.values.shape[0]) or 0) <= FEW_ROWS:
        one = left.scales.new_ones(())
        sums = gpu.scaled_mm(left.values, right.values.T, one, one, None, torch.float32, True)
    else:
        return _rowwise_matmul(left, right, dtype, bias, is_forward)
    result = sums * right.scales.T * left.scales
    return (result if bias is None else result + bias).to(dtype)


def _rowwise_matmul(
    left: Quantized, right: Quantized, dtype: torch.dtype, bias: Tensor | None, use_fast_accum: bool
) -> Tensor:
    is_float32, written = dtype == torch.float32, dtype
    if is_float32 and not gpu.fp8_writes_float32(left.values):
        written = torch.bfloat16
    # Before torch 2.14, CUTLASS gets a float16 result wrong without a bias (pytorch#187569).
    if dtype == torch.float16 and bias is None and compat.TORCH_VERSION < (2, 14):
        written = torch.bfloat16
    inside = None if bias is None or is_float32 else bias.to(dtype).contiguous()
    result = gpu.scaled_mm(
        left.values, right.values.T, left.scales, right.scales.T, inside, written, use_fast_accum
    ).to(dtype)
    return result + bias if is_float32 and bias is not None else result


def _unscaled(values: Tensor) -> Quantized:
    ones = gpu.realized(values.new_ones(1, values.shape[0], dtype=torch.float32))
    return Quantized(values, ones.T)


class _Layers(torch.autograd.Function):
    """Multiplies the quantized input, `values` and `scales`. `x` only receives the gradient.

    With an activation, it returns those three for the next layer, and that `x` has no data.
    """

    @staticmethod
    def forward(
        ctx: Any, settings: _Settings, x: Tensor, values: Tensor, scales: Tensor, *parameters: Any
    ) -> tuple[Tensor, ...]:
        weights = [*map(Quantized, parameters[::2], settings.weight_scales)]
        weights = weights or [quantize_rows(weight, values.dtype) for weight in parameters[::2]]
        results = [
            _matmul(Quantized(values, scales), weight, settings.dtype, bias, is_forward=True)
            for weight, bias in zip(weights, parameters[1::2], strict=True)
        ]
        gate_inputs = []
        if settings.activation:
            halves = results if len(results) == 2 else results[0].chunk(2, 1)
            gate, other = halves[settings.half], halves[1 - settings.half]
            saves = settings.trains and any(ctx.needs_input_grad)
            made = settings.quantizer.quantize_gated(gate, other, settings.activation, saves)
            stand_in = gate.new_empty(()).expand(gate.shape)
            results, gate_inputs = [stand_in, *made[:2]], made[2:]
            ctx.mark_non_differentiable(*results[1:])
        ctx.set_materialize_grads(False)
        ctx.settings, ctx.rows, ctx.gate_inputs = settings, values.shape[0], len(gate_inputs)
        ctx.weights = [(w.shape[0], w.dtype, w.stride(1) != 1) for w in parameters[::2]]
        ctx.save_for_backward(
            *gate_inputs,
            *((values, scales) if any(ctx.needs_input_grad[4::2]) else (None, None)),
            *(itertools.chain(*weights) if ctx.needs_input_grad[1] else ()),
        )
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        settings, wanted, saved = ctx.settings, ctx.needs_input_grad[4:], ctx.saved_tensors
        values, scales, *weights = saved[ctx.gate_inputs :]
        given = next((gradient for gradient in gradients if gradient is not None), None)
        if given is None:
            return (None,) * len(ctx.needs_input_grad)
        if settings.activation:
            parts, gradients = [given, *saved[: ctx.gate_inputs]], (given,) * len(ctx.weights)
        else:
            parts = [
                given.new_zeros(ctx.rows, width) if gradient is None else gradient
                for gradient, (width, *_) in zip(gradients, ctx.weights, strict=True)
            ]
        rows = padded_size(ctx.rows, MULTIPLE)
        weight_scales = torch.cat(weights[1::2]) if weights else None
        both = settings.quantizer.quantize_gradients(
            parts, weight_scales, scales, rows, settings.activation, settings.half
        )
        # Tensor cores read both operands along K, so each needs a transposed copy.
        of_x = transposed = None
        if weights:
            right = _unscaled(fp8_quantize.transpose(weights[::2]))
            of_x = _matmul(Quantized(*both[:2]), right, settings.dtype)
        if values is not None and settings.from_kernel:
            transposed = _unscaled(settings.quantizer.transpose(values, rows))
        elif values is not None:
            transposed = _unscaled(fp8_quantize.transpose([values]))
        of_parameters, start = list[Tensor | None]([None] * len(wanted)), 0
        for index, (width, dtype, is_transposed) in enumerate(ctx.weights):
            if gradients[index] is not None and transposed is not None and wanted[2 * index]:
                own = Quantized(*(each[start : start + width] for each in both[2:]))
                of_parameters[2 * index] = (
                    _matmul(transposed, own, dtype).T
                    if is_transposed
                    else _matmul(own, transposed, dtype)
                )
            if gradients[index] is not None and wanted[2 * index + 1]:
                of_parameters[2 * index + 1] = gradients[index].sum(0, dtype=torch.float32)
            start += width
        return None, of_x, None, None, *of_parameters


def _run(
    settings: _Settings, x: Sequence[Tensor], weights: list[Tensor], biases: list[Tensor | None]
) -> list[Tensor]:
    parameters = list(itertools.chain(*zip(weights, biases, strict=True)))
    if len(weights) > 1 + bool(settings.activation):  # the layers share one quantized copy
        x = x[0], gpu.realized(x[1]), x[2]
    if settings.activation:
        x, parameters = _Layers.apply(settings, *x, *parameters[:-2]), parameters[-2:]
        from_kernel = not isinstance(settings.quantizer, Quantizer)
        last = settings.weight_scales[-1:]
        settings = dataclasses.replace(
            settings, from_kernel=from_kernel, activation=None, weight_scales=last
        )
    return list(_Layers.apply(settings, *x, *parameters))


def _with_quantized(x: Tensor, storage: torch.dtype = FP8) -> tuple[Tensor, ...]:
    return x, *quantize_rows(x.detach(), storage)


def _shaped(results: Sequence[Tensor], x: Tensor) -> list[Tensor]:
    return [result.view(*x.shape[:-1], result.shape[1]) for result in results]


def linear(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    dtype: torch.dtype,
    source: str,
    activation: str | None = None,
    half: int = 0,
    storage: torch.dtype | None = None,
    weight_scales: list[Tensor] | None = None,
) -> list[Tensor]:
    """``F.linear(x, weight, bias)`` in `dtype`, for each weight and bias.

    With an `activation`, the results of all but the last layer form two halves. The activation of
    this `half`, times the other, goes through the last layer, and only that result is returned.
    `storage` is the fp8 dtype, e4m3 by default. With `weight_scales`, the weights are results of
    `quantize_rows`, which serves inference only.
    """
    quantizer = Quantizer(storage or FP8)
    settings = _Settings(
        dtype, quantizer, torch.is_grad_enabled(), False, activation, half, weight_scales or ()
    )
    rows = _with_quantized(x.reshape(-1, weights[0].shape[1]), quantizer.dtype)
    return _shaped(_run(settings, rows, weights, biases), x)


def fused_linear(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    dtype: torch.dtype,
    source: str,
    activation: str | None = None,
    half: int = 0,
    norm: str | None = None,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 0.0,
    weight_scales: list[Tensor] | None = None,
) -> list[Tensor]:
    """As `linear`, for up to three layers.

    With a `norm` they read that of ``x + residual``, and the sum is one more result.
    """
    kernels, width, total = ops.module_of("fp8"), weights[0].shape[1], []
    settings = _Settings(
        dtype,
        kernels,
        torch.is_grad_enabled(),
        norm is not None,
        activation,
        half,
        weight_scales or (),
    )
    if norm is None:
        rows = _with_quantized(x.reshape(-1, width))
    else:
        summands = (each if each is None else each.reshape(-1, width) for each in (x, residual))
        centers = norm == "layer_norm"
        made = kernels.quantize_normalized(*summands, norm_weight, norm_bias, eps, centers, dtype)
        rows, total = made[:3], [] if residual is None else [made[3]]
    return _shaped([*_run(settings, rows, weights, biases), *total], x)


_COMMON = (
    "Tensor x, Tensor[] weights, Tensor?[] biases, ScalarType dtype, str source, "
    "str? activation=None, int half=0"
)
_SCALES = "Tensor[]? weight_scales=None"
_LIBRARY = torch.library.Library("amp_fx", "FRAGMENT")
_LIBRARY.define(f"fp8_linear({_COMMON}, ScalarType? storage=None, {_SCALES}) -> Tensor[]")
_LIBRARY.impl("fp8_linear", linear, "CompositeImplicitAutograd")
_LIBRARY.define(
    f"fp8_fused_linear({_COMMON}, str? norm=None, Tensor? residual=None, Tensor? norm_weight=None, "
    f"Tensor? norm_bias=None, float eps=0.0, {_SCALES}) -> Tensor[]"
)
_LIBRARY.impl("fp8_fused_linear", fused_linear, "CompositeImplicitAutograd")
OP, FUSED_OP = torch.ops.amp_fx.fp8_linear.default, torch.ops.amp_fx.fp8_fused_linear.default
