"""Emulate the 16-bit matrix kernels that are slow on this CPU with float32 kernels.

Real 16-bit kernels accumulate in float32 and downcast once, so only the order of the sum differs.
"""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch

from amp_fx import compat
from amp_fx.policy.hardware import Target

_ATTENTION = "aten::_scaled_dot_product_flash_attention_for_cpu"
_KERNELS = {_ATTENTION, f"{_ATTENTION}_backward"} | {
    f"aten::{name}"
    for name in (
        *("mm", "addmm", "_addmm_activation", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot"),
        *("convolution", "_convolution", "convolution_backward"),
    )
}


def slow_dtypes(devices: Iterable[torch.device], used: Iterable[torch.dtype]) -> set[torch.dtype]:
    fast = [Target.of(device).fast_dtypes() for device in devices if device.type == "cpu"]
    return {dtype for dtype in used if any(dtype not in each for each in fast)}


def emulating(slow: set[torch.dtype]) -> contextlib.AbstractContextManager[Any]:
    def run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = compat.qualified_name(op)
        if name not in _KERNELS or args[0].dtype not in slow or not args[0].is_cpu:
            return op(*args, **kwargs)
        dtype, kwargs = args[0].dtype, dict(kwargs)
        out = kwargs.pop("out", None)  # as Inductor's code passes
        args, kwargs = compat.pytree.tree_map_only(torch.Tensor, _upcast, (args, kwargs))
        result = op.overloadpacket(*args, **kwargs)
        if out is not None:
            return out.copy_(result)
        if name == _ATTENTION:  # its second result is float32 for any input
            return result[0].to(dtype), result[1]
        return compat.pytree.tree_map_only(torch.Tensor, lambda t: t.to(dtype), result)

    return compat.KernelHook(run) if slow else contextlib.nullcontext()


def _upcast(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor
