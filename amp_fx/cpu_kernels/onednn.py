"""oneDNN's linear layer, which on some CPUs is twice as fast in float32 as PyTorch's matmul.

It has an op of its own because Inductor's lowering of oneDNN's expects a frozen weight.
"""

from typing import Any

import torch
from torch import Tensor

from amp_fx.cpu_kernels import library
from amp_fx.cpu_kernels.library import OPS

# oneDNN's name, arguments and algorithm for each activation. Its ReLU turns NaN into zero.
_POST_OPS: dict[str, tuple[str, list[Any], str]] = {
    "none": ("none", [], ""),
    "relu": ("none", [], ""),
    "gelu": ("gelu", [], "none"),
    "gelu_tanh": ("gelu", [], "tanh"),
    "silu": ("swish", [], ""),
}

OPS.define(
    "cpu_linear(Tensor a, Tensor b, Tensor? bias, str activation) -> Tensor",
    tags=(torch.Tag.flexible_layout,),
)


def with_weight(a: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """`weight` is [columns, depth], or what `pack` returns."""
    bias = None if bias is None else bias.contiguous()
    out = torch.ops.mkldnn._linear_pointwise.default(a, weight, bias, *_POST_OPS[activation])
    return out.relu_() if activation == "relu" else out


def pack(b: Tensor, rows: int) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(b.T.contiguous(), rows)


def pack_convolution(
    weight: Tensor, x: Tensor, stride: list[int], padding: list[int], dilation: list[int]
) -> Tensor:
    reorder = torch.ops.mkldnn._reorder_convolution_weight
    return reorder(weight, padding, stride, dilation, 1, x.shape)


def convolve(
    x: Tensor, packed: Tensor, stride: list[int], padding: list[int], dilation: list[int]
) -> Tensor:
    run = torch.ops.mkldnn._convolution_pointwise.default
    return run(x, packed, None, padding, stride, dilation, 1, *_POST_OPS["none"])


def supports(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _linear(a: Tensor, b: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return with_weight(a.contiguous(), b.T.contiguous(), bias, activation)


def _linear_fake(a: Tensor, b: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[1]))


linear = library.register("cpu_linear", _linear, _linear_fake)
