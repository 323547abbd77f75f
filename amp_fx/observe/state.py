"""Save and restore all that a run can change: attributes, tensors, gradients and random state."""

import collections
import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from amp_fx import compat
from amp_fx.errors import OptionError
from amp_fx.observe import reachable
from amp_fx.observe.metrics import tensors_in
from amp_fx.passes.graph import stack

# The number of plain objects that are followed from a module or an argument. A KV cache takes two.
# More would follow a link back to a trainer, and reach the whole program.
_HOPS = 2
_SEQUENCES = (list, set, collections.deque)


class Saved(contextlib.AbstractContextManager[Any]):
    """The state that can be reached from `roots`. Each ``with`` block restores it at its end.

    Weights are copied only if they are about to be written.
    """

    def __init__(self, *roots: Any) -> None:
        self.tensors: list[torch.Tensor] = []
        self._undo: list[Callable[[], Any]] = []
        self._seen: dict[int, Any] = {}
        self._storages = WeakIdKeyDictionary()  # each with its copy, or None if a run allocated it
        self._versions = WeakIdKeyDictionary()
        self._gradients = WeakIdKeyDictionary()
        self._generators: list[tuple[Callable[[], torch.Tensor], torch.Tensor]] = []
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
            self._undo += reachable.variable_resets(value)
            return [(item, hops - isinstance(item, dict)) for item in reachable.held_by(value)]
        return []

    def _visit_tensor(self, tensor: torch.Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            raise OptionError(
                "The model has lazy modules, which a run would initialise. Call it once first."
            )
        self.tensors.append(tensor)
        self.save_gradients(tensor)
        self._undo.append(functools.partial(_refill, vars(tensor), dict(vars(tensor))))
        if compat.has_data(tensor):
            self._undo.append(functools.partial(_repoint, tensor, tensor.data))

    def _save_random_state(self) -> None:
        self._save_generator(torch.get_rng_state, torch.set_rng_state)
        self._undo.append(functools.partial(random.setstate, random.getstate()))
        if numpy := sys.modules.get("numpy.random"):
            self._undo.append(functools.partial(numpy.set_state, numpy.get_state()))
        devices = {tensor.device for tensor in self.tensors}
        if torch.cuda.is_initialized():
            devices.add(torch.device("cuda", torch.cuda.current_device()))
        for device in devices:
            module = getattr(torch, device.type, None)
            if module is not None and hasattr(module, "get_rng_state"):
                functions = module.get_rng_state, module.set_rng_state
                self._save_generator(*(functools.partial(f, device=device) for f in functions))

    def _save_generator(self, get: Callable[[], torch.Tensor], set_: Callable[..., None]) -> None:
        self._generators.append((get, state := get()))
        self._undo.append(functools.partial(set_, state))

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
        """Return a weight's or a buffer's name in its outermost module, or "" if it is neither."""
        return self._weight_names.get(id(tensor), "")

    @property
    def leaves(self) -> list[torch.Tensor]:
        """The tensors that can get a gradient, among the roots and the inputs of the graphs."""
        return list(self._gradients)

    def save_gradients(self, values: Any) -> None:
        for tensor in tensors_in(values):
            if tensor.is_leaf and tensor.requires_grad:
                self._gradients.setdefault(tensor, tensor.grad)

    def save_values(self, values: Any) -> None:
        """Copy the memory and the version counters of tensors that may be written."""
        for part in _plain_parts(values):
            if (storage := part.untyped_storage()) not in self._storages:
                with compat.without_modes():
                    self._storages[storage] = storage.clone()
            if self._storages[storage] is not None and part not in self._versions:
                self._versions[part] = compat.version_of(part)

    def skip_new(self, results: Any, inputs: Any) -> None:
        """Never save or restore the memory that an op or a graph has just allocated."""
        given = {id(part.untyped_storage()) for part in _plain_parts(inputs)}
        for part in _plain_parts(results):
            if id(storage := part.untyped_storage()) not in given:
                self._storages.setdefault(storage, None)

    def before_op(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Copy what an ATen op is about to write."""
        for index, name in _written_arguments(op):
            self.save_values(args[index] if index < len(args) else kwargs.get(name))

    def wrote_weights(self) -> bool:
        """Whether a trainable tensor has been written in place in this block."""
        trainable = (tensor for tensor in self._gradients if tensor in self._versions)
        return any(compat.version_of(tensor) != self._versions[tensor] for tensor in trainable)

    def drew_random_numbers(self) -> bool:
        """Whether a default generator of torch's has moved in this block."""
        return not all(torch.equal(get(), state) for get, state in self._generators)

    def __exit__(self, *exception: object) -> None:
        with torch.no_grad(), compat.without_modes():
            for storage, saved in list(self._storages.items()):
                if saved is None:
                    continue
                if storage.nbytes() != saved.nbytes():
                    storage.resize_(saved.nbytes())
                # An input that was only read may lie in read-only memory.
                if not torch.equal(_as_bytes(storage), _as_bytes(saved)):
                    storage.copy_(saved)
            torch.clear_autocast_cache()  # it may hold casts of weights that the run had changed
            for undo in self._undo:
                undo()
            for tensor, version in list(self._versions.items()):
                if version is not None:
                    compat.set_version(tensor, version)
            for tensor, gradient in list(self._gradients.items()):
                if tensor.grad is not gradient:
                    tensor.grad = gradient


def _plain_parts(values: Any) -> list[torch.Tensor]:
    return [part for tensor in tensors_in(values) for part in compat.plain_parts(tensor)]


@functools.cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    name = compat.qualified_name(op) or ""
    is_norm = ("batch_norm" in name or "instance_norm" in name) and "backward" not in name
    statistics = [(3, "running_mean"), (4, "running_var")]  # most of their schemas leave these out
    return compat.written_arguments(op) or (statistics if is_norm else [])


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
