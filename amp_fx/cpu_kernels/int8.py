"""A linear layer in int8. csrc/int8.h has the method and the layout of a packed weight."""

import torch
from torch import Tensor

from amp_fx.cpu_kernels import library
from amp_fx.cpu_kernels.matmul import PANEL

MAX_K = 1 << 17  # a larger K could overflow 32 bits
_HADAMARD_BLOCK = 64

library.define("cpu_int8_pack(Tensor weight) -> Tensor")
library.define(
    "cpu_int8_matmul(Tensor a, Tensor packed, Tensor? bias, ScalarType result, str activation, "
    "int columns) -> Tensor"
)
library.define(
    "cpu_int8_projections(Tensor a, Tensor[] packed, Tensor?[] biases, ScalarType result, "
    "int[] activations, int[] columns) -> Tensor[]"
)


def _pack_fake(weight: Tensor) -> Tensor:
    """`weight` is [N, K]. Freezing quantizes and packs it once, at compile time."""
    columns, k = weight.shape
    padded = -(-k // _HADAMARD_BLOCK) * _HADAMARD_BLOCK
    words = padded // 4 + 2 + padded // 32
    return weight.new_empty((-(-columns // PANEL), words, PANEL), dtype=torch.int32)


def _matmul_fake(
    a: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    result: torch.dtype,
    activation: str,
    columns: int,
) -> Tensor:
    return a.new_empty((a.shape[0], columns), dtype=result)


def _projections_fake(
    a: Tensor,
    packed: list[Tensor],
    biases: list[Tensor | None],
    result: torch.dtype,
    activations: list[int],
    columns: list[int],
) -> list[Tensor]:
    """It runs several layers on `a`, which it quantizes once. An activation is one of `CODES`."""
    return [a.new_empty((a.shape[0], width), dtype=result) for width in columns]


pack = library.native("cpu_int8_pack", _pack_fake)
matmul = library.native("cpu_int8_matmul", _matmul_fake)
projections = library.native("cpu_int8_projections", _projections_fake)
