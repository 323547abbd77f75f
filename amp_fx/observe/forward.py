"""Run one graph's forward pass eagerly, on copies of its inputs, with no dropout and no autograd.

An interpreter does that without copying or recompiling the graph, which is as slow as a run.
"""

import collections
import contextlib
import dataclasses
import math
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn

from amp_fx import compat
from amp_fx.compat import rerun
from amp_fx.observe import dropout, effects, emulate, samples
from amp_fx.observe.metrics import FEW, tensors_in
from amp_fx.observe.reference import Float32Values
from amp_fx.observe.replay import TracedGraph
from amp_fx.observe.samples import Sample
from amp_fx.observe.state import Saved
from amp_fx.passes.graph import examples
from amp_fx.passes.plan import Decision, Plan
from amp_fx.policy import formats, ops

NodeKey = tuple[str, str]  # the path of a subgraph, and a node's name

_OMITTED = object()  # stands for a value that is not computed
_ALWAYS_COPIED_BYTES = 16 << 20
_CALLS_ITS_BODY = ("tag_activation_checkpoint", "wrap_activation_checkpoint", "invoke_subgraph")
_SCALINGS = ("neg", "mul", "div", "truediv", "add", "float", "to")
_MAX_CHOICE_ELEMENTS = 1 << 20
_TIED_INDICES, _TIED_FLAGS = 0.1, 0.01  # the shares that ordinary rounding may flip


@dataclasses.dataclass
class Run:
    """What one forward pass gave. The keys of `outputs` are positions, or names of nodes."""

    outputs: dict[int | str, Sample] = dataclasses.field(default_factory=dict)
    # For a sum or a mean, the size that its terms would give it if their signs were random.
    scales: dict[int | str, float] = dataclasses.field(default_factory=dict)
    choices: dict[tuple[NodeKey, int], torch.Tensor] = dataclasses.field(default_factory=dict)
    largest: dict[tuple[NodeKey, str], float] = dataclasses.field(default_factory=dict)


def by_key(plan: Plan, path: str = "") -> Iterator[tuple[NodeKey, Decision]]:
    yield from (((path, decision.name), decision) for decision in plan.decisions)
    for name, body in plan.subgraphs:
        yield from by_key(body, _below(path, name))


def _below(path: str, body: str) -> str:
    return f"{path}/{body.partition('_variant_')[0]}"  # the variants differ from plan to plan


class Forward:
    """Runs rewrites of one traced graph, each from the same inputs and the same random state.

    Args:
        graph: The graph as traced.
        plan: Its plan.
        args: Its real inputs, which no run changes.
        omitted: Nodes that no run computes. Their inputs count as outputs instead.
        forgives_ties: Whether a run takes the reference's indices and flags if only a few differ.
            A near tie flips under any rounding, and says nothing about an op.
    """

    def __init__(
        self,
        graph: TracedGraph,
        plan: Plan,
        args: Sequence[Any],
        omitted: Collection[fx.Node],
        forgives_ties: bool,
    ) -> None:
        self.graph, self._args, self.forgives_ties = graph, args, forgives_ties
        self.omitted = {node.name for node in omitted}
        before = {arg for node in omitted for arg in node.all_input_nodes}
        self.kept = {n.name for n in before if n.op.startswith("call")} - self.omitted
        self.watched = {
            key: decision.op
            for key, decision in by_key(plan)
            if decision.flops
            and any(map(formats.has_fp16_range, (decision.dtype, decision.result)))
        }
        nodes = graph.gm.graph
        inputs = dict(zip(nodes.find_nodes(op="placeholder"), args, strict=True))
        inputs |= {n: examples.attribute(graph.gm, n) for n in nodes.find_nodes(op="get_attr")}
        tensors = {node: value for node, value in inputs.items() if compat.has_data(value)}
        mutable = {decision.name for decision in plan.decisions if decision.mutable}
        written = [
            node
            for node in tensors
            if node.name in mutable or any(map(compat.was_written, examples.tensors_of(node)))
        ]
        self._written = {compat.storage_id(tensors[node]) for node in written}
        if not any(map(examples.is_float, nodes.output_node().all_input_nodes)):
            self.kept |= {node.name for node in written}
        self._needs_grad = bool(nodes.find_nodes(op="call_function", target=torch.autograd.grad))
        devices = {tensor.device for tensor in tensors.values()}
        used = {dtype for d in plan.walk() if d.flops and (dtype := d.dtype) in formats.HALF}
        self._slow = emulate.slow_dtypes(devices, used)
        self._random = Saved([torch.empty(0, device=d) for d in devices], _generators(inputs))

    def run(self, gm: fx.GraphModule, reference: Run | None, probes: Any = None) -> Run:
        """Run `gm`, a rewrite of the traced graph. With no `reference`, compute all in float32."""
        float32 = Float32Values() if reference is None and self.graph.has_half_values else None
        exact = float32.exact if float32 else torch.Tensor.detach
        state = _State(self, Run(), reference, exact)
        if probes is not None:
            probes.exact = exact
        with (
            self._random,
            self.graph.caller.restored(),
            rerun.unobserved(),
            compat.without_saved_tensor_hooks(),
            warnings.catch_warnings(action="ignore"),  # the real call gives them
        ):
            with emulate.emulating(self._slow), float32 or contextlib.nullcontext():
                interpreter = _Interpreter(gm, state, "")
                result = interpreter.run(
                    *map(state.copy_of, self._args), enable_io_processing=False
                )
            outputs = gm.graph.output_node().args[0]
            pairs = zip(*map(compat.pytree.tree_leaves, (outputs, result)), strict=False)
            for position, (node, value) in enumerate(pairs):
                state.values[position] = value
                state.run.scales[position] = interpreter.scales.get(node, 0.0)
            for name, value in state.values.items():
                if compat.has_data(value) and value.numel() and _is_inexact(value):
                    real = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
                    state.run.outputs[name] = Sample.of(exact(real))
                    if probes is not None:
                        state.steps[name] = probes.made_by.get(value)
        self.steps = state.steps
        return state.run

    def copy_of(self, value: Any, storages: dict[int, torch.UntypedStorage]) -> Any:
        """Return a tensor outside autograd, in new memory unless it is surely only read."""
        if not compat.has_data(value):
            return compat.hint(value)
        storage, key, copy = value.untyped_storage(), compat.storage_id(value), value.data
        is_small = storage.nbytes() <= _ALWAYS_COPIED_BYTES and not isinstance(value, nn.Parameter)
        if key in self._written or is_small:
            with compat.without_modes():
                if key not in storages:
                    storages[key] = storage.clone()
                copy = value.new_empty(0)
                copy.set_(storages[key], value.storage_offset(), value.shape, value.stride())
                copy = copy.conj() if value.is_conj() else copy
        return copy.requires_grad_() if self._needs_grad and value.requires_grad else copy


def _generators(inputs: dict[fx.Node, Any]) -> list[torch.Generator]:
    return [value for value in inputs.values() if isinstance(value, torch.Generator)]


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_complex() or (tensor.is_floating_point() and tensor.element_size() > 1)


class _State:
    """What the interpreters of one run share."""

    def __init__(
        self, forward: Forward, run: Run, reference: Run | None, exact: samples.Exact
    ) -> None:
        self.forward, self.run, self.reference, self.exact = forward, run, reference, exact
        self.values: dict[int | str, Any] = {}
        self.steps: dict[int | str, Any] = {}
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._calls: collections.Counter[NodeKey] = collections.Counter()

    def copy_of(self, value: Any) -> Any:
        return self.forward.copy_of(value, self._storages)

    def choice(self, key: NodeKey, value: torch.Tensor) -> torch.Tensor:
        """Record the reference's indices or flags, or return them in place of nearly equal ones."""
        self._calls[key] += 1
        if self.reference is None:
            self.run.choices[key, self._calls[key]] = value.clone()
            return value
        want = self.reference.choices.get((key, self._calls[key]))
        if want is None or (want.shape, want.dtype) != (value.shape, value.dtype):
            return value
        share = _TIED_FLAGS if value.dtype == torch.bool else _TIED_INDICES
        flipped = int((want != value).sum())
        return want.clone() if 0 < flipped <= max(2, share * value.numel()) else value

    def watch(self, key: NodeKey, args: Sequence[Any], result: Any) -> None:
        """Record the largest operand and the largest result of a matmul."""
        may_add_mask = self.forward.watched[key] == "baddbmm"
        for kind, values in (("an input", args[may_add_mask:3]), ("its result", result)):
            for tensor in samples.tensors_with_data(values):
                if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel():
                    with compat.without_modes():
                        tensor = self.exact(tensor)
                        size = samples.finite_range(
                            (tensor.relu() if may_add_mask else tensor).reshape(-1)
                        )[0]
                    self.run.largest[key, kind] = max(size, self.run.largest.get((key, kind), 0))


class _Interpreter(fx.Interpreter):
    def __init__(self, gm: fx.GraphModule, state: _State, path: str) -> None:
        super().__init__(gm)
        self.extra_traceback = False
        self.scales: dict[fx.Node, float] = {}
        self._state, self._path = state, path
        self._failure: BaseException | None = None
        # A kernel that replaces an omitted node has another name, so all that follows is omitted.
        names = [node.name for node in gm.graph.nodes] if state.forward.omitted and not path else []
        kept = [at for at, name in enumerate(names) if name in state.forward.kept]
        self._after_the_kept = set(names[kept[-1] + 1 :] if kept else names)

    def run_node(self, node: fx.Node) -> Any:
        """After a failure, still leave each mode that the graph has entered, and then raise."""
        if self._failure is not None and node.op == "output":
            raise self._failure
        if self._failure is not None and not effects.is_switch(node):
            return _OMITTED
        try:
            value = self._compute(node)
        except BaseException as failure:
            self._failure = self._failure or failure
            return _OMITTED
        if not self._path and node.name in self._state.forward.kept:
            self._state.values[node.name] = value
        return value if node.users or node.op == "output" else None

    def _compute(self, node: fx.Node) -> Any:
        state, key = self._state, (self._path, node.name)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if not node.op.startswith("call"):
            value = getattr(self, node.op)(node.target, args, kwargs)
            return state.copy_of(value) if node.op == "get_attr" else value
        given = [self.env[arg] for arg in node.all_input_nodes]
        is_omitted = not self._path and node.name in state.forward.omitted
        if node.name in self._after_the_kept and node.users and not effects.is_switch(node):
            is_omitted = True
        if is_omitted or any(value is _OMITTED for value in given):
            return _OMITTED
        if effects.is_observer(node):
            return args[0] if args and examples.tensor(node) is not None else None
        op = _op_of(node)
        if op in _CALLS_ITS_BODY:
            body = _Interpreter(args[0], state, _below(self._path, str(node.args[0].target)))  # type: ignore[union-attr, arg-type]
            return body.run(*args[1 + (op == "invoke_subgraph") :], enable_io_processing=False)
        value = getattr(self, node.op)(node.target, *dropout.without(op, args, kwargs))
        if key in state.forward.watched:
            state.watch(key, args, value)
        if not compat.has_data(value):
            return value
        if value.is_floating_point():
            if value.numel() <= FEW and state.reference is None:
                self._note_scale(node, op, args)
            return value.clone() if op in dropout.LAYERS and value is args[0] else value
        is_choice = state.forward.forgives_ties and value.numel() <= _MAX_CHOICE_ELEMENTS
        if is_choice and not value.is_complex() and any(map(_is_inexact, tensors_in(given))):
            return state.choice(key, value)
        return value

    def _note_scale(self, node: fx.Node, op: str, args: Sequence[Any]) -> None:
        """A sum whose terms cancel by chance has a large relative error, yet nothing is wrong."""
        if op in ("sum", "mean") and args and compat.has_data(args[0]) and args[0].numel():
            with compat.without_modes():
                norm = float(torch.linalg.vector_norm(self._state.exact(args[0]).float()))
            self.scales[node] = norm / args[0].numel() if op == "mean" else norm
        elif op in _SCALINGS and (
            known := [*filter(None, map(self.scales.get, node.all_input_nodes))]
        ):
            factor = next((abs(arg) for arg in args if isinstance(arg, int | float)), 1.0)
            factor = factor if op == "mul" else 1 / factor if "div" in op and factor else 1.0
            if op == "add" or len(samples.tensors_with_data(args)) == 1:
                self.scales[node] = factor * math.hypot(*known)


def _op_of(node: fx.Node) -> str:
    if node.op == "call_method":
        return str(node.target)
    op = ops.from_callable(node.target) if callable(node.target) else None
    return op.name if op else ""
