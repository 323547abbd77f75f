"""One name for each op, whatever its spelling, and what is known about each."""

import functools
import operator
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from amp_fx import compat
from amp_fx.errors import PolicyError, unknown
from amp_fx.policy import data
from amp_fx.policy.tables import AUTOCAST_TABLES, table

_CATALOG = data.read("ops")
_ALIASES: dict[str, str] = _CATALOG["aliases"]
MODULE_OPS: dict[str, str] = _CATALOG["modules"]


def _kind(name: str) -> frozenset[str]:
    return frozenset(_CATALOG["kinds"][name])


# data/ops.toml says what each kind means.
CONVOLUTION = _kind("convolution")
ATTENTION = _kind("attention")
MATMUL = _kind("matmul")
GROUPED_MATMUL = _kind("grouped_matmul")
MATRIX = MATMUL | GROUPED_MATMUL | CONVOLUTION | ATTENTION
VIEW = _kind("view")
VIEW_OR_COPY = _kind("view_or_copy")
ANY_VIEW = VIEW | VIEW_OR_COPY
EXACT = _kind("exact") | ANY_VIEW
REARRANGE = _kind("rearrange")
PICK = _kind("pick")
JOIN = _kind("join")
SOFTMAX = _kind("softmax")
ACTIVATION = _kind("activation")
NORM = _kind("norm")
PROMOTING = _kind("promoting")
FACTORIZATION = _kind("factorization")
CAST = _kind("cast")
METADATA = _kind("metadata")
COMPOSITE = _kind("composite")
OBSERVING = _kind("observing")
HAS_16_BIT_KERNEL = MATRIX | EXACT | NORM | PROMOTING | _kind("other_16_bit")

_PREFIXES = {"torch.ops.aten.", "aten::", "aten.", "torch.nn.functional.", "nn.functional.", "f."}
_PREFIXES |= {"torch.tensor.", "tensor.", "torch.ops.", "torch.", "operator."}
_SUBMODULES = ("linalg", "fft", "special")
_OPERATORS = frozenset(_CATALOG["operators"])


class Op(NamedTuple):
    name: str
    in_place: bool = False

    @property
    def is_custom(self) -> bool:
        return "::" in self.name


def from_name(name: str) -> Op:
    """The op behind the name of a function, a method or an operator."""
    if name.startswith("__") and name.endswith("__"):
        name = name[2:-2]
        if name[0] == "r" and name[1:] in _OPERATORS and name != "rsub":
            name = name[1:]
    if name[0] == "i" and name[1:] in _OPERATORS:
        return Op(_ALIASES.get(name[1:], name[1:]), in_place=True)
    base = name.removesuffix("_")
    return Op(_ALIASES.get(base, base), in_place=base != name or name == "setitem")


@functools.cache
def _functions() -> dict[int, tuple[object, Op]]:
    """Every function of torch's op namespaces, by identity. Holding it keeps its id unique."""
    spaces: list[tuple[str, object]] = [("", s) for s in (F, torch.functional, torch.Tensor)]
    spaces += [("", space) for space in compat.NATIVE_NAMESPACES]
    spaces += [(f"{name}_", getattr(torch, name)) for name in _SUBMODULES]
    found: dict[int, tuple[object, Op]] = {}
    for prefix, space in spaces:
        for name in dir(space):
            if callable(function := getattr(space, name, None)):
                op = from_name(prefix + name)
                if op.name in known_names():
                    found.setdefault(id(function), (function, op))
    for name in (*_OPERATORS, *(f"i{name}" for name in _OPERATORS)):
        if function := getattr(operator, name, None):
            found[id(function)] = function, from_name(name)
    found[id(F.unfold)] = F.unfold, Op("im2col")  # Tensor.unfold is another op, a view
    return found


def from_callable(target: Callable[..., Any]) -> Op | None:
    """The op that `target` runs, or None for a function that is no op."""
    if isinstance(target, compat.HigherOrderOperator):
        return Op(target.name())
    if qualified := compat.qualified_name(target):
        namespace, _, name = qualified.partition("::")
        return from_name(name) if namespace == "aten" else Op(qualified)
    _, op = _functions().get(id(target), (None, None))
    return op


@functools.cache
def known_names() -> frozenset[str]:
    listed = [op for name in ("default", *AUTOCAST_TABLES) for op in table(name)]
    listed += [op for kind in _CATALOG["kinds"].values() for op in kind]
    return frozenset([*listed, *(from_name(name).name for name in compat.aten_names())])


def canonical(spelling: object) -> str:
    """The name of the op that a user means, given as a callable or in any usual spelling."""
    if not isinstance(spelling, str):
        op = from_callable(spelling) if callable(spelling) else None
        if op is None:
            raise PolicyError(
                f"{spelling!r} is no torch op. Give an op or its name, like 'linear'."
            )
        return op.name

    text = spelling.strip()
    prefix = max((p for p in _PREFIXES if text.lower().startswith(p)), key=len, default="")
    first, *rest = text[len(prefix) :].split(".")
    if "::" in first:
        return first  # a custom op, which its library may register later
    if first.lower() in _SUBMODULES and rest:
        first = f"{first}_{rest[0]}"
    elif rest and prefix in ("", "torch.ops.") and hasattr(getattr(torch.ops, first), rest[0]):
        return f"{first}::{rest[0]}"
    if first == "unfold" and (prefix == "f." or prefix.endswith("functional.")):
        return "im2col"
    for name in filter(None, (first, first.lower())):
        if (op := from_name(name)).name in known_names():
            return op.name
    see = "ATen op names such as linear, matmul, conv2d or softmax, and 'namespace::custom_op'"
    message = unknown("op", first, sorted(known_names()), see=see)
    quoted = reprlib.repr(spelling) if len(spelling) > 200 else repr(spelling)
    raise PolicyError(message.replace(repr(first), quoted, 1))
