"""The arguments that a package was made for, and the check of each call against them.

AOTInductor's code checks nothing: it reads each input with the example's dtype, sizes and strides.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from amp_fx.compat import aoti
from amp_fx.errors import OptionError, unknown
from amp_fx.packaging import caches

Tree = list[Any]  # a kind, and then what that kind needs


def by_name(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return all arguments by name. `names` are those of the positional parameters."""
    named = {names[i] if i < len(names) else f"args_{i}": arg for i, arg in enumerate(args)}
    if twice := named.keys() & kwargs.keys():
        raise OptionError(f"{min(twice)} is given twice: by position and by keyword.")
    return {**named, **kwargs}


def tree_of(value: Any, path: str = "") -> Tree:
    """Describe the containers and constants of an example."""
    if isinstance(value, Tensor):
        return ["tensor", None]
    if isinstance(value, Mapping):
        return ["dict", [[key, tree_of(item, _below(path, key))] for key, item in value.items()]]
    if (items := _items(value)) is not None:
        return ["tuple", [tree_of(item, _below(path, i)) for i, item in enumerate(items)]]
    if not (value is None or isinstance(value, int | float | str)):
        raise OptionError(
            f"A package cannot take {path}, which is a {type(value).__name__}. Pass tensors, "
            "numbers, strings and None, in tuples, lists or dicts."
        )
    return ["constant", repr(value)]


def order_of(tensor: Tensor) -> list[int]:
    """Return the dimensions of a dense tensor, from the outermost in memory."""
    dims, strides = list(range(tensor.dim())), tensor.stride()
    return dims if tensor.is_contiguous() else sorted(dims, key=lambda dim: -strides[dim])


class Signature:
    """Checks a call, and gives its tensors in the order and with the strides that the code reads.

    In `described`, a condition is a Python expression in which ``{0}`` is the first tensor.
    """

    def __init__(self, described: dict[str, Any], device: torch.device) -> None:
        self._names, self._tree = described["names"], described["tree"]
        self._specs = described["tensors"]
        self._devices = [
            device if spec["device"] == device.type else torch.device(spec["device"])
            for spec in self._specs
        ]
        self._written = [i for i, spec in enumerate(self._specs) if spec["is_written"]]
        tensors, scope = (
            [f"t[{i}]" for i in range(len(self._specs))],
            {"math": math, "torch": torch},
        )
        self._conditions = {
            text: eval(f"lambda t: {text.format(*tensors)}", scope)
            for text in described["conditions"]
        }

    def tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        """Return the tensors of a call as they were given, or raise `OptionError`."""
        found = dict(_tensors(by_name(self._names, args, kwargs), self._tree, ""))
        if len(found) != len(self._specs):
            raise OptionError(f"The package takes {len(self._specs)} tensors, not {len(found)}.")
        paths, tensors = list(found), list(found.values())
        for path, tensor, spec, device in zip(
            paths, tensors, self._specs, self._devices, strict=True
        ):
            _check_tensor(path, tensor, spec, device)
        for text, holds in self._conditions.items():
            if not holds(tensors):
                named = (i for i in range(len(paths)) if f"{{{i}}}" in text)
                shapes = " and ".join(
                    _described(paths[i], tensors[i], "stride" in text) for i in named
                )
                raise OptionError(f"The package needs {text.format(*paths)}, but {shapes}.")
        for i in self._written:
            for j, other in enumerate(tensors):
                if i != j and _overlap(tensors[i], other):
                    raise OptionError(
                        f"The package writes to {paths[i]}, so {paths[j]} must not overlap it."
                    )
        return tensors

    def laid_out(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copy each tensor whose dimensions lie in memory otherwise than the example's did."""
        return [_in_order(t, spec["order"]) for t, spec in zip(tensors, self._specs, strict=True)]

    def write_back(self, given: Sequence[Tensor], used: Sequence[Tensor]) -> None:
        """Pass the model's in-place writes from those copies on to the caller's tensors."""
        for i in self._written:
            if used[i] is given[i]:
                torch.autograd.graph.increment_version(given[i])
            else:
                given[i].copy_(used[i])


def _below(path: str, key: Any) -> str:
    return f"{path}[{key!r}]" if path else key


def _items(value: Any) -> Sequence[Any] | None:
    if caches.is_cache(value):
        return caches.to_tuples(value, is_input=True)
    if isinstance(value, tuple | list):
        return value
    opened = aoti.children_of(value)
    return None if opened is None else opened[0]


def _tensors(value: Any, tree: Tree, path: str) -> Iterator[tuple[str, Tensor]]:
    kind, content = tree
    if kind == "constant":
        if isinstance(value, Tensor) or repr(value) != content:
            given = "a tensor" if isinstance(value, Tensor) else repr(value)
            raise OptionError(f"The package was made for {path}={content}, not {given}.")
    elif kind == "dict":
        if not isinstance(value, Mapping):
            raise OptionError(f"{path} must be a dict, not {type(value).__name__}.")
        _check_keys(value, [key for key, _ in content], path)
        for key, item in content:
            yield from _tensors(value[key], item, _below(path, key))
    elif kind == "tuple":
        if (items := _items(value)) is None or len(items) != len(content):
            given = type(value).__name__ if items is None else str(len(items))
            raise OptionError(f"{path} must be a sequence of {len(content)} items, not {given}.")
        for i, item in enumerate(content):
            yield from _tensors(items[i], item, _below(path, i))
    elif isinstance(value, Tensor):
        yield path, value
    elif kind == "tensor":  # and not "any", where a package does not say
        raise OptionError(f"{path} must be a tensor, not {type(value).__name__}.")


def _check_keys(given: Mapping[Any, Any], keys: list[Any], path: str) -> None:
    for key in given:
        if key not in keys:
            message = unknown(f"key of {path}" if path else "argument", key, map(str, keys))
            raise OptionError(f"The package takes only what it was made for. {message}")
    if missing := [_below(path, key) for key in keys if key not in given]:
        raise OptionError(f"The package needs a value for {', '.join(missing)}.")


def _check_tensor(path: str, tensor: Tensor, spec: dict[str, Any], device: torch.device) -> None:
    if not aoti.is_plain(tensor):
        raise OptionError(f"{path} must be a plain dense tensor: not sparse, nested or fake.")
    if str(tensor.dtype) != spec["dtype"]:
        raise OptionError(f"{path} must have dtype {spec['dtype']}, not {tensor.dtype}.")
    if tensor.device != device:
        raise OptionError(f"{path} must be on {device}, not on {tensor.device}.")
    if tensor.dim() != spec["rank"]:
        raise OptionError(f"{path} must have {spec['rank']} dimensions, not {[*tensor.shape]}.")
    # Inductor's own check ends the process, from inside a parallel loop. A GPU would have to wait.
    if (rows := spec.get("embedding_rows")) and tensor.is_cpu and tensor.numel():
        low, high = map(int, tensor.aminmax())
        if low < 0 or high >= rows:
            raise OptionError(
                f"{path} indexes an embedding of {rows} rows, but holds {low if low < 0 else high}."
            )


def _described(path: str, tensor: Tensor, with_strides: bool) -> str:
    return (
        f"{path} has shape {[*tensor.shape]}" + f" and strides {[*tensor.stride()]}" * with_strides
    )


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Whether the ranges of memory that two tensors span meet."""
    if a.device != b.device or not (a.numel() and b.numel()):
        return False
    return a.data_ptr() < _end(b) and b.data_ptr() < _end(a)


def _end(tensor: Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


def _in_order(tensor: Tensor, order: list[int] | None) -> Tensor:
    tensor = tensor.resolve_conj().resolve_neg()
    if order is None or tensor.permute(order).is_contiguous():
        return tensor
    like = {"dtype": tensor.dtype, "device": tensor.device}
    return torch.empty_permuted(tensor.shape, order, **like).copy_(tensor)  # type: ignore[arg-type]
