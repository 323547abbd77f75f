"""The entry point that ``torch.compile(model, backend="amp_fx")`` calls, once for each graph."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import fx

from amp_fx import compat
from amp_fx.errors import AmpFxWarning
from amp_fx.freezing.graphs import Frozen
from amp_fx.inner import Inner
from amp_fx.observe import check, deferred, record
from amp_fx.observe.replay import TracedGraph
from amp_fx.observe.verdict import Verdict, warnings_for
from amp_fx.options import Options
from amp_fx.passes import pipeline
from amp_fx.passes.graph.caller import Caller

_FREEZING = (
    "options={'freezing': True} alone freezes nothing, because Dynamo reads the global setting "
    "while it traces. Use amp_fx.compile(model, freeze=True), or set "
    "torch._inductor.config.freezing = True."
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
        graph = None
        if not check.why_off(parsed):
            graph = TracedGraph(gm, Caller.capture(gm, target=parsed.target))
        made = record.rewrite(gm, example_inputs, parsed, graph)
        if frozen := parsed.freeze and Frozen(gm, example_inputs, made.plan, parsed):
            gm, example_inputs = frozen.gm, frozen.inputs
            pipeline.PLANS[gm] = made.plan
        inner = Inner(gm, example_inputs, parsed, made.plan)
        if hasattr(inner.compiler, "reset") and inner.compiler not in self._resettable:
            self._resettable.append(inner.compiler)
        if parsed.inductor.get("freezing") and not compat.inductor_setting("freezing"):
            self.warn_once([_FREEZING])
        self.warn_once([*made.plan.warnings, *warnings_for(made.check, parsed.tolerance)])
        try:
            compiled, pipeline.PLANS[gm] = inner.compile()
        finally:  # a log is wanted most where the inner backend fails
            made = dataclasses.replace(made, plan=pipeline.PLANS[gm])
            for subscriber in record.ON_COMPILE:
                subscriber(made)
        if frozen:
            compiled = frozen.wrap(compiled, made.check)
        if graph is not None and made.check.verdict is Verdict.PENDING:
            waiting = graph, made.plan, parsed, made.check
            compiled = deferred.Deferred(compiled, *waiting, self.warn_once)
        return record.observable(compiled, made)

    def reset(self) -> None:
        """Called by ``torch.compiler.reset()``."""
        self._warned.clear()
        deferred.forget()
        while self._resettable:
            self._resettable.pop().reset()

    def warn_once(self, messages: Iterable[str]) -> None:
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(f"amp_fx: {message}", AmpFxWarning, stacklevel=2)


amp_fx = Backend()
