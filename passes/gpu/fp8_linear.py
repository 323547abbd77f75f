"""``amp_fx::fp8_linear``: linear layers that share an input, with all three products in fp8.

With ``x = s * X`` and ``weight = t * W``, where each row has its own scale, and the gradient ``g``:

    result             = s * (X @ W.T) * t.T
    gradient of x      = (g * t.T) @ W        rounded with a scale for each row of g
    gradient of weight = (g * s).T @ X        rounded with a scale for each column of g

The scales that lie along a summed dimension move into the gradient. So backward needs only X and W,
which are rounded once and kept in 8 bits. The gradients of siblings stand side by side, and one
product gives the input's.

``amp_fx::fp8_fused_linear`` gives the same values with our Triton kernels, and can take in a norm.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from amp_fx.compat import gpu
from amp_fx.passes.gpu import fp8_parts, row_scales
from amp_fx.passes.gpu.fp8_parts import FP8, MULTIPLE
from amp_fx.passes.gpu.row_scales import Rounded
from amp_fx.triton_kernels import ops


@dataclasses.dataclass(frozen=True)
class _Settings:
    dtype: torch.dtype  # of the results
    parts: Any  # the module that rounds: fp8_parts, or its Triton twin
    trains: bool
    from_kernel: bool = False  # a Triton kernel rounded the input, so Inductor cannot do it again
    activation: str | None = None  # the results are two halves, and one gates the other
    half: int = 0  # the gate's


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


def _unscaled(values: Tensor) -> Rounded:
    ones = gpu.stored(values.new_ones(1, values.shape[0], dtype=torch.float32))
    return Rounded(values, ones.T)


class _Layers(torch.autograd.Function):
    """`x` is there for its gradient, and `values` and `scales` are what is multiplied.

    With an activation it returns such a triple for the next layer, in which the first has no data.
    """

    @staticmethod
    def forward(
        ctx: Any, settings: _Settings, x: Tensor, values: Tensor, scales: Tensor, *parameters: Any
    ) -> tuple[Tensor, ...]:
        weights = [row_scales.rounded(weight, FP8) for weight in parameters[::2]]
        results = [
            _product(Rounded(values, scales), weight, settings.dtype, bias, is_forward=True)
            for weight, bias in zip(weights, parameters[1::2], strict=True)
        ]
        kept = []
        if settings.activation:
            halves = results if len(results) == 2 else results[0].chunk(2, 1)
            gate, other = halves[settings.half], halves[1 - settings.half]
            keeps = settings.trains and any(ctx.needs_input_grad)
            made = settings.parts.round_gated(gate, other, settings.activation, keeps)
            stand_in = gate.new_empty(()).expand(gate.shape)
            results, kept = [stand_in, *made[:2]], made[2:]
            ctx.mark_non_differentiable(*results[1:])
        ctx.set_materialize_grads(False)
        ctx.settings, ctx.rows, ctx.kept = settings, values.shape[0], len(kept)
        ctx.weights = [(w.shape[0], w.dtype, w.stride(1) != 1) for w in parameters[::2]]
        ctx.save_for_backward(
            *kept,
            *((values, scales) if any(ctx.needs_input_grad[4::2]) else (None, None)),
            *(itertools.chain(*weights) if ctx.needs_input_grad[1] else ()),
        )
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        settings, wanted, saved = ctx.settings, ctx.needs_input_grad[4:], ctx.saved_tensors
        values, scales, *weights = saved[ctx.kept :]
        given = next((gradient for gradient in gradients if gradient is not None), None)
        if given is None:
            return (None,) * len(ctx.needs_input_grad)
        if settings.activation:
            parts, gradients = [given, *saved[: ctx.kept]], (given,) * len(ctx.weights)
        else:
            parts = [
                given.new_zeros(ctx.rows, width) if gradient is None else gradient
                for gradient, (width, *_) in zip(gradients, ctx.weights, strict=True)
            ]
        rows = row_scales.padded_size(ctx.rows, MULTIPLE)
        of_weights = torch.cat(weights[1::2]) if weights else None
        both = settings.parts.round_gradients(
            parts, of_weights, scales, rows, settings.activation, settings.half
        )
        # Tensor cores read both operands along the sum, so each needs a transposed copy.
        of_x = turned = None
        if weights:
            right = _unscaled(fp8_parts.turned(weights[::2]))
            of_x = _product(Rounded(*both[:2]), right, settings.dtype)
        if values is not None and settings.from_kernel:
            turned = _unscaled(settings.parts.turned(values, rows))
        elif values is not None:
            turned = _unscaled(fp8_parts.turned([values]))
        of_parameters, start = list[Tensor | None]([None] * len(wanted)), 0
        for index, (width, dtype, is_turned) in enumerate(ctx.weights):
            if gradients[index] is not None and turned is not None and wanted[2 * index]:
                own = Rounded(*(each[start : start + width] for each in both[2:]))
                of_parameters[2 * index] = (
                    _product(turned, own, dtype).T if is_turned else _product(own, turned, dtype)
                )
            if gradients[index] is not None and wanted[2 * index + 1]:
                of_parameters[2 * index + 1] = gradients[index].sum(0, dtype=torch.float32)
            start += width
        return None, of_x, None, None, *of_parameters


def _run(
    settings: _Settings, x: Sequence[Tensor], weights: list[Tensor], biases: list[Tensor | None]
) -> list[Tensor]:
    parameters = list(itertools.chain(*zip(weights, biases, strict=True)))
    if len(weights) > 1 + bool(settings.activation):  # siblings read one copy
        x = x[0], gpu.stored(x[1]), x[2]
    if settings.activation:
        x, parameters = _Layers.apply(settings, *x, *parameters[:-2]), parameters[-2:]
        from_kernel = settings.parts is not fp8_parts
        settings = dataclasses.replace(settings, from_kernel=from_kernel, activation=None)
    return list(_Layers.apply(settings, *x, *parameters))


def _with_rounded(x: Tensor) -> tuple[Tensor, ...]:
    return x, *row_scales.rounded(x.detach(), FP8)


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
) -> list[Tensor]:
    """``F.linear(x, weight, bias)`` in `dtype`, for each weight and bias.

    With an `activation`, the results of all but the last layer form two halves. The activation of
    this `half`, times the other, goes through the last layer, and only that result is returned.
    """
    settings = _Settings(dtype, fp8_parts, torch.is_grad_enabled(), False, activation, half)
    rows = _with_rounded(x.reshape(-1, weights[0].shape[1]))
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
) -> list[Tensor]:
    """As `linear`, for up to three layers.

    With a `norm` they read that of ``x + residual``, and the sum is one more result.
    """
    parts, width, total = ops.home_of("fp8"), weights[0].shape[1], []
    settings = _Settings(dtype, parts, torch.is_grad_enabled(), norm is not None, activation, half)
    if norm is None:
        rows = _with_rounded(x.reshape(-1, width))
    else:
        summands = (each if each is None else each.reshape(-1, width) for each in (x, residual))
        centers = norm == "layer_norm"
        made = parts.round_normalized(*summands, norm_weight, norm_bias, eps, centers, dtype)
        rows, total = made[:3], [] if residual is None else [made[3]]
    return _shaped([*_run(settings, rows, weights, biases), *total], x)


_COMMON = (
    "Tensor x, Tensor[] weights, Tensor?[] biases, ScalarType dtype, str source, "
    "str? activation=None, int half=0"
)
_LIBRARY = torch.library.Library("amp_fx", "FRAGMENT")
_LIBRARY.define(f"fp8_linear({_COMMON}) -> Tensor[]")
_LIBRARY.impl("fp8_linear", linear, "CompositeImplicitAutograd")
_LIBRARY.define(
    f"fp8_fused_linear({_COMMON}, str? norm=None, Tensor? residual=None, Tensor? norm_weight=None, "
    "Tensor? norm_bias=None, float eps=0.0) -> Tensor[]"
)
_LIBRARY.impl("fp8_fused_linear", fused_linear, "CompositeImplicitAutograd")
OP, FUSED_OP = torch.ops.amp_fx.fp8_linear.default, torch.ops.amp_fx.fp8_fused_linear.default
