"""Ungrouped 1-d and 2-d convolution, forward and backward, on channels-last images.

The kernels compute in the dtype of the image, and cast the weight to it as they read.
"""

import itertools
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp_fx.cpu_kernels import library
from amp_fx.cpu_kernels.library import ABSENT, describe
from amp_fx.cpu_kernels.matmul import CODES

_CONVOLUTION, _WEIGHT_GRADIENT = struct.Struct("55q"), struct.Struct("30q")
_GEOMETRY = "int[] stride, int[] padding, int[] dilation"

# It takes any strides. But where Inductor may choose, it can write an image that the graph has as
# channels-last in another order, which the kernel then copies.
library.OPS.define(
    f"cpu_convolution(Tensor x, Tensor weight, int[] shape, {_GEOMETRY}, bool packed, "
    "Tensor? scale, Tensor? bias, Tensor? residual, str activation, ScalarType result) -> Tensor",
    tags=(torch.Tag.needs_fixed_stride_order,),
)
library.define(
    "cpu_convolution_input_gradient(Tensor gradient, Tensor weight, SymInt[] size, int[] stride, "
    "int[] padding) -> Tensor"
)
library.define(
    "cpu_convolution_weight_gradient(Tensor gradient, Tensor x, int[] taps, "
    f"{_GEOMETRY}, bool channels_last) -> Tensor"
)


class Axis(NamedTuple):
    """One spatial axis of a convolution, with the fields of ``Axis`` in convolution.h."""

    size: int
    outputs: int
    kernel_size: int
    origin: int
    step: int
    dilation: int = 1
    first_offset: int = 0
    offset_step: int = 1


_FLAT = Axis(1, 1, 1, 0, 1)  # the first axis of a 1-d convolution


def axes_of(
    sizes: Sequence[int], kernel_size: Sequence[int], *geometry: Sequence[int]
) -> list[Axis]:
    axes = []
    for size, count, step, pad, dilation in zip(sizes, kernel_size, *geometry, strict=True):
        outputs = (size + 2 * pad - dilation * (count - 1) - 1) // step + 1
        axes.append(Axis(size, outputs, count, -pad, step, dilation))
    return axes


def channels_last(like: Tensor, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
    order = [0, *range(2, len(shape)), 1]
    return torch.empty_permuted(list(shape), order, dtype=dtype, device=like.device)


def pixels(x: Tensor) -> Tensor:
    """View `x` as [batch, y, x, channel]."""
    return x.permute(0, 2, 3, 1) if x.dim() == 4 else x.mT.unsqueeze(1)


def _patches(image: Tensor, axes: Sequence[Axis]) -> tuple[int, ...]:
    y, x = (_FLAT, *axes)[-2:]
    return image.data_ptr(), image.dtype is torch.bfloat16, len(image), image.shape[3], *y, *x


def _dense_weight(weight: Tensor) -> Tensor:
    """Return `weight` in four dimensions, contiguous or channels-last, as the kernel needs it."""
    weight = weight if weight.dim() == 4 else weight.unsqueeze(2)
    is_last = weight.stride(1) == 1 and weight.is_contiguous(memory_format=torch.channels_last)
    return weight if is_last else weight.contiguous()


def _convolution_fake(x: Tensor, weight: Tensor, shape: list[int], *rest: Any) -> Tensor:
    outputs = [axis.outputs for axis in axes_of(x.shape[2:], shape[2:], *rest[:3])]
    return channels_last(x, (x.shape[0], shape[0], *outputs), rest[-1])


def _input_gradient_fake(gradient: Tensor, weight: Tensor, size: list[int], *_: Any) -> Tensor:
    return channels_last(gradient, (gradient.shape[0], weight.shape[1], *size), gradient.dtype)


def _input_gradient(
    gradient: Tensor, weight: Tensor, size: list[int], stride: list[int], padding: list[int]
) -> Tensor:
    """Run one convolution with the flipped kernel for each pixel position modulo the stride."""
    out = _input_gradient_fake(gradient, weight, size)
    image, transposed = pixels(gradient).contiguous(), _dense_weight(weight).transpose(0, 1)
    per_axis = zip(size, gradient.shape[2:], weight.shape[2:], stride, padding, strict=True)
    phases = [[(slice(1), _FLAT)], *(_phases(*numbers) for numbers in per_axis)][-2:]
    for (rows, y), (columns, x) in itertools.product(*phases):
        part = pixels(out)[:, rows, columns]
        if y.kernel_size and x.kernel_size and part.numel():
            library.call(
                "amp_fx_convolution",
                _CONVOLUTION,
                *(len(transposed), *_patches(image, (y, x))),
                *(*describe(transposed), math.prod(weight.shape[2:]), False),
                *(*describe(part), *ABSENT * 3, CODES["none"]),
            )
        else:
            part.zero_()
    return out


def _phases(
    size: int, outputs: int, kernel_size: int, step: int, pad: int
) -> list[tuple[slice, Axis]]:
    found = []
    for phase in range(min(step, size)):
        reaching = range((phase + pad) % step, kernel_size, step)
        last, count = reaching[-1] if reaching else 0, len(range(phase, size, step))
        axis = Axis(outputs, count, len(reaching), (phase + pad - last) // step, 1, 1, last, -step)
        found.append((slice(phase, None, step), axis))
    return found


def _weight_gradient_fake(
    gradient: Tensor, x: Tensor, kernel_size: list[int], *rest: Any
) -> Tensor:
    shape = (gradient.shape[1], x.shape[1], *kernel_size)
    if rest[-1]:
        return channels_last(x, shape, torch.float32)
    return x.new_empty(shape, dtype=torch.float32)


def _weight_gradient(gradient: Tensor, x: Tensor, kernel_size: list[int], *rest: Any) -> Tensor:
    *geometry, is_channels_last = rest
    out = _weight_gradient_fake(gradient, x, kernel_size, is_channels_last)
    if not gradient.numel():
        return out.zero_()
    image, rows = pixels(x).contiguous(), pixels(gradient).contiguous()
    library.call(
        "amp_fx_weight_gradient",
        _WEIGHT_GRADIENT,
        *(len(out), *_patches(image, axes_of(x.shape[2:], kernel_size, *geometry))),
        *(*describe(rows)[:4], len(out), 1, out.data_ptr(), is_channels_last),
    )
    return out


convolution = library.native("cpu_convolution", _convolution_fake, library.available)
input_gradient = library.register(
    "cpu_convolution_input_gradient", _input_gradient, _input_gradient_fake
)
weight_gradient = library.register(
    "cpu_convolution_weight_gradient", _weight_gradient, _weight_gradient_fake
)
