"""`explain`: trace a model once, in isolation, and report on it."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from amp_fx import compat
from amp_fx.errors import AmpFxError
from amp_fx.observe import calls, record
from amp_fx.observe.blame import BACKWARD, FORWARD
from amp_fx.observe.record import Record
from amp_fx.observe.state import Saved
from amp_fx.observe.trial import Trial
from amp_fx.options import Options
from amp_fx.passes import pipeline
from amp_fx.passes.apply.subgraphs import Subgraphs
from amp_fx.passes.context import Context
from amp_fx.passes.graph import examples, stack
from amp_fx.passes.graph.caller import Caller
from amp_fx.policy import Policy, Rule
from amp_fx.report import build, culprits, kernels, numerics
from amp_fx.report.data import Graph
from amp_fx.report.report import Report
from amp_fx.report.watch import Watch


def explain(
    model: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    numerics: bool = False,
    loss: Callable[[Any], torch.Tensor] | None = None,
    show_kernels: bool = False,
    **options: Any,
) -> Report:
    """Report on ``model(*args, **kwargs)`` under ``torch.compile(backend="amp_fx")``.

    The model really runs, in the caller's grad mode and autocast state. Its state, the arguments,
    the random state and Dynamo's caches are put back afterwards. `options` are the backend's.

    `numerics` measures each node against a float32 run, and backward too where the output needs a
    gradient, and names the `culprits`. `loss` turns the output into the scalar that backward starts
    from, and implies `numerics`.

    `show_kernels`, or ``kernels=True``, compiles with Inductor and lists its kernels.
    """
    args, kwargs = calls.checked("explain", model, args, kwargs, loss)
    if isinstance(options.get("kernels"), bool):
        show_kernels |= options.pop("kernels")
    parsed = Options.parse(calls.options_of(model) | options)
    session = _Session(parsed, Saved(model, args, kwargs), loss, show_kernels)
    return session.explain(model, args, kwargs, numerics or loss is not None)


@dataclasses.dataclass(frozen=True)
class _Traced:
    modules: build.Modules
    programs: list[Any] | None  # what Inductor generated
    written: frozenset[int]  # the positions of the inputs that the graph may write
    context: Callable[[Options], Context]  # to plan it again after the compile


class _Session:
    def __init__(
        self, options: Options, saved: Saved, loss: calls.Loss | None, compiles: bool
    ) -> None:
        self._options, self._loss = options, loss
        self._inductor = dataclasses.replace(options, inner="inductor") if compiles else None
        self._saved, self._watch = saved, Watch(saved.before_op)
        self._traced: dict[Record, _Traced] = {}
        self._leaves = WeakIdKeyDictionary()
        self._names = stack.Names()
        self._graph_names: dict[Record, str] = {}
        self._trial: Trial | None = None
        self._twins: dict[Record, fx.GraphModule] = {}  # with the probes of that trial

    def explain(self, model: Any, args: Any, kwargs: Any, measures: bool) -> Report:
        # Dynamo may keep the backend and what it returns, so they reach the session only by `live`.
        live = [self]
        try:
            with compat.isolated(_backend(live)) as compile_:
                call = functools.partial(compile_(model), *args, **kwargs)
                if measures:
                    return self._measure(call)
                self._run(call)
                return self._watch.report(self._graphs)
        except Exception as error:
            if isinstance(cause := getattr(error, "inner_exception", None), AmpFxError):
                raise cause from None
            raise
        finally:
            live.clear()

    def _measure(self, call: Callable[[], Any]) -> Report:
        reference = self._try(call, numerics.in_float32(self._options), None)
        planned = self._try(call, self._options, reference)
        report = self._watch.report(self._graphs)

        def with_rules(rules: Sequence[Rule]) -> Trial:
            policy = Policy(self._options.policy.base, (*self._options.policy.rules, *rules))
            return self._try(call, dataclasses.replace(self._options, policy=policy), reference)

        return dataclasses.replace(
            report,
            has_numerics=True,
            first_nonfinite=numerics.first_nonfinite(
                planned, reference, report.graphs, self._graph_names, self._saved.name_of
            ),
            error=planned.error_of(FORWARD),
            gradient_error=planned.error_of(BACKWARD),
            culprits=culprits.find(planned, with_rules, self._graph_names),
        )

    def _try(self, call: Callable[[], Any], options: Options, reference: Trial | None) -> Trial:
        self._trial = trial = Trial.of(options, reference, self._saved.name_of)
        self._watch.after_op = trial.after_op
        try:
            self._run(call)
        finally:
            trial.probes.finish()
            self._twins.clear()
        return trial

    def _run(self, call: Callable[[], Any]) -> None:
        self._watch.restart()
        try:
            with self._watch:
                output = call()
                if self._trial is not None:
                    leaves = {id(t): t for t in (*self._saved.tensors, *self._leaves)}
                    self._trial.conclude(output, self._loss, list(leaves.values()))
        finally:
            self._saved.restore()

    def trace(self, gm: fx.GraphModule, inputs: Sequence[Any]) -> Record:
        # Every rewrite starts from a copy, so that all give the same names to their new nodes.
        before, after = compat.clone_graph_module(gm), compat.clone_graph_module(gm)
        made = record.rewrite(after, inputs, self._inductor or _eagerly(self._options))
        programs = None
        if self._inductor is not None:
            programs, plan = kernels.generate(after, inputs, self._inductor, made.plan)
            made = dataclasses.replace(made, plan=plan)
        mutable = {decision.name for decision in made.plan.decisions if decision.mutable}
        written = frozenset(
            position
            for position, node in enumerate(before.graph.find_nodes(op="placeholder"))
            if node.name in mutable or any(map(compat.was_written, examples.tensors_of(node)))
        )
        context = functools.partial(Context.of, caller=Caller.capture(gm), devices=pipeline.DEVICES)
        self._traced[made] = _Traced((before, after), programs, written, context)
        return made

    def _twin(self, made: Record, trial: Trial) -> fx.GraphModule:
        if made not in self._twins:
            traced = self._traced[made]
            twin = compat.clone_graph_module(traced.modules[0])
            options = dataclasses.replace(_eagerly(trial.options), kernels="inductor")
            with compat.without_modes():
                plan = pipeline.rewrite(Subgraphs(), twin, traced.context(options))
            trial.probes.insert(twin, plan, made)
            self._twins[made] = twin
        return self._twins[made]

    def run_graph(self, made: Record, args: Sequence[Any]) -> Any:
        """Without numerics the traced graph runs, which works whatever the plan's target is."""
        traced = self._traced[made]
        self._watch.graph_runs(made)
        with compat.without_eager_modes():
            for position, arg in enumerate(args):
                if isinstance(arg, torch.Tensor):
                    self._saved.may_get_gradient(arg)
                    if arg.is_leaf:
                        self._leaves[arg] = None
                    if position in traced.written or not isinstance(arg, nn.Parameter):
                        self._saved.may_be_written(arg)
            gm = traced.modules[0]
            for node in gm.graph.find_nodes(op="get_attr"):  # as an optimizer's step has
                if isinstance(constant := examples.attribute(gm, node), torch.Tensor):
                    self._saved.may_be_written(constant)
            if self._trial is not None:
                self._trial.probes.caller = self._names.of(stack.modules_in(stack.frames()))
                gm = self._twin(made, self._trial)
            return gm.forward(*args)

    def _graphs(
        self, made: Record, name: str, count: int, served: Iterable[str]
    ) -> Iterator[Graph]:
        traced, self._graph_names[made] = self._traced[made], name
        for graph in build.graphs(made, name, count, served, traced.modules):
            if traced.programs is not None:
                graph = kernels.attach(graph, traced.programs)
            yield graph if self._trial is None else numerics.attach(graph, made, self._trial)


def _eagerly(options: Options) -> Options:
    return dataclasses.replace(options, inner="eager", emulated_options=options)


def _backend(live: list[_Session]) -> Callable[..., Any]:
    def backend(gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        made = live[0].trace(gm, inputs)
        return lambda *args: live[0].run_graph(made, args)

    backend.__name__ = calls.BACKEND_NAME
    return backend
