"""The backend that gets the rewritten graph, and the passes that Inductor runs for the plan."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from amp_fx import compat, output_casts, sources
from amp_fx.autotune import cache
from amp_fx.errors import OptionError
from amp_fx.options import Options
from amp_fx.passes import pipeline
from amp_fx.passes.apply.verify import verified
from amp_fx.passes.device import TAG, AtenPassContext
from amp_fx.passes.graph import examples
from amp_fx.passes.plan import Decision, Plan
from amp_fx.policy import Role


class Inner:
    """One compile by the inner backend."""

    def __init__(
        self, gm: fx.GraphModule, inputs: Sequence[Any], options: Options, plan: Plan
    ) -> None:
        self._gm, self._inputs, self._plan = gm, inputs, plan
        self._keys: list[str] = []
        self._context: AtenPassContext | None = None
        if options.inner != "inductor":
            mode = None if options.mode == "default" else options.mode
            given = {"mode": mode, "options": options.inductor}
            self._keywords = {name: value for name, value in given.items() if value}
            self.compiler = compat.lookup_backend(options.inner)
            return
        self._keywords = {}
        self._context = AtenPassContext(
            options,
            dict(_tagged(gm, plan)),
            frozenset(t.device for t in inputs if isinstance(t, torch.Tensor)),
            tuple(i for i, t in enumerate(inputs) if isinstance(t, torch.nn.Parameter)),
        )
        settings = self._settings(self._context)
        try:
            self.compiler = compat.inductor_backend(options.mode, settings)
        except RuntimeError as error:  # a value of the wrong type
            raise OptionError(f"Inductor refuses an option: {error}.") from None

    def _settings(self, context: AtenPassContext) -> dict[str, Any]:
        """The user's Inductor options, with the settings and graph passes that the plan needs."""
        from amp_fx.compat.graph_passes import GraphPasses

        settings = {k.replace("-", "_"): value for k, value in context.options.inductor.items()}
        # Inductor (2.11 to 2.14) fuses a cast into its CPU flex_attention kernel, and then raises.
        flex = (d.op == "flex_attention" and d.role is not Role.KEEP for d in self._plan.walk())
        if any(flex) and all(device.type == "cpu" for device in context.devices):
            settings["epilogue_fusion"] = False
        for stage, passes in (("joint", pipeline.JOINT), ("post_grad", pipeline.POST_GRAD)):
            hook = f"{stage}_custom_post_pass"
            keys = {each.run: key for each in passes if (key := each.key(context)) is not None}
            if keys:
                theirs = settings.get(hook) or compat.inductor_setting(hook) or []
                ours = verified([functools.partial(_run, run, context) for run in keys])
                names = [f"{run.__module__}.{run.__name__}" for run in keys]
                self._keys.append(
                    " ".join([sources.digest(), *names, *dict.fromkeys(keys.values())])
                )
                theirs = theirs if isinstance(theirs, list | tuple) else [theirs]
                settings[hook] = GraphPasses(theirs, [ours], self._keys[-1])
        return settings

    def compile(self) -> tuple[Callable[..., Any], Plan]:
        """Return the compiled graph, and the plan with the kernels chosen inside Inductor."""
        given = [examples.tensors_of(n) for n in self._gm.graph.find_nodes(op="placeholder")]
        shapes = [(t.dtype, t.shape, t.requires_grad) for each in given for t in each]
        key = repr((self._keys, self._gm.code, shapes, compat.inductor_setting("freezing")))
        upcast = output_casts.remove(self._gm)
        with compat.backward_without_autocast():
            compiled = self.compiler(self._gm, self._inputs, **self._keywords)
        compiled = output_casts.restore(compiled, upcast)
        if self._context is None or not self._keys:
            return compiled, self._plan
        # A graph that Inductor's cache serves runs none of our passes.
        if kernels := self._context.kernels:
            cache.write(key, {"kernels": kernels})
        return compiled, self._plan.changed(kernels or (cache.read(key) or {}).get("kernels", {}))


def _run(
    run: Callable[[fx.Graph, AtenPassContext], None], context: AtenPassContext, graph: fx.Graph
) -> None:
    run(graph, context)


def _tagged(gm: Any, plan: Plan, path: str = "") -> Iterator[tuple[str, Decision]]:
    """Yield each decision with its tag, and put that tag on its node."""
    nodes = {node.name: node for node in gm.graph.nodes if node.op.startswith("call")}
    for decision in plan.decisions:
        node = nodes.get(decision.name)
        if node is not None and not isinstance(node.target, compat.HigherOrderOperator):
            node.meta["custom"] = {**node.meta.get("custom", {}), TAG: path + decision.name}
        yield path + decision.name, decision
    for name, body in plan.subgraphs:
        yield from _tagged(getattr(gm, name), body, f"{path}{name}/")
