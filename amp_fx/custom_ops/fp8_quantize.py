"""The quantization steps of an fp8 linear layer in plain ops, which Inductor can fuse.

``triton_kernels/fp8.py`` has the same steps as Triton kernels.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from amp_fx.compat import gpu
from amp_fx.cpu_kernels.matmul import ACTIVATIONS
from amp_fx.custom_ops.quantize import pad_rows, quantize_rows

FP8 = torch.float8_e4m3fn
MULTIPLE = 16  # cuBLAS needs K and N to be multiples of this


def _activation_backward(gradient: Tensor, gate: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return torch.ops.aten.silu_backward(gradient, gate)
    way = "tanh" if activation == "gelu_tanh" else "none"
    return torch.ops.aten.gelu_backward(gradient, gate, approximate=way)


@dataclasses.dataclass(frozen=True)
class Quantizer:
    dtype: torch.dtype = FP8

    def quantize_gated(
        self, gate: Tensor, other: Tensor, activation: str, saves: bool
    ) -> list[Tensor]:
        """The values and scales of ``activation(gate) * other``, and if `saves`, of both inputs."""
        gated = ACTIVATIONS[activation](gate.float()) * other
        matrices = [gated, gate, other] if saves else [gated]
        # Unless they are materialized, the partitioner prefers to save the 16-bit inputs.
        pairs = (quantize_rows(matrix, self.dtype) for matrix in matrices)
        return [each for values, scales in pairs for each in (gpu.realized(values), scales)]

    def quantize_gradients(
        self,
        parts: list[Tensor],
        weight_scales: Tensor | None,
        input_scales: Tensor | None,
        padded_rows: int,
        activation: str | None,
        half: int,
    ) -> tuple[Any, ...]:
        """The values and scales of ``g * weight_scales.T``, and of ``(g * input_scales).T``.

        `g` is the concatenation of `parts`. With an `activation`, `parts` are the gradient of
        `quantize_gated` and what it saved, and `g` is the gradients of its two inputs, with the
        gate's in this `half`.
        """
        if activation is not None:
            gradient, *saved = parts
            gate, other = saved[0].float() * saved[1], saved[2].float() * saved[3]
            of_gate = _activation_backward(gradient * other, gate, activation)
            parts = [of_gate, gradient * ACTIVATIONS[activation](gate)][:: -1 if half else 1]
            parts = [part.to(gradient.dtype) for part in parts]
        whole = torch.cat(parts, 1)
        by_rows: Any = (None, None)
        by_columns: Any = (None, None)
        if weight_scales is not None:
            by_rows = quantize_rows(whole * weight_scales.T, self.dtype)
        if input_scales is not None:
            by_columns = quantize_rows(pad_rows(whole * input_scales, MULTIPLE).T, self.dtype)
        return *by_rows, *by_columns


def transpose(parts: Sequence[Tensor]) -> Tensor:
    """Stack fp8 matrices with padded rows, and return a contiguous transpose."""
    # Not every backend pads fp8. The detour through bfloat16 is exact.
    columns = [pad_rows(part.bfloat16(), MULTIPLE).T.to(part.dtype) for part in parts]
    return gpu.realized(torch.cat(columns, 1) if len(columns) > 1 else columns[0])
