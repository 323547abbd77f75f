"""Compile or uncompile the user's model in place, but only for the length of a block.

A copy of the model would not do: hooks and closures would still read and write the original.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

_State = list[tuple[nn.Module, type, dict[str, Any]]]


class Attachment:
    """The classes and attributes that `change` gives to the modules of `model`."""

    def __init__(self, model: object, change: Callable[[Any], object]) -> None:
        self._modules = list(model.modules()) if isinstance(model, nn.Module) else []
        self._state = self._present()
        if self._modules:
            with self.applied():
                change(model)
                self._state = self._present()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        before = self._present()
        try:
            _put(self._state)
            yield
        finally:
            _put(before)

    def _present(self) -> _State:
        return [(module, type(module), dict(vars(module))) for module in self._modules]


def _put(state: _State) -> None:
    for module, kind, attributes in state:
        object.__setattr__(module, "__class__", kind)
        for name in vars(module).keys() - attributes.keys():
            del vars(module)[name]
        vars(module).update(attributes)
