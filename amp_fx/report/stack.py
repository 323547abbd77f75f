"""Where in the user's model the running code is, read from the Python stack."""

import dataclasses
import inspect
import os
from collections.abc import Iterator
from types import FrameType

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from amp_fx import compat

_TORCH = torch.__path__[0] + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep


def frames() -> list[FrameType]:
    """Innermost first."""
    found, frame = [], inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        found.append(frame)
    return found


def is_users(file: str) -> bool:
    return not file.startswith((_TORCH, _OURS)) and not file.endswith(f"{os.sep}contextlib.py")


def modules_in(stack: list[FrameType]) -> list[nn.Module]:
    """The modules whose methods are running, innermost first."""
    methods = (frame for frame in stack if frame.f_code.co_varnames[:1] == ("self",))
    receivers = (frame.f_locals.get("self") for frame in methods)
    return [found for found in receivers if issubclass(type(found), nn.Module)]  # type: ignore[misc]


@dataclasses.dataclass
class Names:
    """Finds ``named_modules()`` names, without those of wrappers. It keeps no model alive."""

    _by_root: WeakIdKeyDictionary = dataclasses.field(default_factory=WeakIdKeyDictionary)

    def of(self, modules: list[nn.Module]) -> str:
        """The name of the innermost of `modules` that is part of the outermost."""
        if not modules:
            return ""
        root = modules[-1]
        if root not in self._by_root:
            self._by_root[root] = dict(reversed(list(_walk(root, "", set()))))
        names = self._by_root[root]
        return next((names[id(module)] for module in modules if id(module) in names), "")


def _walk(module: nn.Module, name: str, seen: set[int]) -> Iterator[tuple[int, str]]:
    seen.add(id(module))
    yield id(module), name
    wrapped = compat.wrapped_child(module)
    for key, child in compat.children_of(module).items():
        if child is not None and id(child) not in seen:
            yield from _walk(child, name if key == wrapped else f"{name}.{key}".lstrip("."), seen)
