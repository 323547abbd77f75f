"""Compile or uncompile the user's model in place, but only for the length of a block.

A copy of the model would not do: hooks and closures would still read and write the original.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from amp_fx.compat import borrowing

_State = list[tuple[nn.Module, type, dict[str, Any]]]


class Attachment:
    """The classes and attributes that `change` gives to the modules of `model`.

    Frozen copies belong to a parameter, and compiling drops them. So `change` sees aliases of the
    user's parameters, which share their memory. With `keeps_aliases`, calls see those too, and can
    freeze and free them without any effect on the user's.
    """

    def __init__(
        self, model: object, change: Callable[[Any], object], keeps_aliases: bool = False
    ) -> None:
        self._modules = list(model.modules()) if isinstance(model, nn.Module) else []
        self._state = users = self._present()
        if not self._modules:
            return
        with self.applied():
            alias = functools.cache(_alias)  # tied weights stay tied
            for module in self._modules:
                borrowing.replace_parameters(module, alias)
            aliased = self._present()
            change(model)
            self._state = self._present()
        if not keeps_aliases:
            for (*_, own), (*_, lent), (*_, now) in zip(users, aliased, self._state, strict=True):
                now.update({name: own[name] for name in own if lent[name] is not own[name]})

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


def _alias(weight: nn.Parameter) -> nn.Parameter:
    with torch.inference_mode(weight.is_inference()):
        alias = nn.Parameter(weight.data, weight.requires_grad)
    vars(alias).update(vars(weight))
    return alias


def _put(state: _State) -> None:
    for module, kind, attributes in state:
        object.__setattr__(module, "__class__", kind)
        for name in vars(module).keys() - attributes.keys():
            del vars(module)[name]
        vars(module).update(attributes)
