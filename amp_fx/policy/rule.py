"""A user's rule: which nodes it matches, and the role that it gives them."""

import dataclasses
from typing import Any

import torch

from amp_fx import compat
from amp_fx.errors import PolicyError, unknown
from amp_fx.policy import formats, globs, ops
from amp_fx.policy.formats import Format
from amp_fx.policy.tables import LOW_ROLES, Role

_MATCHERS = ("op", "module", "module_type", "source", "device")


@dataclasses.dataclass(frozen=True)
class Rule:
    """Gives `role` to the nodes that match every field that is set.

    `Policy.with_rule` and `Rule.parse` build one and check its fields.

    Attributes:
        role: The role that the nodes get.
        op: An ATen op such as ``"linear"``, or a custom op as ``"namespace::name"``.
        module: A glob on ``named_modules()`` names. It also matches all that is inside a module.
        module_type: The name of a module's class, or of one of its bases.
        device: A device type, such as ``"cuda"``.
        dtype: The format of a ``low`` or ``low_inputs`` role.
        reason: Text that plans and reports quote.
        source: The end of a file's path, and optionally a line, such as ``"model.py:12"``.
    """

    role: Role
    op: str | None = None
    module: str | None = None
    module_type: str | None = None
    device: str | None = None
    dtype: torch.dtype | None = None
    reason: str | None = None
    source: str | None = None
    _format: Format | None = dataclasses.field(default=None, repr=False)  # if `dtype` is ambiguous

    @classmethod
    def parse(cls, /, **fields: Any) -> "Rule":
        """Build a rule, with each field checked and normalized, so that equal rules compare equal.

        Args:
            **fields: The attributes above. `op` may also be a function, `module_type` a class, and
                `dtype` any usual spelling.

        Raises:
            PolicyError: A field is unknown or invalid, or `role` is missing.
        """
        for key in fields:
            if key not in _READERS:
                raise PolicyError(unknown("rule key", key, _READERS))
        read = {key: _READERS[key](value) for key, value in fields.items() if value is not None}
        if "role" not in read:
            raise PolicyError(f"A rule needs a role. Valid choices: {', '.join(Role)}.")
        if "dtype" in read and read["role"] not in LOW_ROLES:
            raise PolicyError(f"A dtype goes with role low or low_inputs, not {read['role']}.")
        if named := read.get("dtype"):
            if named.is_quantized and read["role"] is not Role.LOW:
                raise PolicyError(f"An 8-bit dtype goes with role low, not {read['role']}.")
            read["dtype"] = named.dtype
            read["_format"] = None if named == formats.find(named.dtype) else named
        return cls(**read)

    @property
    def format(self) -> Format | None:
        """The number format that `dtype` names."""
        return self._format or formats.find(self.dtype)

    def fields(self) -> dict[str, str]:
        """The fields that are set, as the text that `parse` reads back."""
        values = {key: getattr(self, key) for key in _READERS}
        values["dtype"] = self._format or (self.dtype and formats.name_of(self.dtype))
        return {key: str(value) for key, value in values.items() if value is not None}

    def matches_name(self, name: str) -> bool:
        """Whether the `module` glob matches a module or one of its ancestors.

        Args:
            name: The module's ``named_modules()`` name.
        """
        if self.module is None:
            return True
        if globs.needs(self.module)[1] not in name:
            return False
        return any(globs.matches(ancestor, self.module) for ancestor in globs.ancestors(name))

    def matches_source(self, place: str) -> bool:
        """Whether `source` matches a line of code.

        Args:
            place: The line, as ``file:line``.
        """
        path = "/" + place.replace("\\", "/")
        wanted = "/" + (self.source or "").lstrip("/")
        return not self.source or path.endswith(wanted) or path.rpartition(":")[0].endswith(wanted)

    def __str__(self) -> str:
        matchers = [f"{key}={value!r}" for key, value in self.fields().items() if key in _MATCHERS]
        suffix = f" in {self.format}" if formats.is_quantized(self.format) else ""
        return f"{' '.join(matchers) or 'everything'} -> {self.role}{suffix}"


def _text(key: str, value: object) -> str:
    if not isinstance(value, str):
        raise PolicyError(f"A rule's {key} must be a string, not {value!r}.")
    return value.strip()


def _role(value: object) -> Role:
    name = _text("role", value).lower().replace("-", "_").replace(" ", "_")
    if name.removeprefix("torch.") in ("float32", "f32"):
        return Role.FP32
    if formats.is_low(name):
        raise PolicyError(f'{value!r} is no role. Write role = "low" and dtype = "{value}".')
    if name not in list(Role):
        raise PolicyError(unknown("role", value, map(str, Role)))
    return Role(name)


def _module(value: object) -> str:
    parts = _text("module", value).split(".")
    return ".".join(part for part in parts if part not in compat.WRAPPER_NAMES)


def _module_type(value: object) -> str:
    if isinstance(value, type) and issubclass(value, torch.nn.Module):
        return f"{value.__module__}.{value.__qualname__}"
    return _text("module_type", value)


def _device(value: object) -> str:
    name = value.type if isinstance(value, torch.device) else _text("device", value).lower()
    if name not in compat.autocast_devices():
        raise PolicyError(unknown("device", value, compat.autocast_devices()))
    return name


_READERS: dict[str, Any] = {
    "op": ops.canonical,
    "module": _module,
    "module_type": _module_type,
    "source": lambda value: _text("source", value).replace("\\", "/"),
    "device": _device,
    "role": _role,
    "dtype": lambda value: formats.parse(value, PolicyError),
    "reason": lambda value: _text("reason", value),
}
