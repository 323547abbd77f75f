"""The entry point that ``torch.compile(model, backend="amp_fx")`` calls, once for each graph."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.errors import AmpFxWarning, OptionError
from amp_fx.options import Options
from amp_fx.passes import pipeline
from amp_fx.passes.plan import Plan
from amp_fx.policy import Role

_FREEZING = (
    "options={'freezing': True} alone freezes nothing, because Dynamo reads the global setting "
    "while it traces. Set torch._inductor.config.freezing = True, or TORCHINDUCTOR_FREEZING=1."
)


class Backend:
    """Rewrites a Dynamo graph to mixed precision and hands it to the inner backend."""

    __name__ = "amp_fx"

    def __init__(self) -> None:
        self._warned: set[str] = set()
        self._resettable: list[Any] = []

    def __call__(
        self,
        gm: fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        parsed = Options.parse({"mode": mode, **(options or {})})
        plan = pipeline.run(gm, parsed)
        inner, keywords = _inner_backend(parsed, _needed_config(plan, example_inputs))
        if hasattr(inner, "reset") and inner not in self._resettable:
            self._resettable.append(inner)
        if parsed.inductor.get("freezing") and not compat.freezing_is_on():
            self._warn_once([_FREEZING])
        self._warn_once(plan.warnings)
        with compat.backward_without_autocast():
            return inner(gm, example_inputs, **keywords)

    def reset(self) -> None:
        """Called by ``torch.compiler.reset()``."""
        self._warned.clear()
        while self._resettable:
            self._resettable.pop().reset()

    def _warn_once(self, messages: Iterable[str]) -> None:
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(f"amp_fx: {message}", AmpFxWarning, stacklevel=2)


def _needed_config(plan: Plan, inputs: Sequence[Any]) -> dict[str, Any]:
    """Inductor (2.11 to 2.14) fuses a cast into its CPU flex_attention kernel, and then raises."""
    on_cpu = all(t.device.type == "cpu" for t in inputs if isinstance(t, torch.Tensor))
    has_flex = any(d.op == "flex_attention" and d.role is not Role.KEEP for d in plan.walk())
    return {"epilogue_fusion": False} if on_cpu and has_flex else {}


def _inner_backend(
    options: Options, config: dict[str, Any]
) -> tuple[compat.Compiler, dict[str, Any]]:
    """The inner backend and its keywords, which are those that ``torch.compile`` would pass."""
    if options.inner == "inductor":
        try:
            return compat.inductor(options.mode, {**options.inductor, **config}), {}
        except RuntimeError as error:  # a value of the wrong type
            raise OptionError(f"Inductor refuses an option: {error}.") from None
    keywords = {"mode": options.mode != "default" and options.mode, "options": options.inductor}
    return compat.lookup_backend(options.inner), {k: v for k, v in keywords.items() if v}


amp_fx = Backend()
