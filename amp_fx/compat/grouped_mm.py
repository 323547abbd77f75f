"""PyTorch's grouped matmul."""

import sys

import torch


def is_fused(generation: int | None) -> bool:
    """Whether it is one kernel on this NVIDIA GPU. Elsewhere it is a loop that synchronizes."""
    return generation is not None and 90 <= generation < 110 and sys.platform != "win32"


def multiply(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """bfloat16 operands, whose strides are multiples of 8. `ends` splits the rows, or else K."""
    return torch._grouped_mm(a, b, offs=ends.int().contiguous())
