"""Loads a model that was pickled with amp_fx's state on the instance."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from amp_fx.library import classes
from amp_fx.library.calls import Compiler


def Part(
    module: nn.Module,
    compiler: Compiler,
    previous: Callable[..., Any] | None,  # a forward that was set on the instance
    is_root: bool,
    overflows_fp16: bool,
) -> None:
    """pickle calls this while `module` is empty, and then hands it its state."""

    def set_state(state: dict[str, Any]) -> None:
        del vars(module)["__setstate__"]
        state = {name: value for name, value in state.items() if name != "_amp_fx"}
        if is_root and inspect.ismethod(state.get("forward")):
            del state["forward"]
            state |= {} if previous is None else {"forward": previous}
        module.__setstate__(state)
        classes.attach(module, compiler, overflows_fp16)

    vars(module)["__setstate__"] = set_state
