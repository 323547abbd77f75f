"""A model's result as a list of tensors and a JSON tree, from which a package builds it again."""

import collections
import dataclasses
import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from amp_fx.compat import aoti
from amp_fx.errors import OptionError
from amp_fx.packaging import caches

Tree = list[Any]  # a kind, and then what that kind needs


class Output(dict[str, Any]):
    """Stands in for a class of result, such as a ``ModelOutput``, that has not been imported.

    Its fields are read by attribute, by key and by index. One that is None is only an attribute.
    """

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"The result has no {name!r}, only {', '.join(self)}.") from None

    def __getitem__(self, key: Any) -> Any:
        return self.to_tuple()[key] if isinstance(key, int | slice) else super().__getitem__(key)

    def __missing__(self, key: str) -> Any:
        if key == "past_key_values" and "cache" in self:  # transformers has both names
            return self["cache"]
        raise KeyError(key)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


def flatten(value: Any, found: list[Any]) -> Tree:
    """Append the tensors and symbolic numbers of `value` to `found`, and return its tree."""
    if isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
        found.append(value)
        return ["tensor" if isinstance(value, torch.Tensor) else "number", len(found) - 1]
    if value is None or isinstance(value, int | float | str):
        return ["constant", value]
    if caches.is_cache(value):
        return flatten(caches.to_tuples(value, is_input=False), found)
    kind = type(value)
    if kind in (tuple, list, torch.Size):
        return ["list" if kind is list else "tuple", [flatten(item, found) for item in value]]
    if isinstance(value, tuple) and hasattr(value, "__match_args__"):  # torch's return types too
        label, fields = "namedtuple", dict(zip(value.__match_args__, value, strict=True))
    elif dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        label, fields = "dataclass", fields | (dict(value) if isinstance(value, Mapping) else {})
    elif isinstance(value, Mapping):
        return ["dict", [[key, flatten(item, found)] for key, item in value.items()]]
    elif (opened := aoti.children_of(value)) is not None:
        children, spec = opened
        return ["pytree", [flatten(child, found) for child in children], aoti.dumps(spec)]
    else:
        raise OptionError(
            f"A package cannot return a {kind.__name__}. Return tensors, in tuples, lists, dicts "
            "or dataclasses."
        )
    trees = {name: flatten(field, found) for name, field in fields.items()}
    return [label, trees, kind.__module__, kind.__qualname__]


def build(values: Sequence[Any], tree: Tree) -> Any:
    """Undo `flatten`. This imports nothing, so a class that is not there gets a stand-in."""
    kind, content, *rest = tree
    if kind == "tensor":
        return values[content]
    if kind == "number":
        return values[content].item()
    if kind == "constant":
        return content
    if kind == "dict":
        return {key: build(values, item) for key, item in content}
    if kind in ("list", "tuple", "pytree"):
        items = [build(values, item) for item in content]
        if kind == "pytree":
            return aoti.loads(rest[0]).unflatten(items)
        return items if kind == "list" else tuple(items)
    fields = {name: build(values, field) for name, field in content.items()}
    own = _imported(*rest)
    if kind == "namedtuple":
        is_same = getattr(own, "_fields", None) == tuple(fields)
        return (own if is_same else _namedtuple(rest[1], tuple(fields)))(**fields)
    declared = dataclasses.fields(own) if dataclasses.is_dataclass(own) else ()
    if fields and fields.keys() <= {field.name for field in declared if field.init}:
        return own(**fields)
    output = Output({name: field for name, field in fields.items() if field is not None})
    vars(output).update({name: None for name in fields if name not in output})
    return output


def _imported(module: str, qualname: str) -> Any:
    found: Any = sys.modules.get(module)
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return found


@functools.cache
def _namedtuple(qualname: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(qualname.rpartition(".")[2], fields)


# torch's own loader builds the result through this node. Packages hold its name.
spec_of = aoti.register_result("amp_fx.result", build)
