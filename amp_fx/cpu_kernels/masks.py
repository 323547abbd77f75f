"""Masks as bytes: that of dropout, as a function of a seed, and a copy of a boolean one.

No pass puts these in, because neither gains 2%. Functions saved with ``aot_compile`` may call them.
"""

import struct

import torch
from torch import Tensor

from amp_fx.cpu_kernels import library
from amp_fx.cpu_kernels.library import OPS

_LAYOUT = struct.Struct("3qdq")

OPS.define("cpu_dropout_mask(SymInt[] size, Tensor seed, float probability) -> Tensor")
OPS.define("cpu_to_bytes(Tensor mask) -> Tensor", tags=(torch.Tag.flexible_layout,))


def _mask_fake(size: list[int], seed: Tensor, probability: float) -> Tensor:
    return seed.new_empty(size, dtype=torch.uint8)


def _mask(size: list[int], seed: Tensor, probability: float) -> Tensor:
    """Each byte is 0 with `probability`, which is below 1, and 1 otherwise."""
    out = _mask_fake(size, seed, probability)
    if out.numel():
        library.call("amp_fx_dropout", _LAYOUT, out.numel(), int(seed), probability, out.data_ptr())
    return out


def _to_bytes(mask: Tensor) -> Tensor:
    """An op of its own, or Inductor would fuse the cast into each reader."""
    return mask.to(torch.uint8, memory_format=torch.contiguous_format)


to_bytes = library.register("cpu_to_bytes", _to_bytes, _to_bytes)
dropout_mask = library.register("cpu_dropout_mask", _mask, _mask_fake)
