"""The ops that a rewritten graph holds. Triton is imported when one of them first runs."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from amp_fx.errors import AmpFxError

MODULES = {"attention": "flash", "layer_norm": "norms", "rms_norm": "norms"}

_NORM = (
    "(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, int dims, float eps, "
    "ScalarType? out_dtype, str source) -> Tensor[]"
)
_ATTENTION = (
    "(Tensor q, Tensor k, Tensor v, Tensor? attn_mask, float dropout_p, bool is_causal, "
    "float? scale, bool enable_gqa, ScalarType compute_dtype, ScalarType out_dtype, float? fill, "
    "str source) -> Tensor"
)
_LIBRARY = torch.library.Library("amp_fx", "FRAGMENT")


@functools.cache
def module_of(name: str) -> ModuleType:
    """Import the module that implements the op `name`, or else the module called `name`."""
    if importlib.util.find_spec("triton") is None:
        raise AmpFxError(f"{__package__}.{name} needs Triton, which is not installed.")
    return importlib.import_module(f"{__package__}.{MODULES.get(name, name)}")


def _body(name: str) -> Callable[..., Any]:
    return lambda *args: module_of(name).BODIES[name](*args)


for _name in MODULES:
    _LIBRARY.define(_name + (_ATTENTION if _name == "attention" else _NORM))
    _LIBRARY.impl(_name, _body(_name), "CompositeImplicitAutograd")
