"""The entry point that ``torch.compile(model, backend="amp_fx")`` calls, once for each graph."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import fx

from amp_fx import compat, inner
from amp_fx.errors import AmpFxWarning
from amp_fx.options import Options
from amp_fx.passes import regions
from amp_fx.report import log, record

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
        made = record.rewrite(gm, example_inputs, parsed)
        log.compiled(made)
        compiler, keywords = inner.build(parsed, made.plan, example_inputs)
        if hasattr(compiler, "reset") and compiler not in self._resettable:
            self._resettable.append(compiler)
        if parsed.inductor.get("freezing") and not compat.freezing_is_on():
            self._warn_once([_FREEZING])
        self._warn_once(made.plan.warnings)
        with compat.backward_without_autocast():
            return record.observable(compiler(gm, example_inputs, **keywords), made)

    def reset(self) -> None:
        """Called by ``torch.compiler.reset()``."""
        self._warned.clear()
        regions.CALLED_BARE.clear()
        while self._resettable:
            self._resettable.pop().reset()

    def _warn_once(self, messages: Iterable[str]) -> None:
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(f"amp_fx: {message}", AmpFxWarning, stacklevel=2)


amp_fx = Backend()
