"""Ops that saved graphs and packages may call, and that no pass inserts."""

import torch
from torch import Tensor

from amp_fx.passes.gpu import wide_matmul

_HEADROOM = 32  # what the caller of `shrunk_matmul` multiplies its result by


def _scaled(left: Tensor, right: Tensor, turned: bool, source: str, bias: Tensor | None) -> Tensor:
    product = wide_matmul.OP(left, right, turned, source)
    return product if bias is None else product + bias


def _shrunk(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    product = wide_matmul.OP(a, b, False, "") / _HEADROOM
    return (product if bias is None else product + bias).to(a.dtype)


_LIBRARY = torch.library.Library("amp_fx", "FRAGMENT")
_LIBRARY.define(
    "scaled_matmul(Tensor left, Tensor right, bool transposed, str source, Tensor? bias) -> Tensor"
)
_LIBRARY.impl("scaled_matmul", _scaled, "CompositeImplicitAutograd")
_LIBRARY.define("shrunk_matmul(Tensor a, Tensor b, Tensor? bias) -> Tensor")
_LIBRARY.impl("shrunk_matmul", _shrunk, "CompositeExplicitAutograd")
