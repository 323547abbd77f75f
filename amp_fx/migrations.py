"""Migrates the names that stored files hold, and that the rest of amp_fx no longer has.

Pickles name classes and functions by their paths. Saved graphs and packages name ops and their
arguments. ``tests/stored/`` has such files, and so shows which names must stay.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from amp_fx.custom_ops import float32_matmul
from amp_fx.library import classes, installing
from amp_fx.library.calls import Compiler


def _load_part(
    module: nn.Module,
    compiler: Compiler,
    previous: Callable[..., Any] | None,  # a forward that was set on the instance
    is_root: bool,
    overflows_fp16: bool,
) -> None:
    """Give its generated class to a module that was pickled with amp_fx's state on the instance.

    pickle calls this while `module` is empty, and sets the module's state afterwards.
    """

    def set_state(state: dict[str, Any]) -> None:
        del vars(module)["__setstate__"]
        state = {name: value for name, value in state.items() if name != "_amp_fx"}
        if is_root and inspect.ismethod(state.get("forward")):
            del state["forward"]
            state |= {} if previous is None else {"forward": previous}
        module.__setstate__(state)
        classes.attach(module, compiler, overflows_fp16)

    vars(module)["__setstate__"] = set_state


def _scaled_matmul(
    left: Tensor, right: Tensor, transposed: bool, source: str, bias: Tensor | None
) -> Tensor:
    """The op of saved float16 graphs for a matmul that writes to the residual stream."""
    result = float32_matmul.OP(left, right, transposed, source)
    return result if bias is None else result + bias


def _shrunk_matmul(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """The same op as packages have it. They multiply its float16 result by 32."""
    result = float32_matmul.OP(a, b, False, "") / 32
    return (result if bias is None else result + bias).to(a.dtype)


vars(installing)["Part"] = _load_part

_LIBRARY = torch.library.Library("amp_fx", "FRAGMENT")
_LIBRARY.define(
    "scaled_matmul(Tensor left, Tensor right, bool transposed, str source, Tensor? bias) -> Tensor"
)
_LIBRARY.impl("scaled_matmul", _scaled_matmul, "CompositeImplicitAutograd")
_LIBRARY.define("shrunk_matmul(Tensor a, Tensor b, Tensor? bias) -> Tensor")
_LIBRARY.impl("shrunk_matmul", _shrunk_matmul, "CompositeExplicitAutograd")
