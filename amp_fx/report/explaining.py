"""`explain`: trace a model once, in isolation, and report on it."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from amp_fx import compat
from amp_fx.errors import AmpFxError, OptionError
from amp_fx.observe import record
from amp_fx.observe.probes import Probes
from amp_fx.observe.record import Record
from amp_fx.observe.state import Saved
from amp_fx.options import Options
from amp_fx.passes import pipeline
from amp_fx.passes.graph import examples, stack
from amp_fx.report import build, kernels, numerics
from amp_fx.report.data import Graph, NonFinite
from amp_fx.report.report import Report
from amp_fx.report.watch import BACKEND_NAME, Watch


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
    gradient. `loss` turns the output into the scalar that backward starts from, and implies
    `numerics`. `show_kernels`, or ``kernels=True``, compiles with Inductor and lists its kernels.
    """
    args, kwargs = _checked(model, args, kwargs)
    if loss is not None and not callable(loss):
        raise OptionError(f"loss must be a function of the output, not {type(loss).__name__}.")
    if isinstance(options.get("kernels"), bool):
        show_kernels |= options.pop("kernels")
    parsed = Options.parse(_options_of(model) | options)
    session = _Session(parsed, Saved(model, args, kwargs), numerics or bool(loss), show_kernels)
    return session.explain(model, args, kwargs, loss)


def _checked(model: object, args: Any, kwargs: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if not callable(model):
        raise OptionError(f"explain needs a module or a function, not {type(model).__name__}.")
    if isinstance(args, torch.Tensor):
        args = (args,)
    if isinstance(args, Mapping):
        raise OptionError("args must be a tuple. Pass a dict of keyword arguments as kwargs=.")
    if not isinstance(args, tuple | list):
        raise OptionError(f"args must be a tuple of example inputs, not {type(args).__name__}.")
    if not isinstance(kwargs, Mapping | None):
        raise OptionError(f"kwargs must be a dict, not {type(kwargs).__name__}.")
    return args, kwargs or {}


def _options_of(model: object) -> dict[str, Any]:
    """The options that a model was compiled with, if that was with amp_fx."""
    backend, keywords = compat.compiled_with(model)
    if getattr(backend, "__name__", "") != BACKEND_NAME:
        return {}
    return {"mode": keywords.get("mode"), **keywords.get("options", {})}


@dataclasses.dataclass(frozen=True)
class _Traced:
    modules: build.Modules
    programs: list[Any] | None  # what Inductor generated
    twins: build.Modules | None  # with probes: in float32, and as planned
    written: frozenset[int]  # the positions of the inputs that the graph may write


class _Session:
    def __init__(self, options: Options, saved: Saved, measures: bool, compiles: bool) -> None:
        self._eager = dataclasses.replace(options, inner="eager", rehearses=options)
        self._inductor = dataclasses.replace(options, inner="inductor") if compiles else None
        self._saved, self._watch = saved, Watch(saved.before_op)
        self._probes = Probes() if measures else None
        self._traced: dict[Record, _Traced] = {}
        self._leaves = WeakIdKeyDictionary()
        self._names = stack.Names()
        self._callers: dict[Record, list[str]] = collections.defaultdict(list)
        self._nonfinite: NonFinite | None = None

    def explain(self, model: Any, args: Any, kwargs: Any, loss: Any) -> Report:
        # Dynamo may keep the backend and what it returns, so they reach the session only by `live`.
        live = [self]
        backend = _backend(live)
        try:
            with compat.isolated(backend) as compile_:
                compiled = compile_(model)
                for _ in range(2 if self._probes else 1):
                    self._run(compiled, args, kwargs, loss)
        except Exception as error:
            if isinstance(cause := getattr(error, "inner_exception", None), AmpFxError):
                raise cause from None
            raise
        finally:
            live.clear()
        report = self._watch.report(self._graphs)
        return dataclasses.replace(
            report, has_numerics=self._probes is not None, first_nonfinite=self._nonfinite
        )

    def _run(self, compiled: Any, args: Any, kwargs: Any, loss: Any) -> None:
        self._watch.restart()
        self._callers.clear()
        try:
            with self._watch:
                output = compiled(*args, **kwargs)
                if self._probes is not None and not self._probes.saw_backward:
                    leaves = {id(t): t for t in (*self._saved.tensors, *self._leaves)}
                    numerics.run_backward(output, loss, list(leaves.values()))
        finally:
            if self._probes is not None:
                self._probes.next_run()
            self._saved.restore()

    def trace(self, gm: fx.GraphModule, inputs: Sequence[Any]) -> Record:
        # Every rewrite starts from a copy, so that all give the same names to their new nodes.
        before, after = compat.clone_graph_module(gm), compat.clone_graph_module(gm)
        made = record.rewrite(after, inputs, self._inductor or self._eager)
        twins = programs = None
        if self._inductor is not None:
            programs, plan = kernels.generate(after, inputs, self._inductor, made.plan)
            made = dataclasses.replace(made, plan=plan)
        if self._probes is not None:
            twins = (
                self._probed(gm, numerics.in_float32(self._eager), made),
                self._probed(gm, self._eager, made),
            )
        mutable = {decision.name for decision in made.plan.decisions if decision.mutable}
        written = frozenset(
            position
            for position, node in enumerate(before.graph.find_nodes(op="placeholder"))
            if node.name in mutable or any(map(compat.was_written, examples.tensors_of(node)))
        )
        self._traced[made] = _Traced((before, after), programs, twins, written)
        return made

    def _probed(self, gm: fx.GraphModule, options: Options, made: Record) -> fx.GraphModule:
        assert self._probes is not None
        twin = compat.clone_graph_module(gm)
        plan = pipeline.run(twin, dataclasses.replace(options, kernels="inductor"))
        self._probes.insert(twin, plan, made)
        return twin

    def run_graph(self, made: Record, args: Sequence[Any]) -> Any:
        """Without numerics the traced graph runs, which works whatever the plan's target is."""
        traced = self._traced[made]
        self._watch.graph_runs(made)
        self._callers[made].append(self._names.of(stack.modules_in(stack.frames())))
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
            if self._probes is not None and traced.twins is not None:
                gm = traced.twins[0 if self._probes.is_reference else 1]
            return gm.forward(*args)

    def _graphs(
        self, made: Record, name: str, calls: int, served: Iterable[str]
    ) -> Iterator[Graph]:
        traced = self._traced[made]
        for graph in build.graphs(made, name, calls, served, traced.modules):
            if traced.programs is not None:
                graph = kernels.attach(graph, traced.programs)
            if self._probes is not None:
                graph = numerics.attach(graph, made, self._probes)
                fault, callers = self._probes.fault, self._callers[made]
                caller = callers[min(fault.call if fault else 0, len(callers) - 1)]
                self._nonfinite = self._nonfinite or numerics.locate(graph, made, fault, caller)
            yield graph


def _backend(live: list[_Session]) -> Callable[..., Any]:
    def backend(gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        made = live[0].trace(gm, inputs)
        return lambda *args: live[0].run_graph(made, args)

    backend.__name__ = BACKEND_NAME
    return backend
