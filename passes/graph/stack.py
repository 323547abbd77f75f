"""Where in the user's model the running code is, read from the Python stack."""

import inspect
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from amp_fx import compat, errors

_SINES = frozenset(("sin", "cos", "sin_", "cos_", "polar"))
_TORCH = torch.__path__[0] + os.sep
_OURS = tuple(
    f"{Path(file).parents[up]}{os.sep}" for file, up in ((errors.__file__, 0), (__file__, 1))
)


def frames() -> list[FrameType]:
    """The frames of the Python stack, from that of the caller outwards."""
    found, frame = [], inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        found.append(frame)
    return found


def is_users(file: str) -> bool:
    """Whether a source file is the user's or a library's, and not torch's or ours."""
    return not file.startswith((_TORCH, *_OURS)) and not file.endswith(f"{os.sep}contextlib.py")


def is_outermost_frame() -> bool:
    """Whether Dynamo is compiling the very function that the user called, and no callee of it."""
    inner = frames()[1:]  # a list that held this frame would be a reference cycle
    entries = [at for at, frame in enumerate(inner) if compat.backend_entered_by(frame) is not None]
    callers = inner[: entries[-1]] if entries else inner
    is_resumed = any(compat.is_generated(frame.f_code) for frame in callers)
    is_callee = any(
        frame.f_code.co_name == "forward" and is_users(frame.f_code.co_filename)
        for frame in callers
    )
    return bool(entries) and not (is_resumed or is_callee or compat.in_backward())


class Exit(NamedTuple):
    """What the program does with a graph's results, where a graph break hides the rest of it."""

    goes_on: bool = False  # more of the compiled program reads the results
    to_sine: bool = False  # and that part calls sin or cos


def exit_of(gm: fx.GraphModule) -> Exit:
    """Read from the Python stack what follows the graph that Dynamo is handing over."""
    inner = frames()[1:]  # a list that held this frame would be a reference cycle
    entries = [at for at, frame in enumerate(inner) if compat.backend_entered_by(frame)]
    inside = [at for at, frame in enumerate(inner) if compat.converts_a_frame(frame)]
    program = inner[max(inside, default=0) : max(entries, default=0)]
    codes = [frame.f_code for frame in program]
    if compat.in_resumed_frame():  # its own earlier pieces are on the stack, and only return
        while codes and not compat.is_generated(codes[0]):
            del codes[0]
        while codes and compat.is_resumed(codes[0]):
            del codes[0]
        del codes[:1]
    callers = [code for code in codes if is_users(code.co_filename)]
    names = {name for code in callers for name in code.co_names}
    breaks = compat.break_after(gm) is not None
    if breaks:
        names |= compat.names_ahead()
    return Exit(breaks or bool(callers), not _SINES.isdisjoint(names))


def modules_in(stack: list[FrameType]) -> list[nn.Module]:
    """The modules whose methods are running, innermost first."""
    return [module for frame in stack if (module := receiver_of(frame)) is not None]


def receiver_of(frame: FrameType) -> nn.Module | None:
    """The module whose method this frame runs.

    Before Python 3.13, a frame whose locals are read holds on to them until it returns. So those of
    plain functions and of other classes' methods, such as a training loop's, are left unread.
    """
    *path, _ = frame.f_code.co_qualname.split(".")
    owner = frame.f_globals.get(path[0]) if len(path) == 1 else None
    is_method = bool(path) and path[-1] != "<locals>"
    if isinstance(owner, type) and not _serves_modules(owner):
        return None
    if not is_method and frame.f_code.co_varnames[:1] != ("self",):
        return None
    return receiver(frame.f_code, frame.f_locals)


def _serves_modules(kind: type) -> bool:
    """Whether a class is a module's or a mixin of one, such as that which brings ``generate``."""
    return issubclass(kind, nn.Module) or any(map(_serves_modules, type.__subclasses__(kind)))


def receiver(code: Any, local: Mapping[str, Any]) -> nn.Module | None:
    """The first argument of a running function, if that is a module."""
    first = local.get(code.co_varnames[0]) if code.co_argcount else None
    return first if issubclass(type(first), nn.Module) else None


def named(
    module: nn.Module, name: str = "", above: tuple[int, ...] = ()
) -> Iterator[tuple[str, nn.Module]]:
    """``named_modules()`` without the names of wrappers."""
    module = unwrap(module)
    if id(module) not in above:
        yield name, module
        for key, child in compat.children_of(module).items():
            if child is not None:
                yield from named(child, join(name, key), (*above, id(module)))


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside the wrappers of ``torch.compile``, DDP and checkpointing."""
    while name := compat.wrapped_child(module):
        module = module.get_submodule(name)
    return module


def join(*names: str) -> str:
    return ".".join(filter(None, names))


class Names:
    """Finds ``named_modules()`` names, without those of wrappers. It keeps no model alive."""

    def __init__(self) -> None:
        self._by_root = WeakIdKeyDictionary()

    def of(self, modules: list[nn.Module]) -> str:
        """The name of the innermost of `modules` that is part of the outermost."""
        if not modules:
            return ""
        root = modules[-1]
        if root not in self._by_root:
            self._by_root[root] = {id(module): name for name, module in reversed([*named(root)])}
        names = self._by_root[root]
        inner = (id(unwrap(module)) for module in modules)
        return next((names[key] for key in inner if key in names), "")
