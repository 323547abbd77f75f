"""Find the objects and variables that a function or a plain object can reach and change."""

import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, SimpleNamespace
from typing import Any


def variable_resets(function: Any) -> Iterator[Callable[[], None]]:
    """Yield a call that resets each variable that `function` sets as ``global`` or ``nonlocal``."""
    if not inspect.isfunction(function) or _is_of_a_library(function):
        return
    instructions = (each for code in _codes(function.__code__) for each in dis.Bytecode(code))
    stores = {(each.opname, each.argval) for each in instructions if "STORE" in each.opname}
    scope = function.__globals__
    for kind, name in stores:
        if kind == "STORE_GLOBAL" and name in scope:
            yield functools.partial(scope.__setitem__, name, scope[name])
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if ("STORE_DEREF", name) in stores and _is_filled(cell):
            yield functools.partial(setattr, cell, "cell_contents", cell.cell_contents)


def held_by(value: Any) -> list[Any]:
    """Return an object's attributes, or the values that a function's code names."""
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    is_function = inspect.isfunction(value)
    wrapped = [value.__wrapped__] if is_function and hasattr(value, "__wrapped__") else []
    if wrapped or isinstance(value, type) or _is_of_a_library(value):
        return wrapped
    if is_function:
        cells = [cell for cell in value.__closure__ or () if _is_filled(cell)]
        names = [name for code in _codes(value.__code__) for name in code.co_names]
        named = [value.__globals__.get(name) for name in names]
        scopes = [vars(m) for m in named if inspect.ismodule(m) and not _is_installed(m)]
        named += [scope.get(name) for scope in scopes for name in names]
        return [*(cell.cell_contents for cell in cells), *named, *(value.__defaults__ or ())]
    return [vars(value)] if hasattr(value, "__dict__") else []


def _is_of_a_library(value: Any) -> bool:
    module = getattr(value if inspect.isfunction(value) else type(value), "__module__", "") or ""
    package = module.split(".")[0]
    is_known = package in ("torch", "amp_fx") or package in sys.stdlib_module_names
    return is_known and package != "__main__" and not isinstance(value, SimpleNamespace)


def _is_installed(module: Any) -> bool:
    is_standard = module.__name__.split(".")[0] in sys.stdlib_module_names
    return is_standard or "-packages" in (vars(module).get("__file__") or "-packages")


def _codes(code: CodeType) -> Iterator[CodeType]:
    """Yield a function's code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _is_filled(cell: Any) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True
