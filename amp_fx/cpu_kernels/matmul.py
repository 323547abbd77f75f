"""``activation(a @ b + bias)``, with the casts of its operands and its result inside the kernel."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from amp_fx.cpu_kernels import library

# In the order of `Activation` in epilogue.h.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}
CODES = {name: code for code, name in enumerate(ACTIVATIONS)}
PANEL = 64

library.define(
    "cpu_matmul(Tensor a, Tensor b, Tensor? bias, ScalarType compute, ScalarType result, "
    "str activation, int? packed_columns=None) -> Tensor"
)
library.define("cpu_pack(Tensor b, ScalarType compute) -> Tensor")


def _matmul_fake(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    compute: torch.dtype,
    result: torch.dtype,
    activation: str,
    packed_columns: int | None = None,
) -> Tensor:
    """`a` and `b` are matrices or equal batches of them. With `packed_columns`, `b` is packed."""
    return a.new_empty((*a.shape[:-1], packed_columns or b.shape[-1]), dtype=result)


def _pack_fake(b: Tensor, compute: torch.dtype) -> Tensor:
    """A packed operand is [panel, word, column in the panel, element of the word]."""
    per_word = 4 // compute.itemsize
    words = -(-b.shape[0] // (16 * per_word)) * 16
    return b.new_empty((-(-b.shape[1] // PANEL), words, PANEL, per_word), dtype=compute)


def _pack(b: Tensor, compute: torch.dtype) -> Tensor:
    """Lay out the right operand as the kernel reads it. Freezing runs this at compile time."""
    panels, words, _, per_word = _pack_fake(b.to("meta"), compute).shape
    padded = F.pad(b.to(compute), (0, panels * PANEL - b.shape[1], 0, words * per_word - len(b)))
    split = padded.reshape(words, per_word, panels, PANEL).permute(2, 0, 3, 1)
    return split.clone(memory_format=torch.contiguous_format)


matmul = library.native("cpu_matmul", _matmul_fake)
pack = library.register("cpu_pack", _pack, _pack_fake)
