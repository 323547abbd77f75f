"""`explain`: trace a model once, in isolation, and report on it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from amp_fx import compat, inner
from amp_fx.observe import calls, culprits, record
from amp_fx.observe.blame import BACKWARD, FORWARD
from amp_fx.observe.record import Record
from amp_fx.observe.replay import Replay, TracedGraph, Variant, for_eager_run
from amp_fx.observe.state import Saved
from amp_fx.observe.trial import Trial, Trials
from amp_fx.options import Options
from amp_fx.report import build, kernels, numerics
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
    """Report what ``torch.compile(backend="amp_fx")`` does with ``model(*args, **kwargs)``.

    The model really runs, eagerly, in the caller's grad mode and autocast state. Its weights,
    buffers, gradients and attributes, the arguments, the random state and Dynamo's caches are
    restored afterwards.

    Args:
        model: A module or a function. If it is compiled with amp_fx, its options are the defaults.
        args: The positional arguments of the call, or one tensor.
        kwargs: The keyword arguments of the call.
        numerics: Whether to measure each node against a float32 run, and to find the culprits and
            the first NaN. That run is float32 under autocast and with 16-bit weights too. Backward
            is measured if the output needs a gradient. The model runs up to six times.
        loss: A function from the output to the scalar that backward starts from. It implies
            `numerics`. By default, backward starts from the output's ``loss``, or else its scalars,
            or else a fixed random direction.
        show_kernels: Whether to compile with Inductor and list its kernels. ``kernels=True`` means
            the same.
        **options: The backend's options.

    Returns:
        A report of every decision in every graph.

    Raises:
        OptionError: An argument or an option is not valid, or the model has lazy modules.
    """
    args, kwargs = calls.checked("explain", model, args, kwargs, loss)
    if isinstance(options.get("kernels"), bool):
        show_kernels |= options.pop("kernels")
    parsed = Options.parse(calls.options_of(model) | calls.freeze_of(model) | options)
    session = _Session(parsed, Replay(Saved(model, args, kwargs)), show_kernels)
    with session.replay.compiled(model, on_trace=session.on_trace) as program:
        call = functools.partial(program, *args, **kwargs)
        return session.measure(call, loss) if numerics or loss is not None else session.run(call)


class _Session:
    def __init__(self, options: Options, replay: Replay, show_kernels: bool) -> None:
        self.replay, self._options, self._watch = replay, options, Watch()
        self._inductor = dataclasses.replace(options, inner="inductor") if show_kernels else None
        self._records: dict[TracedGraph, Record] = {}
        # Each traced graph, its rewritten copy, and the programs that Inductor generated for it.
        self._compiles: dict[Record, tuple[TracedGraph, fx.GraphModule, list[Any] | None]] = {}
        self._graph_names: dict[TracedGraph, str] = {}

    def on_trace(self, graph: TracedGraph, inputs: Sequence[Any]) -> None:
        # Every rewrite starts from a copy, so that all give the same names to their new nodes.
        after, programs = compat.clone_graph_module(graph.gm), None
        options = self._inductor or for_eager_run(self._options)
        made = record.rewrite(after, inputs, options, graph)
        if self._inductor is not None:
            programs, plan = kernels.generate(after, inputs, self._inductor, made.plan)
            made = dataclasses.replace(made, plan=plan)
        is_training = torch.is_grad_enabled() and any(
            getattr(t, "requires_grad", 0) for t in inputs
        )
        if is_training and not any(decision.saved for decision in made.plan.walk()):
            plan = inner.with_saved(after, inputs, self._options, made.plan)
            made = dataclasses.replace(made, plan=plan)
        self._records[graph] = made
        self._compiles[made] = graph, after, programs

    def run(self, call: Callable[[], Any]) -> Report:
        """Run the graphs as traced, which works whatever hardware the plan is for."""
        as_traced = Variant(lambda graph: (graph.gm, self._records[graph].plan))
        with self._watch, self.replay.running(as_traced, self._count):
            call()
        return self._watch.report(functools.partial(self._graphs, None))

    def measure(self, call: Callable[[], Any], loss: calls.Loss | None) -> Report:
        trials = Trials(self.replay, call, self._options, loss)
        with self._watch:
            planned = trials.run(on_graph=self._count)
        report = self._watch.report(functools.partial(self._graphs, planned))
        names, policy = self._graph_names, report.checked_policy or self._options.policy
        found = numerics.culprits(culprits.find(trials, planned), names, policy)
        limits = (graph.check.tolerance for graph in report.graphs if graph.check)
        limit = max(filter(None, limits), default=math.inf)
        repair = numerics.best_repair(found, planned.error, limit)
        fault = numerics.first_nonfinite(planned, trials.reference, report.graphs, names)
        return dataclasses.replace(
            report,
            has_numerics=True,
            first_nonfinite=numerics.advised(fault, repair),
            error=planned.error_of(FORWARD),
            gradient_error=planned.error_of(BACKWARD),
            culprits=found,
            repair=repair,
            error_limit=limit,
            is_too_far=planned.error > limit,
        )

    def _count(self, graph: TracedGraph) -> None:
        self._watch.graph_runs(self._records[graph])

    def _graphs(
        self, trial: Trial | None, made: Record, name: str, count: int, served: Iterable[str]
    ) -> Iterator[Graph]:
        traced, after, programs = self._compiles[made]
        self._graph_names[traced] = name
        for graph in build.graphs(made, name, count, served, (traced.gm, after)):
            if programs is not None:
                graph = kernels.attach(graph, programs)
            yield graph if trial is None else numerics.attach(graph, traced, trial)
