"""Triton kernels that load any float type, cast in registers and store any float type.

They are imported on first use, so that the rest of the package works without Triton.
"""

from typing import Any

from amp_fx.triton_kernels import ops

__all__ = ["attention", "layer_norm", "rms_norm"]


def __getattr__(name: str) -> Any:
    if name not in ops.MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(ops.module_of(name), name)
    return globals()[name]
