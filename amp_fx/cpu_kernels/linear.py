"""oneDNN's linear layer, which on some CPUs is twice as fast in float32 as PyTorch's matmul.

It has an op of its own because Inductor's lowering of oneDNN's expects a frozen weight.
"""

from torch import Tensor

from amp_fx.compat import onednn
from amp_fx.cpu_kernels import library

library.define("cpu_linear(Tensor a, Tensor b, Tensor? bias, str activation) -> Tensor")


def _linear(a: Tensor, b: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return onednn.with_weight(a.contiguous(), b.T.contiguous(), bias, activation)


def _linear_fake(a: Tensor, b: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[1]))


linear = library.register("cpu_linear", _linear, _linear_fake)
