"""The backward of undilated 2-d max pooling, from the kernel offset of each maximum."""

import struct
from typing import Any

from torch import Tensor

from amp_fx.cpu_kernels import library
from amp_fx.cpu_kernels.convolution import Axis, channels_last, pixels
from amp_fx.cpu_kernels.library import describe

MAX_KERNEL_AREA = 127
_LAYOUT = struct.Struct("32q")

library.define(
    "cpu_unpool(Tensor gradient, Tensor chosen, SymInt[] size, int[] taps, int[] stride, "
    "int[] padding, ScalarType result) -> Tensor"
)


def _unpool_fake(gradient: Tensor, chosen: Tensor, size: list[int], *rest: Any) -> Tensor:
    return channels_last(gradient, (*gradient.shape[:2], *size), rest[-1])


def _unpool(gradient: Tensor, chosen: Tensor, size: list[int], *rest: Any) -> Tensor:
    out = _unpool_fake(gradient, chosen, size, *rest)
    given, offsets = pixels(gradient).contiguous(), pixels(chosen).contiguous()
    per_axis = zip(size, gradient.shape[2:], *rest[:3], strict=True)
    y, x = (
        Axis(n, outputs, kernel_size, -pad, step) for n, outputs, kernel_size, step, pad in per_axis
    )
    fields = (*describe(given), *describe(pixels(out))[:5], 1, offsets.data_ptr())
    library.call("amp_fx_unpool", _LAYOUT, *gradient.shape[:2], *y, *x, *fields)
    return out


unpool = library.register("cpu_unpool", _unpool, _unpool_fake)
