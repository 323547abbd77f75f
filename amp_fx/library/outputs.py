"""Give the caller float32 results where our own autocast block made them 16-bit."""

import copy
import dataclasses
from collections.abc import Iterable, MutableMapping
from typing import Any

import torch


def widened(output: Any, dtype: torch.dtype, inputs: Iterable[Any]) -> Any:
    """A container is copied only if something in it changes. Inputs that come back stay."""
    known = {id(value): value for value in inputs}

    def visit(value: Any) -> Any:
        if id(value) not in known:
            known[id(value)] = value  # ends a cycle
            known[id(value)] = changed(value)
        return known[id(value)]

    def changed(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.float() if value.dtype == dtype else value
        if isinstance(value, tuple | list):
            items = [visit(item) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if isinstance(value, MutableMapping):
            members, put = dict(value), type(value).__setitem__
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            members = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
            put = object.__setattr__  # it may be frozen
        else:
            return value
        new = {key: visit(old) for key, old in members.items() if visit(old) is not old}
        value = copy.copy(value) if new else value
        for key, item in new.items():
            put(value, key, item)
        return value

    return visit(output)
