"""The custom ops that a rewritten graph calls at run time, and that are written in PyTorch.

Importing this package defines them. Saved graphs and packages call them by name, so their names and
schemas stay as they are, but for new optional arguments.
"""

from amp_fx.custom_ops import (
    experts,
    float32_matmul,
    fp8_linear,
    int8_linear,
    linear_cross_entropy,
    saturated_rows,
)

__all__ = [
    "experts",
    "float32_matmul",
    "fp8_linear",
    "int8_linear",
    "linear_cross_entropy",
    "saturated_rows",
]
