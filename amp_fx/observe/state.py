"""Run a model and undo it: attributes, tensors, gradients and random state."""

import collections
import dis
import functools
import inspect
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from amp_fx import compat
from amp_fx.errors import OptionError
from amp_fx.passes.graph import stack

# How many plain objects are followed from a module or an argument. A cache of keys and values
# takes two. A link back to a trainer would reach the whole program.
_HOPS = 2
_SEQUENCES = (list, set, collections.deque)


class Saved:
    """The state that can be reached from `roots`. Weights are copied only if they are written."""

    def __init__(self, *roots: Any) -> None:
        self.tensors: list[torch.Tensor] = []
        self._undo: list[Callable[[], Any]] = []
        self._seen: dict[int, Any] = {}
        self._storages = WeakIdKeyDictionary()  # so the copy of a temporary goes when it does
        self._versions = WeakIdKeyDictionary()
        self._gradients = WeakIdKeyDictionary()
        pending = [(root, _HOPS) for root in roots]
        while pending:
            value, hops = pending.pop()
            if id(value) not in self._seen and not isinstance(value, str | int | float):
                self._seen[id(value)] = value
                pending += self._visit(value, hops)
        self.modules = [value for value in self._seen.values() if isinstance(value, nn.Module)]
        self._save_random_state()

    def _visit(self, value: Any, hops: int) -> Iterable[tuple[Any, int]]:
        """Save one object, and return those that it holds."""
        if isinstance(value, torch.Tensor):
            self._visit_tensor(value)
        elif isinstance(value, torch.Generator):
            self._undo.append(functools.partial(value.set_state, value.get_state()))
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self._undo.append(functools.partial(value.setstate, value.getstate()))
        elif hasattr(type(value), "state_dict") and hasattr(value, "__dict__"):
            return [(vars(value), _HOPS)]  # a module, an optimizer, a scheduler, a loss scaler
        elif isinstance(value, dict):
            self._undo.append(functools.partial(_refill, value, dict(value)))
            return [(item, hops) for item in value.values()]
        elif isinstance(value, (*_SEQUENCES, tuple)):
            if not isinstance(value, tuple):
                self._undo.append(functools.partial(_refill, value, list(value)))
            return [(item, hops) for item in value]
        elif hops:
            if inspect.isfunction(value) and not _is_of_a_library(value):
                self._visit_variables(value)
            return [(item, hops - isinstance(item, dict)) for item in _held_by(value)]
        return []

    def _visit_variables(self, function: Any) -> None:
        """Those that it may set through ``global`` or ``nonlocal``."""
        scope = function.__globals__
        for name in {
            each.argval for each in _instructions(function) if "STORE_GLOBAL" in each.opname
        }:
            if name in scope:
                self._undo.append(functools.partial(scope.__setitem__, name, scope[name]))
        stored = {each.argval for each in _instructions(function) if each.opname == "STORE_DEREF"}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if name in stored and _is_filled(cell):
                undo = functools.partial(setattr, cell, "cell_contents", cell.cell_contents)
                self._undo.append(undo)

    def _visit_tensor(self, tensor: torch.Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            raise OptionError(
                "The model has lazy modules, which a run would initialise. Call it once first."
            )
        self.tensors.append(tensor)
        self.may_get_gradient(tensor)
        self._undo.append(functools.partial(_refill, vars(tensor), dict(vars(tensor))))
        if compat.has_data(tensor):
            self._undo.append(functools.partial(_repoint, tensor, tensor.data))

    def _save_random_state(self) -> None:
        self._undo.append(functools.partial(torch.set_rng_state, torch.get_rng_state()))
        self._undo.append(functools.partial(random.setstate, random.getstate()))
        if numpy := sys.modules.get("numpy.random"):
            self._undo.append(functools.partial(numpy.set_state, numpy.get_state()))
        devices = {tensor.device for tensor in self.tensors}
        if torch.cuda.is_initialized():
            devices.add(torch.device("cuda", torch.cuda.current_device()))
        for device in devices:
            module = getattr(torch, device.type, None)
            if module is not None and hasattr(module, "get_rng_state"):
                state = module.get_rng_state(device)
                self._undo.append(functools.partial(module.set_rng_state, state, device))

    @functools.cached_property
    def _weight_names(self) -> dict[int, str]:
        children = {id(child) for module in self.modules for child in module.children()}
        return {
            id(tensor): stack.join(path, name)
            for root in self.modules
            if id(root) not in children
            for path, module in reversed([*stack.named(root)])
            for name, tensor in (
                *module.named_parameters(recurse=False),
                *module.named_buffers(recurse=False),
            )
        }

    def name_of(self, tensor: torch.Tensor) -> str:
        """A parameter's or a buffer's name in its outermost module, or "" for any other tensor."""
        return self._weight_names.get(id(tensor), "")

    def may_get_gradient(self, tensor: torch.Tensor) -> None:
        if tensor.is_leaf and tensor.requires_grad and tensor not in self._gradients:
            self._gradients[tensor] = tensor.grad

    def may_be_written(self, tensor: torch.Tensor) -> None:
        for part in compat.plain_parts(tensor):
            if (storage := part.untyped_storage()) not in self._storages:
                with compat.without_modes():
                    self._storages[storage] = storage.clone()
            if part not in self._versions:
                self._versions[part] = compat.version_of(part)

    def before_op(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Copy what an ATen op is about to write."""
        written = [
            args[index] if index < len(args) else kwargs.get(name)
            for index, name in _written_arguments(op)
        ]
        for tensor in compat.pytree.tree_leaves(written) if written else ():
            if isinstance(tensor, torch.Tensor):
                self.may_be_written(tensor)

    def restore(self) -> None:
        """Put everything back. It may be called after each of several runs."""
        with torch.no_grad(), compat.without_modes():
            for storage, saved in list(self._storages.items()):
                if storage.nbytes() != saved.nbytes():
                    storage.resize_(saved.nbytes())
                # An input that was only read may lie in read-only memory.
                if not torch.equal(_as_bytes(storage), _as_bytes(saved)):
                    storage.copy_(saved)
            for undo in self._undo:
                undo()
            for tensor, version in list(self._versions.items()):
                if version is not None:
                    compat.set_version(tensor, version)
            for tensor, gradient in list(self._gradients.items()):
                if tensor.grad is not gradient:
                    tensor.grad = gradient


@functools.cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    name = compat.qualified_name(op) or ""
    is_norm = ("batch_norm" in name or "instance_norm" in name) and "backward" not in name
    statistics = [(3, "running_mean"), (4, "running_var")]  # most of their schemas leave these out
    return compat.written_arguments(op) or (statistics if is_norm else [])


def _held_by(value: Any) -> list[Any]:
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
    """A function's, and those of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _instructions(function: Any) -> Iterator[dis.Instruction]:
    return (each for code in _codes(function.__code__) for each in dis.get_instructions(code))


def _is_filled(cell: Any) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def _refill(container: Any, saved: Any) -> None:
    if isinstance(container, dict):
        if not _same(list(container), list(saved)) or not _same(container.values(), saved.values()):
            container.clear()
            for key, item in saved.items():
                container[key] = item
    elif not _same(container, saved):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)


def _same(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(x is y for x, y in zip(a, b, strict=True))


def _repoint(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """Undo ``tensor.data = ...`` and in-place changes of shape."""
    if (tensor.data_ptr(), tensor.shape) != (data.data_ptr(), data.shape):
        tensor.data = data


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
