"""oneDNN's linear layer and convolution, as Inductor calls them for frozen weights."""

from typing import Any

import torch
from torch import Tensor

# oneDNN's name, arguments and algorithm for each activation. Its ReLU turns NaN into zero.
_POST_OPS: dict[str, tuple[str, list[Any], str]] = {
    "none": ("none", [], ""),
    "relu": ("none", [], ""),
    "gelu": ("gelu", [], "none"),
    "gelu_tanh": ("gelu", [], "tanh"),
    "silu": ("swish", [], ""),
}


def with_weight(a: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """Run a linear layer and its activation. `weight` is [N, K], or what `pack` returns."""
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
