"""Triton kernels that load any float type, round in registers and store any float type.

They are imported on first use, so that the rest of the package works without Triton.
"""

import importlib
import importlib.util
from typing import Any

from amp_fx.errors import AmpFxError

__all__ = ["attention", "layer_norm", "rms_norm"]

_HOMES = {"attention": "flash", "layer_norm": "norms", "rms_norm": "norms"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if importlib.util.find_spec("triton") is None:
        raise AmpFxError(f"{__name__}.{name} needs Triton, which is not installed.")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]
