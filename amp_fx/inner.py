"""The backend that gets the rewritten graph, and the passes that Inductor runs for the plan."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from amp_fx import compat, output_casts, regional, sources
from amp_fx.autotune import cache
from amp_fx.compat import frames, static_inputs
from amp_fx.errors import OptionError
from amp_fx.options import Options
from amp_fx.passes import pipeline, saving
from amp_fx.passes.apply.verify import verified
from amp_fx.passes.device import TAG, AtenPassContext
from amp_fx.passes.graph import examples
from amp_fx.passes.plan import Decision, Plan
from amp_fx.passes.plan.decisions import SavedTensor
from amp_fx.policy import Role

if TYPE_CHECKING:
    from amp_fx.compat.partitioning import Partitioner

_PARTITIONER = "custom_partitioner_fn"
_Changes = dict[str, dict[str, Any]]  # the new fields of each decision, by its tag


class Inner:
    """The compile of one of Dynamo's graphs by the inner backend, whole or in pieces.

    With `lists_saved`, the plan gets what each node keeps for backward even without `save_dtype`.
    """

    def __init__(
        self,
        gm: fx.GraphModule,
        inputs: Sequence[Any],
        options: Options,
        plan: Plan,
        *,
        lists_saved: bool = False,
    ) -> None:
        self._gm, self._inputs, self._options, self._plan = gm, inputs, options, plan
        partitions = (lists_saved or options.save_dtype) and options.inner in saving.INNER_BACKENDS
        has_passes = partitions or options.inner == "inductor"
        self._decisions = dict(_tagged(gm, plan)) if has_passes else {}
        self._backend = functools.partial(_Backend, options, self._decisions, bool(partitions))
        self._whole = self._backend(inputs)
        self.compiler: Any = self._whole.compiler

    def compile(self) -> tuple[Callable[..., Any], Plan]:
        """Return the compiled graph, and the plan with what was chosen inside the compile."""
        upcast = output_casts.remove(self._gm)
        with compat.backward_without_autocast(), static_inputs.declared(self._gm, self._inputs):
            program = self._split()
            if program is None:
                compiled, changes = self._whole.compile(self._gm)
            else:
                changes = {}
                compiled = program.linked(functools.partial(self._region, program, changes))
        return output_casts.restore(compiled, upcast), self._plan.changed(changes)

    def _split(self) -> regional.Program | None:
        if not self._options.regional or self._options.inner != "inductor":
            return None
        # One CUDA graph replays faster than many, and what is frozen or saved must be whole.
        given, names = self.compiler.config, ("triton.cudagraphs", "freezing")
        if frames.saves_compiled_graphs() or any(compat.inductor_setting(n, given) for n in names):
            return None
        return regional.split(self._gm, self._inputs, self._decisions)

    def _region(
        self, program: regional.Program, changes: _Changes, region: regional.Region
    ) -> Callable[..., Any]:
        """Compile a region, and add what was chosen for it to the `changes` of all its blocks."""
        compiled, found = self._backend(region.inputs).compile(region.gm)
        changes.update({tag: found[own] for own, tag in program.like_tags(region) if own in found})
        return compiled


class _Backend:
    """The inner backend, set up for one graph that takes `inputs`."""

    def __init__(
        self,
        options: Options,
        decisions: Mapping[str, Decision],
        partitions: bool,
        inputs: Sequence[Any],
    ) -> None:
        self._inputs = inputs
        self._keys: list[str] = []
        self._saved: dict[str, list[SavedTensor]] = {}  # by tag
        self._keywords: dict[str, Any] = {}
        self._context = AtenPassContext(
            options,
            decisions,
            frozenset(t.device for t in inputs if isinstance(t, torch.Tensor)),
            tuple(i for i, t in enumerate(inputs) if isinstance(t, torch.nn.Parameter)),
        )
        if options.inner != "inductor":
            mode = None if options.mode == "default" else options.mode
            given = {"mode": mode, "options": options.inductor}
            self._keywords = {name: value for name, value in given.items() if value}
            self.compiler = compat.lookup_backend(options.inner)
            if partitions:
                self.compiler = self._partitioner(self._context).aot_eager(options.planned.inner)
            return
        settings = self._settings(self._context)
        if partitions:
            theirs = compat.inductor_setting(_PARTITIONER, settings)
            settings[_PARTITIONER] = self._partitioner(self._context, theirs)
        try:
            self.compiler = compat.inductor_backend(options.mode, settings)
        except RuntimeError as error:  # a value of the wrong type
            raise OptionError(f"Inductor refuses an option: {error}.") from None

    def _partitioner(self, context: AtenPassContext, theirs: Any = None) -> "Partitioner":
        from amp_fx.compat.partitioning import Partitioner
        from amp_fx.passes.saving import saved_tensors

        # A rule can protect a node and leave the graph as it was, so the key needs the plan.
        roles = [(tag, d.role.value, d.by.value) for tag, d in context.decisions.items()]
        self._keys.append(f"{sources.digest()} {context.options.save_dtype!r} {roles}")
        saved = self._saved
        return Partitioner(
            lambda each: saved.update(saved_tensors.shrink(each, context)), self._keys[-1], theirs
        )

    def _settings(self, context: AtenPassContext) -> dict[str, Any]:
        """The user's Inductor options, with the settings and graph passes that the plan needs."""
        from amp_fx.compat.graph_passes import GraphPasses

        settings = {k.replace("-", "_"): value for k, value in context.options.inductor.items()}
        # Inductor (2.11 to 2.14) fuses a cast into its CPU flex_attention kernel, and then raises.
        decisions = context.decisions.values()
        flex = (d.op == "flex_attention" and d.role is not Role.KEEP for d in decisions)
        if any(flex) and all(device.type == "cpu" for device in context.devices):
            settings["epilogue_fusion"] = False
        if context.options.save_dtype:
            # Inductor (2.14) misjudges these backward graphs, and puts every weight gradient last.
            # Each dequantized operand then lives to the end, and BERT's peak grows by half.
            settings.setdefault("reorder_for_peak_memory", False)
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

    def compile(self, gm: fx.GraphModule) -> tuple[Callable[..., Any], _Changes]:
        """Return the compiled graph, and what was chosen inside the compile."""
        given = [examples.tensors_of(n) for n in gm.graph.find_nodes(op="placeholder")]
        shapes = [(t.dtype, t.shape, t.requires_grad) for each in given for t in each]
        key = repr((self._keys, gm.code, shapes, compat.inductor_setting("freezing")))
        compiled = self.compiler(gm, self._inputs, **self._keywords)
        if not self._keys:
            return compiled, {}
        # A graph that Inductor's cache serves runs none of our passes.
        rows = {tag: [*map(dataclasses.astuple, each)] for tag, each in self._saved.items()}
        found: Any = {"kernels": self._context.kernels, "saved": rows}
        if any(found.values()):
            cache.write(key, found)
        else:
            found |= cache.read(key) or {}
        changes = {tag: dict(fields) for tag, fields in found["kernels"].items()}
        for tag, tensors in found["saved"].items():
            saved = tuple(SavedTensor(tuple(shape), *rest) for shape, *rest in tensors)
            changes.setdefault(tag, {})["saved"] = saved
        return compiled, changes


def with_saved(gm: fx.GraphModule, inputs: Sequence[Any], options: Options, plan: Plan) -> Plan:
    """Add to the plan of a rewritten graph what each node keeps for backward, and generate no code.

    This partitions the ops that Inductor would, but without its passes over the joint graph.
    """
    if options.inner not in saving.INNER_BACKENDS:
        return plan
    eager = dataclasses.replace(
        options, inner="aot_eager", mode=None, inductor={}, emulated_options=options
    )
    return Inner(compat.clone_graph_module(gm), inputs, eager, plan, lists_saved=True).compile()[1]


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
