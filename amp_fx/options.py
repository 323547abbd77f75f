"""The options of the backend and of `rewrite`, checked once."""

import dataclasses
import enum
import math
import numbers
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from amp_fx import compat
from amp_fx.errors import OptionError, PolicyError, unknown
from amp_fx.policy import Policy, Rule, formats
from amp_fx.policy.formats import Format
from amp_fx.policy.hardware import Target
from amp_fx.policy.tables import BUILT_IN


class Freeze(enum.Enum):
    """The value by which ``amp_fx.compile`` passes on `freeze`. Pickled models name this class."""

    KEEP_WEIGHTS = "keep_weights"
    FREE_WEIGHTS = "free_weights"


@dataclasses.dataclass(frozen=True)
class Options:
    """Parsed options. `Options.parse` builds them."""

    dtype: torch.dtype | None = None  # the `dtype` option, if it names a 16-bit type
    policy: Policy = dataclasses.field(default_factory=Policy)
    cost_model: bool = True
    kernels: str = "auto"
    target: Target | None = None
    inner: str | compat.Compiler = "inductor"
    mode: str | None = None
    inductor: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # Set where a graph runs eagerly, but must get the plan of a compile with these options.
    emulated_options: "Options | None" = None
    format: Format | None = None  # the `dtype` option, if it names a quantized format
    save_dtype: Format | None = None  # the format that activations are saved in for backward
    check: bool = True
    tolerance: float | None = None
    regional: bool = True  # like blocks are compiled once
    freeze: Freeze | None = None

    @property
    def planned(self) -> "Options":
        """The options whose inner backend and kernels the plan is made for."""
        return self.emulated_options or self

    @property
    def runs_custom_ops(self) -> bool:
        """Whether the inner backend can run amp_fx's ops. A user's own is taken to."""
        prefixes = ("inductor", "eager", "aot_eager", "cudagraphs")
        return callable(self.inner) or self.inner.startswith(prefixes)

    @property
    def forces_triton(self) -> bool:
        return self.kernels in ("triton", "amp_fx")

    @property
    def times_kernels(self) -> bool:
        """Whether kernels other than the stock ones may run where autotuning finds them faster."""
        return self.kernels == "auto" and self.cost_model and self.inner == "inductor"

    def with_first(self, rules: Iterable[Rule]) -> "Options":
        """Return a copy with more rules, which the policy's own override."""
        policy = Policy(self.policy.base, (*rules, *self.policy.rules))
        return dataclasses.replace(self, policy=policy)

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        """Check what a user passed. A value of None stands for the option's default."""
        given = dict(given)
        freeze = given.pop("freeze") if isinstance(given.get("freeze"), Freeze) else None
        if names := [name for name in ("freeze", "keep_weights") if name in given]:
            raise OptionError(
                f"{names[0]} is no option of the backend, because it belongs to one model. Pass it "
                "to amp_fx.compile, as in amp_fx.compile(model, freeze=True)."
            )
        ours = {k: _READERS[k](v) for k, v in given.items() if k in _READERS and v is not None}
        if named := ours.pop("dtype", None):
            ours |= {"format": named} if named.is_quantized else {"dtype": named.dtype}
        if "tolerance" in ours and not ours.get("check", True):
            raise OptionError(
                "tolerance is the mark for the first call's check, which check=False turns off. "
                "Pass only one of them."
            )
        theirs = _inductor({k: v for k, v in given.items() if k not in _READERS})
        return cls(**ours, inductor=theirs, freeze=freeze)


def _policy(value: object) -> Policy:
    if isinstance(value, Policy):
        return value
    if isinstance(value, str) and value.strip().lower() in BUILT_IN:
        return Policy.named(value)
    if isinstance(value, os.PathLike) or (
        isinstance(value, str) and (Path(value).suffix or os.path.exists(value))
    ):
        return Policy.load(value)
    see = f"{', '.join(BUILT_IN)}, the path of a TOML file, or an amp_fx.Policy"
    raise PolicyError(unknown("policy", value, BUILT_IN, see=see))


def _flag(kind: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise OptionError(unknown(kind, value, ["True", "False"]))
    return value


def _tolerance(value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and 0 < value < math.inf):
        raise OptionError(f"tolerance must be a positive finite number, not {value!r}.")
    return float(value)


def _save_dtype(value: object) -> Format:
    found = formats.find(value, formats.SAVE_FORMATS)
    if found is None:
        raise OptionError(unknown("save_dtype", value, [row.name for row in formats.SAVE_FORMATS]))
    return found


def _inner(value: Any) -> str | compat.Compiler:
    if callable(value) or value == "inductor":
        return value
    names = [name for name in compat.backend_names() if name != "amp_fx"]
    if value not in names:
        see = "inductor, aot_eager, eager, another of torch.compiler.list_backends(), or a callable"
        raise OptionError(unknown("inner backend", value, names, see=see))
    return value


def _one_of(kind: str, value: object, choices: list[str]) -> str:
    if value not in choices:
        raise OptionError(unknown(kind, value, choices))
    return str(value)


def _inductor(given: dict[str, Any]) -> dict[str, Any]:
    if not given:
        return given
    names = compat.inductor_option_names()
    for key in given:
        if str(key).replace("-", "_") not in names:
            see = f"{', '.join(_READERS)}, and those of torch._inductor.list_options()"
            raise OptionError(unknown("option", key, [*_READERS, *names], see=see))
    return given


_READERS: dict[str, Any] = {
    "dtype": lambda value: formats.parse(value, OptionError),
    "policy": _policy,
    "cost_model": lambda value: _flag("cost_model", value),
    "check": lambda value: _flag("check", value),
    "regional": lambda value: _flag("regional", value),
    "tolerance": _tolerance,
    "save_dtype": _save_dtype,
    "kernels": lambda value: _one_of("kernels", value, ["auto", "amp_fx", "triton", "inductor"]),
    "target": Target.parse,
    "inner": _inner,
    "mode": lambda value: _one_of("mode", value, compat.inductor_mode_names()),
}
