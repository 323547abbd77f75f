"""Dynamo traces the model once. Each trial rewrites those graphs again and runs them eagerly."""

import contextlib
import dataclasses
import functools
import glob
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.observe import dropout
from amp_fx.options import Options
from amp_fx.passes import pipeline
from amp_fx.passes.apply.subgraphs import Subgraphs
from amp_fx.passes.canonical.inline import inline
from amp_fx.passes.context import Context
from amp_fx.passes.graph import examples, module_names
from amp_fx.passes.graph.caller import Caller
from amp_fx.passes.graph.nodes import ORIGINS_KEY
from amp_fx.passes.plan import Decision, Plan
from amp_fx.policy import Policy, Role, Rule, ops
from amp_fx.tuning.state import State

Key = tuple[str, str]  # a glob on module names, and an op
Edit = Callable[["Graph", fx.GraphModule, Plan], None]
_ATTENTION = "scaled_dot_product_attention"


class _ModuleNames(module_names.ModuleNames):
    """Names modules from the tuned model down, and remembers the modules behind each name."""

    def __init__(self, gm: fx.GraphModule, model: Any) -> None:
        super().__init__(gm)
        if any(caller is model for caller in self._callers):
            while self._callers[0] is not model:  # a module of the user's called `tune`
                del self._callers[0]
        self.named: dict[str, set[module_names.ModuleRef]] = {}

    def name(self, ref: module_names.ModuleRef) -> str:
        name = super().name(ref)
        self.named.setdefault(name, set()).add(ref)
        return name


class Graph:
    def __init__(self, gm: fx.GraphModule, model: Any, options: Options) -> None:
        self.calls = 0  # as traced, over all batches
        self._module_names, self._grad_mode = _ModuleNames(gm, model), torch.is_grad_enabled()
        self._caller = dataclasses.replace(Caller.capture(gm), modules=self._module_names)
        self._globs: dict[str, str] = {}
        self.traced = compat.clone_graph_module(gm)
        self._inlined = compat.clone_graph_module(gm)
        inline(self._inlined, Context.of(options, self._caller, pipeline.DEVICES))

    def rewritten(self, options: Options) -> tuple[fx.GraphModule, Plan]:
        gm = compat.clone_graph_module(self._inlined)
        context = Context.of(options, self._caller, pipeline.DEVICES)
        with compat.without_modes(), torch.set_grad_enabled(self._grad_mode):
            return gm, _with_attention_named(gm, pipeline.rewrite(Subgraphs(), gm, context))

    def key(self, decision: Decision) -> Key:
        """The narrowest rule that reaches a node. After a graph break, blocks share their nodes."""
        name = decision.module
        if name not in self._globs:
            self._globs[name] = next(g for g in _ever_wider(name) if self._holds(g, name))
        return self._globs[name], decision.op or ""

    def _holds(self, pattern: str, name: str) -> bool:
        rule = Rule(Role.FP32, module=pattern or None)
        found = self._module_names.named.get(name, ())
        return all(self._module_names.match(rule, ref) is module_names.Match.YES for ref in found)


def _with_attention_named(gm: Any, plan: Plan) -> Plan:
    """Whether attention is split into matmuls depends on the device, on dropout and on options.

    A rule that names the whole op holds either way.
    """
    inside = {n.name for n in gm.graph.nodes if _ATTENTION in n.meta.get(ORIGINS_KEY, ())}
    parts = [d.name for d in plan.decisions if d.name in inside and d.op in ops.MATRIX]
    bodies = [(n, _with_attention_named(gm.get_submodule(n), body)) for n, body in plan.subgraphs]
    named = plan.changed({name: {"op": _ATTENTION} for name in parts})
    return dataclasses.replace(named, subgraphs=tuple(bodies))


def _ever_wider(name: str) -> Iterator[str]:
    parts = glob.escape(name).split(".")
    yield ".".join(parts)
    for position, part in enumerate(parts):
        if part.isdigit():
            parts[position] = "*"
            yield ".".join(parts)
    for start in range(1, len(parts)):
        yield ".".join(["*", *parts[start:]])
    yield ""


@contextlib.contextmanager
def compiled(model: Any, backend: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """A compile that leaves no trace. `backend` also serves the blocks that the user compiled."""
    with compat.isolated(backend) as compile_:
        function = compile_(compat.uncompiled(model))

        def program(*args: Any, **kwargs: Any) -> Any:
            with torch.compiler.set_stance(force_backend=backend), compat.capturing_everything():
                return function(*args, **kwargs)

        yield program


class Graphs:
    """The model's graphs, and programs that run them."""

    def __init__(self, model: Any, options: Options, state: State) -> None:
        self.all: list[Graph] = []
        # The cost model's vetoes depend on sizes. A policy must hold where there are none.
        self.options = dataclasses.replace(
            options,
            cost_model=False,
            kernels="inductor",
            inner=options.inner if isinstance(options.inner, str) else "eager",
        )
        self._model, self._state = compat.uncompiled(model), state
        self._choose: Callable[[Graph], Callable[..., Any]] | None = None

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        def backend(gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            return self._capture(gm, inputs)

        try:
            with compiled(self._model, backend) as self._compiled:
                yield
        finally:  # Dynamo may keep its cache entries, and through them this object
            vars(self).clear()

    def _capture(self, gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        for node, value in zip(gm.graph.find_nodes(op="placeholder"), inputs, strict=False):
            is_weight = (
                isinstance(value, torch.nn.Parameter) or module_names.owner_of(node) is not None
            )
            if is_weight and isinstance(value, torch.Tensor):
                self._state.include(value)  # a function's modules may be known in no other way
            if isinstance(value, torch.Tensor) and any(
                map(compat.was_written, examples.tensors_of(node))
            ):
                self._state.may_be_written(value)  # perhaps inside a higher-order op
        dropout.disarm(gm)
        self.all.append(graph := Graph(gm, self._model, self.options))

        def run(*args: Any) -> Any:
            assert self._choose is not None
            return self._choose(graph)(*args)

        return run

    def _program(self, choose: Callable[[Graph], Callable[..., Any]]) -> Callable[..., Any]:
        def program(*args: Any, **kwargs: Any) -> Any:
            self._choose = choose
            return self._compiled(*args, **kwargs)

        return program

    def as_traced(self) -> Callable[..., Any]:
        def choose(graph: Graph) -> Callable[..., Any]:
            graph.calls += 1
            return graph.traced.forward

        return self._program(choose)

    def under(self, policy: Policy, edit: Edit | None = None) -> Callable[..., Any]:
        @functools.cache
        def choose(graph: Graph) -> Callable[..., Any]:
            gm, plan = graph.rewritten(dataclasses.replace(self.options, policy=policy))
            if edit is not None:
                edit(graph, gm, plan)
            return gm.forward

        return self._program(choose)
