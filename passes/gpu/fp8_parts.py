"""The roundings of an fp8 layer in plain ops, which Inductor fuses as it can.

``triton_kernels/fp8.py`` has the same functions as kernels.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from amp_fx.compat import gpu
from amp_fx.passes.gpu.row_scales import padded, rounded

FP8 = torch.float8_e4m3fn
MULTIPLE = 16  # of every size but the rows of the left operand


def _activate(gate: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return F.silu(gate)
    return F.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none")


def _before_activation(gradient: Tensor, gate: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return torch.ops.aten.silu_backward(gradient, gate)
    way = "tanh" if activation == "gelu_tanh" else "none"
    return torch.ops.aten.gelu_backward(gradient, gate, approximate=way)


def round_gated(gate: Tensor, other: Tensor, activation: str, keeps: bool) -> list[Tensor]:
    """The values and scales of ``activation(gate) * other``, and if it `keeps`, of both inputs."""
    matrices = [_activate(gate.float(), activation) * other, *((gate, other) if keeps else ())]
    # Unless they are stored, the partitioner prefers to keep the 16-bit inputs.
    pairs = (rounded(matrix, FP8) for matrix in matrices)
    return [each for values, scales in pairs for each in (gpu.stored(values), scales)]


def round_gradients(
    parts: list[Tensor],
    of_weights: Tensor | None,
    of_x: Tensor | None,
    padded_rows: int,
    activation: str | None,
    half: int,
) -> tuple[Any, ...]:
    """The values and scales of ``g * of_weights.T``, and of ``(g * of_x).T`` with padded rows.

    `g` is the `parts` side by side. With an `activation`, they are the gradient of `round_gated`
    and what it kept, and `g` is the gradients of its inputs, the gate's in this `half`.
    """
    if activation is not None:
        gradient, gate, other = parts[0], parts[1].float() * parts[2], parts[3].float() * parts[4]
        of_gate = _before_activation(gradient * other, gate, activation)
        parts = [of_gate, gradient * _activate(gate, activation)][:: -1 if half else 1]
        parts = [part.to(gradient.dtype) for part in parts]
    whole, absent = torch.cat(parts, 1), (None, None)
    by_rows = absent if of_weights is None else rounded(whole * of_weights.T, FP8)
    by_columns = absent if of_x is None else rounded(padded(whole * of_x, MULTIPLE).T, FP8)
    return *by_rows, *by_columns


def turned(parts: Sequence[Tensor]) -> Tensor:
    """The transpose of fp8 matrices, one under the other, with padded rows."""
    # Through bfloat16, which is exact, because not every backend pads fp8.
    columns = [padded(part.bfloat16(), MULTIPLE).T.to(FP8) for part in parts]
    return gpu.stored(torch.cat(columns, 1) if len(columns) > 1 else columns[0])
