"""Count the FLOPs of ATen's matmul, convolution and attention kernels from their arguments."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from amp_fx import compat
from amp_fx.policy import ops

Formula = Callable[[list[torch.Tensor], Sequence[Any], torch.Tensor], int]

# Composites that end in one of the kernels below.
COMPOSITES = ops.MATRIX | {"lstm", "gru", "rnn_tanh", "rnn_relu", "bilinear", "inner"}
COMPOSITES |= {"lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell", "linalg_matmul"}


def _convolution(given: list[torch.Tensor], args: Sequence[Any], result: torch.Tensor) -> int:
    is_transposed = args[6]
    return 2 * (given[0] if is_transposed else result).numel() * math.prod(given[1].shape[1:])


def _matmul(given: list[torch.Tensor], args: Sequence[Any], result: torch.Tensor) -> int:
    left, right = given[-2:]
    return 2 * left.numel() * (right.shape[-1] if right.dim() > 1 else 1)


def _linear(given: list[torch.Tensor], args: Sequence[Any], result: torch.Tensor) -> int:
    return 2 * result.numel() * given[0].shape[-1]


def _attention(given: list[torch.Tensor], args: Sequence[Any], result: torch.Tensor) -> int:
    return 2 * (given[0].numel() + result.numel()) * given[1].shape[-2]


def _projections(weights: Sequence[torch.Tensor], tokens: torch.Tensor) -> int:
    return 2 * math.prod(tokens.shape[:-1]) * sum(w.numel() for w in weights if w.dim() == 2)


def _fused_layer(first: int, last: int) -> Formula:
    """Return the formula for self-attention plus the weights in ``args[first:last]``."""

    def formula(given: list[torch.Tensor], args: Sequence[Any], result: torch.Tensor) -> int:
        weights = [arg for arg in args[first:last] if isinstance(arg, torch.Tensor)]
        return _projections(weights, given[0]) + 4 * given[0].numel() * given[0].shape[-2]

    return formula


_FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(("mm", "bmm", "mv"), _matmul),
    **dict.fromkeys(("addmm", "baddbmm", "addmv", "addbmm", "_addmm_activation"), _matmul),
    **dict.fromkeys(("convolution", "_convolution"), _convolution),
    **dict.fromkeys(("linear", "mkldnn_linear"), _linear),
    "mkldnn_rnn_layer": lambda given, args, result: _projections(args[1:3], args[0]),
    "_cudnn_rnn": lambda given, args, result: _projections(args[1], args[0]),
    "miopen_rnn": lambda given, args, result: _projections(args[1], args[0]),
    "_lstm_mps": lambda given, args, result: _projections(args[2], args[0]),
    "_native_multi_head_attention": _fused_layer(5, 9),
    "_transformer_encoder_layer_fwd": _fused_layer(3, 18),
}


def formula(name: str) -> Formula | None:
    if name.startswith("_scaled_dot_product") and "backward" not in name:
        return _attention
    return _FORMULAS.get(name)


def count(how: Formula, args: Sequence[Any], result: Any) -> tuple[int, torch.dtype]:
    """Return the FLOPs, two for each multiply-add, and the dtype of the operands."""
    given = [arg for arg in args if isinstance(arg, torch.Tensor)]
    first = compat.pytree.tree_leaves(result)[0]
    is_ragged = any(tensor.is_nested for tensor in (*given, first))
    return 0 if is_ragged else how(given, args, first), given[0].dtype
