"""The arguments of `compile`, checked once."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch

from amp_fx import compat
from amp_fx.errors import OptionError, unknown
from amp_fx.library import cuda_graphs
from amp_fx.options import Freeze, Options
from amp_fx.policy import formats
from amp_fx.policy.hardware import Target


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments as the user gave them. A pickle holds only these, and no parsed options."""

    given: Mapping[str, Any]  # the backend's options
    dynamic: bool | None
    fullgraph: bool
    autocast: bool
    cache_dtype: torch.dtype | None
    loss_only: bool = False
    freeze: bool = False
    keep_weights: bool = True

    @classmethod
    def parse(
        cls, given: Mapping[str, Any], dynamic: Any, cache_dtype: Any, **flags: Any
    ) -> "Settings":
        if "options" in given or "backend" in given:
            raise OptionError(
                'compile takes no backend, and options as keywords: compile(model, dtype="bf16").'
            )
        options = Options.parse(given)
        if options.inner == "inductor":
            try:
                compat.inductor_backend(options.mode, options.inductor)
            except RuntimeError as error:  # a value of the wrong type
                raise OptionError(f"Inductor refuses an option: {error}.") from None
        for name, value in {"dynamic": False if dynamic is None else dynamic, **flags}.items():
            if not isinstance(value, bool):
                raise OptionError(unknown(name, value, ["True", "False"]))
        if cache_dtype is not None:
            if (found := formats.find(cache_dtype)) is None or found.is_quantized:
                names = map(formats.short_name, formats.MANAGED)
                raise OptionError(unknown("cache_dtype", cache_dtype, names))
            cache_dtype = found.dtype
        given = {**given, "policy": options.policy}  # a file is read now, and only now
        if flags.get("freeze"):
            if options.inductor.get("freezing"):
                raise OptionError("freeze=True replaces Inductor's freezing. Pass only freeze.")
            keeps = flags.get("keep_weights", True)
            given["freeze"] = Freeze.KEEP_WEIGHTS if keeps else Freeze.FREE_WEIGHTS
        elif not flags.get("keep_weights", True):
            raise OptionError(
                "keep_weights=False needs freeze=True, which makes the copies that replace the "
                "weights."
            )
        return cls(given, dynamic, cache_dtype=cache_dtype, **flags)

    @functools.cached_property
    def options(self) -> Options:
        """Parsed on first use, so that a model loads before its inner backend is registered."""
        return Options.parse(self.given)

    @functools.cached_property
    def cuda_graphs(self) -> bool | None:
        """Whether the options turn CUDA graphs on, or None if they leave that open."""
        return cuda_graphs.asked_by(self.options)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Stored models may lack newer fields, and hold the `options` of an older release.
        fields = dataclasses.fields(self)
        vars(self).update({field.name: state.get(field.name, field.default) for field in fields})

    def low_dtype(self, device: torch.device) -> torch.dtype | None:
        """Return the 16-bit type that the plan gives to float32 matmuls, if it gives one."""
        options = self.options
        target = options.target or Target.of(device)
        if not {device.type, target.device}.issubset(compat.autocast_devices()):
            return None
        fast, dtype = target.fast_dtypes(), options.dtype or target.current_dtype()
        is_weighed = options.cost_model and not options.policy.mimics_autocast
        return dtype if dtype in (fast if is_weighed else formats.HALF) else None
