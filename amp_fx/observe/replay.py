"""Trace a program once, then run its graphs eagerly under any options, each time from one state."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn

from amp_fx import compat
from amp_fx.errors import AmpFxError
from amp_fx.observe import dropout
from amp_fx.observe.calls import BACKEND_NAME
from amp_fx.observe.metrics import copy_of
from amp_fx.observe.reference import Float32Values, in_float32
from amp_fx.observe.state import Saved
from amp_fx.options import Options
from amp_fx.passes import pipeline
from amp_fx.passes.graph import examples
from amp_fx.passes.graph.caller import Caller
from amp_fx.passes.plan import Plan
from amp_fx.policy import Rule, formats

Planned = tuple[fx.GraphModule, Plan]
Edit = Callable[["TracedGraph", fx.GraphModule, Plan], None]  # instruments a rewritten graph
GraphHook = Callable[["TracedGraph"], None]
OpHook = Callable[[Any, Any, Any], None]  # takes an op, its arguments and its result


class TracedGraph:
    """A graph as Dynamo traced it, with all that is needed to plan it again at any later time."""

    def __init__(self, gm: fx.GraphModule, caller: Caller) -> None:
        self.gm, self.caller = compat.clone_graph_module(gm), caller
        bodies = (each for each in gm.modules() if isinstance(each, fx.GraphModule))
        values = (t for body in bodies for n in body.graph.nodes for t in examples.tensors_of(n))
        self.has_half_values = any(value.dtype in formats.HALF for value in values)
        self.follows_a_break = caller.is_dynamo_frame and not caller.is_outermost
        self.rules: tuple[Rule, ...] = ()  # those that the first call's check has added

    def rewritten(self, options: Options) -> Planned:
        gm = compat.clone_graph_module(self.gm)
        return gm, pipeline.run(gm, options.with_first(self.rules), self.caller)

    def may_write(self, args: Sequence[Any], plan: Plan) -> Iterator[torch.Tensor]:
        """Yield every input and constant but the parameters that the graph only reads."""
        mutable = {decision.name for decision in plan.decisions if decision.mutable}
        for node, arg in zip(self.gm.graph.find_nodes(op="placeholder"), args, strict=False):
            is_written = any(map(compat.was_written, examples.tensors_of(node)))
            is_read_only = isinstance(arg, nn.Parameter) and not is_written
            if isinstance(arg, torch.Tensor) and (node.name in mutable or not is_read_only):
                yield arg
        for node in self.gm.graph.find_nodes(op="get_attr"):  # as in an optimizer's step
            if isinstance(constant := examples.attribute(self.gm, node), torch.Tensor):
                yield constant


def for_eager_run(options: Options) -> Options:
    """Return options that give the same plan as `options`, and a graph that needs no compiler."""
    return dataclasses.replace(options, inner="eager", emulated_options=options)


@dataclasses.dataclass(frozen=True)
class Variant:
    """What runs in place of each traced graph."""

    graph_for: Callable[[TracedGraph], Planned]
    float32: Float32Values | None = None  # only the reference has them

    @classmethod
    def planned(cls, options: Options, edit: Edit | None = None) -> "Variant":
        """Rewrite each graph under `options`, with stock kernels, when it first runs."""
        options = dataclasses.replace(for_eager_run(options), kernels="inductor")

        @functools.cache
        def graph_for(graph: TracedGraph) -> Planned:
            planned = graph.rewritten(options)
            if edit is not None:
                edit(graph, *planned)
            return planned

        return cls(graph_for)

    @classmethod
    def reference(cls, options: Options, edit: Edit | None = None) -> "Variant":
        """Compute everything in float32, in graphs whose nodes are named as under `options`."""
        return cls(cls.planned(in_float32(options), edit).graph_for, Float32Values())

    def exact(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the value that was computed for a tensor, which in the reference is float32."""
        return self.float32.exact(tensor) if self.float32 else tensor


class Replay:
    """Runs variants of traced graphs, and restores the `saved` state after each run.

    `compiled` collects the graphs of a whole program. A backend that has one graph in hand calls
    `run_graph` itself.
    """

    def __init__(self, saved: Saved) -> None:
        self.saved = saved
        self.graphs: list[TracedGraph] = []
        self._running: tuple[Variant, GraphHook | None]  # set by `running`
        self.is_random = False  # a run has drawn random numbers

    @contextlib.contextmanager
    def compiled(
        self,
        model: Any,
        *,
        root: object = None,
        without_dropout: bool = False,
        on_trace: Callable[[TracedGraph, Sequence[Any]], None] | None = None,
    ) -> Iterator[Callable[..., Any]]:
        """Yield `model` compiled for this replay. Dynamo's caches are restored afterwards.

        Args:
            model: A module or a function. Call what this yields only inside `running`.
            root: The module that names start from, if not the outermost one on the stack.
            without_dropout: Whether dropout in the graphs drops nothing.
            on_trace: It is called inside the backend with each new graph and its example inputs.
        """
        # Dynamo may keep the backend and what it returns. Only this list leads to the model.
        live: list[Any] = [self, root, on_trace]

        def backend(gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            replay, root, on_trace = live
            if without_dropout:
                dropout.disable(gm)
            index = len(replay.graphs)
            replay.graphs.append(TracedGraph(gm, Caller.capture(gm, root=root)))
            if on_trace is not None:
                on_trace(replay.graphs[index], inputs)
            return lambda *args: live[0].run_graph(live[0].graphs[index], args)

        def program(*args: Any, **kwargs: Any) -> Any:
            # Another isolated compile may have been opened since, as when `tune` confirms.
            with own_errors(), torch.compiler.set_stance(force_backend=backend):
                return function(*args, **kwargs)

        backend.__name__ = BACKEND_NAME
        try:
            with compat.isolated(backend) as compile_:
                function = compile_(model)
                yield program
        finally:
            live.clear()

    @contextlib.contextmanager
    def running(
        self,
        variant: Variant,
        on_graph: GraphHook | None = None,
        after_op: OpHook | None = None,
    ) -> Iterator[None]:
        """Run `variant` in this block, and undo every side effect at its end.

        Args:
            variant: What runs in place of each graph.
            on_graph: It is called before each run of a graph.
            after_op: It is called after each op outside the graphs.
        """
        self._running = variant, on_graph
        torch.clear_autocast_cache()  # the reference must see each weight being downcast
        with (
            self.saved,
            variant.float32 or contextlib.nullcontext(),
            _EagerOps(self.saved, after_op),
        ):
            yield
            self.is_random |= self.saved.drew_random_numbers()

    def results(
        self, variant: Variant, call: Callable[[], Any], on_graph: GraphHook | None = None
    ) -> Any:
        """Run `variant`, and return copies of what `call` returns, with no 16-bit tensor."""
        with self.running(variant, on_graph):
            return copy_of(call(), variant.exact)

    def run_graph(self, graph: TracedGraph, args: Sequence[Any]) -> Any:
        """Run the variant of one graph. `report.watch` recognises a graph by this method's name."""
        variant, on_graph = self._running
        if on_graph is not None:
            on_graph(graph)
        float32 = variant.float32 if graph.has_half_values else None
        with compat.without_eager_modes():
            gm, plan = variant.graph_for(graph)
            self.saved.save_gradients(args)
            self.saved.save_values(list(graph.may_write(args, plan)))
            with float32 or contextlib.nullcontext():
                result = gm.forward(*args)
            self.saved.skip_new(result, args)
        return result


class _EagerOps(compat.EagerMode):
    """A dispatch mode that saves what each op outside the graphs is about to write."""

    def __init__(self, saved: Saved, after_op: OpHook | None) -> None:
        super().__init__()
        self._saved, self._after_op = saved, after_op

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._saved.before_op(op, args, kwargs)
        result = op(*args, **kwargs)
        self._saved.skip_new(result, (args, kwargs))
        if self._after_op is not None:
            self._after_op(op, (args, kwargs), result)
        return result


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """Raise amp_fx's errors as they are. Dynamo wraps whatever a backend raises."""
    try:
        yield
    except Exception as error:
        if isinstance(cause := getattr(error, "inner_exception", None), AmpFxError):
            raise cause from None
        raise
