"""Measure the values and gradients of graphs as they run: first in float32, then as planned."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import fx
from torch.utils.weak import WeakIdKeyDictionary

from amp_fx import compat
from amp_fx.observe import places, samples
from amp_fx.observe.blame import BACKWARD, FORWARD, Step
from amp_fx.observe.places import Key, Place
from amp_fx.observe.samples import Error, Exact, Sample, first_nonfinite, kind, tensors_with_data
from amp_fx.passes.graph.nodes import ITEM
from amp_fx.passes.plan import Plan

_PROBED = "amp_fx_probed"


@dataclasses.dataclass(frozen=True)
class Stats:
    """Statistics of a node's value or gradient, the worst over all of the node's calls.

    For a tensor of more than 32,768 elements, `error` and `underflow` come from a fixed sample of
    that size.

    Attributes:
        error: The L2 error over the spread of float32's value, which includes what the node
            inherits. It is None if the float32 run had no such value.
        largest: The largest finite magnitude.
        underflow: The share of elements that are not zero in float32, but zero or subnormal in
            this dtype.
        nonfinite: The number of elements that are NaN or infinite.
        has_nan: Whether any element is NaN.
    """

    error: float | None
    largest: float
    underflow: float
    nonfinite: int
    has_nan: bool = False

    def worst(self, other: "Stats") -> "Stats":
        """Combine the statistics of two calls.

        Args:
            other: The statistics of the other call.

        Returns:
            The worse value of each attribute.
        """
        errors = [error for error in (self.error, other.error) if error is not None]
        return Stats(
            max(errors, default=None),
            max(self.largest, other.largest),
            max(self.underflow, other.underflow),
            max(self.nonfinite, other.nonfinite),
            self.has_nan or other.has_nan,
        )


@dataclasses.dataclass(frozen=True)
class Fault:
    """The first NaN or infinity in a graph."""

    step: Step
    phase: str
    what: str  # "NaN" or "infinite"
    dtype: torch.dtype
    in_float32: float | None  # the largest magnitude there; not finite if it fails there too
    arrives: bool = False  # a gradient that was not finite before this node
    weight: str = ""  # the name of the weight that was not finite to begin with


@dataclasses.dataclass(frozen=True)
class End:
    """An output, or the gradient of a weight or an input."""

    step: Step | None
    phase: str
    sample: Sample
    error: Error


class Probes:
    """The probes of one run. Those of the reference run have no `reference`."""

    def __init__(self, reference: "Probes | None", name_of: Callable[[torch.Tensor], str]) -> None:
        self.exact: Exact = torch.Tensor.detach
        self.caller = ""  # the module whose graph is running
        self.first_callers: dict[Hashable, str] = {}  # by compile
        self.stats: dict[tuple[Key, str], dict[str, Stats]] = {}  # by node and phase, then caller
        self.steps: list[Step] = []
        self.ends: list[End] = []
        self.weights: dict[tuple[Hashable, str, int], str] = {}  # one for each call of a subgraph
        self.made_by = WeakIdKeyDictionary()  # the step that made each tensor
        self.fault: Fault | None = None
        # The autograd nodes that ran. A pass with create_graph=True is part of forward instead.
        self.finished: set[Any] = set()
        self._reference, self._name_of = reference, name_of
        self._samples: dict[Hashable, Sample] = {}
        self._calls: collections.Counter[Hashable] = collections.Counter()
        self._infinite: dict[Key, bool] = {}
        self._failing: set[tuple[Key, int]] = set()
        self._handles: list[Any] = []
        self._hooked: set[Any] = set()

    def remove(self) -> None:
        """Remove the hooks, and let go of the autograd graph."""
        while self._handles:
            self._handles.pop().remove()
        self._hooked.clear()
        self.finished.clear()
        self.made_by.clear()

    def insert(self, owner: Hashable, gm: fx.GraphModule, plan: Plan, path: str = "") -> None:
        """Put a probe after each node of a rewritten graph and of its subgraphs."""
        for name, body in plan.subgraphs:
            if not getattr(gm, name).meta.get(_PROBED):  # one body may serve several graphs
                self.insert(owner, getattr(gm, name), body, f"{path}/{name}")
        gm.meta[_PROBED] = True
        start = [next(iter(gm.graph.nodes)).prev, *gm.graph.find_nodes(op="placeholder")][-1]
        for node, at in places.of(gm.graph, plan, (owner, path)).items():
            with gm.graph.inserting_after(start if node.op == "placeholder" else node):
                probe = gm.graph.call_function(self._probe(at), (node, *node.all_input_nodes))
            start = probe if node.op == "placeholder" else start
        gm.recompile()

    def _probe(self, at: Place) -> Callable[..., None]:
        def probe(value: Any, *inputs: Any) -> None:
            # Some higher-order ops trace their bodies, and checkpointing runs them again.
            if at.is_uninitialised and compat.has_data(value) and value.is_floating_point():
                value.detach().zero_()
            if compat.in_backward():
                return
            if compat.has_data(value) and value.numel() and not value.is_complex():
                self._forward(at, value, inputs)
            else:  # several results, or a write such as x[i] = y
                self.pass_on(inputs[:1] if at.op == "setitem" else value, inputs)

        return probe

    def pass_on(self, results: Any, inputs: Any) -> None:
        """Record an op that is not measured, so that its results inherit its inputs' errors."""
        given = tensors_with_data(inputs)
        new = [
            t
            for t in tensors_with_data(results)
            if t not in self.made_by or any(t is g for g in given)
        ]
        if new and (sources := self._sources(given)):
            self.steps.append(Step(None, sources))
            self.made_by.update((tensor, self.steps[-1]) for tensor in new)

    def _sources(self, inputs: Any) -> list[Step]:
        return [self.made_by[t] for t in tensors_with_data(inputs) if t in self.made_by]

    def _count(self, name: Hashable) -> int:
        """Return how often `name` has been counted before."""
        self._calls[name] += 1
        return self._calls[name] - 1

    def _forward(self, at: Place, value: torch.Tensor, inputs: Any) -> None:
        call, is_known = self._count(at.key), value in self.made_by
        sources = self._sources(value if is_known and (at.is_input or at.op == ITEM) else inputs)
        self.made_by[value] = step = Step(at, sources, self.caller, call)
        self.steps.append(step)
        self.first_callers.setdefault(at.key[0], self.caller)
        if at.is_input and at.key[1] and (weight := self._name_of(value)):
            self.weights.setdefault((*at.key[:2], call), weight)
        sample, reference = self._measure(step, FORWARD, value)
        if value.grad_fn is not None:
            self._follow(step, value)
        elif value.requires_grad and at.is_input and not is_known:
            name = (at.key, call)
            self._on_gradient(value, lambda gradient: self.end(name, BACKWARD, gradient, step))
        if self._reference is None or not value.is_floating_point():
            return
        self._infinite[at.key] = sample.nonfinite > 0
        if sample.nonfinite and self.fault is None and not self._is_mask(at, value, reference):
            largest = None
            if reference is not None:
                largest = math.nan if reference.nonfinite else reference.largest
            weight = self._name_of(value) if at.is_input else ""
            self.fault = Fault(step, FORWARD, kind(value), value.dtype, largest, weight=weight)

    def end(self, name: Hashable, phase: str, value: torch.Tensor, step: Step | None) -> None:
        """Measure an output, or a gradient that backward ends in."""
        name = name, self._count((name, phase))  # a program may run backward several times
        sample = Sample.of(self.exact(value))
        if self._reference is None:
            self._samples[name] = sample
        elif (want := self._reference._samples.get(name)) is not None:
            error = Error.between(sample, want) if want.shape == sample.shape else Error(1.0)
            self.ends.append(End(step, phase, sample, error))
            if step is not None and phase == BACKWARD:
                step.add(phase, error)

    def ran_backward(self, roots: list[torch.Tensor]) -> bool:
        """Whether the program has run its own backward through the autograd graph of `roots`."""
        return not self.finished.isdisjoint(_autograd_nodes(roots, set()))

    def _is_mask(self, at: Place, value: torch.Tensor, reference: Sample | None) -> bool:
        """Whether the program wrote or was given these infinities, and float32 has them too."""
        if value.isnan().any() or (reference and value.isinf().sum() > reference.masked):
            return False
        if at.is_input:
            return not value.isposinf().any()
        given = [self._infinite.get((*at.key[:2], name)) for name in at.inputs]
        return at.names_infinity or at.is_cast or any(given) or set(given) <= {None}

    def _on_gradient(self, value: torch.Tensor, use: Callable[[torch.Tensor], Any]) -> None:
        def hook(gradient: torch.Tensor | None) -> None:
            if gradient is not None and compat.has_data(gradient) and not gradient.is_complex():
                use(gradient)

        self._handles.append(value.register_hook(_untraced(hook)))

    def _follow(self, step: Step, value: torch.Tensor) -> None:
        """Hook the gradient of `value`, and the autograd nodes that this node added."""
        self._on_gradient(value, functools.partial(self._measure, step, BACKWARD))
        for function in _autograd_nodes([value], self._hooked):
            hook = functools.partial(self._backward, step, function)
            self._handles.append(function.register_hook(_untraced(hook)))

    def _backward(self, step: Step, function: Any, results: Any, given: Any) -> None:
        if not torch.is_grad_enabled():
            self.finished.add(function)
        if self.fault is not None or (bad := first_nonfinite(results, self.exact)) is None:
            return
        assert step.place is not None
        where = (step.place.key, step.call)
        if self._reference is None:
            self._failing.add(where)
            return
        in_float32 = math.nan if where in self._reference._failing else None
        arrives = first_nonfinite(given, self.exact) is not None
        self.fault = Fault(step, BACKWARD, kind(bad), bad.dtype, in_float32, arrives)

    def _measure(self, step: Step, phase: str, value: torch.Tensor) -> tuple[Sample, Sample | None]:
        at, sample = step.place, Sample.of(self.exact(value))
        assert at is not None
        when = phase, step.call, self._count((step, phase))
        if self._reference is None:
            self._samples[at.key, when] = sample
            return sample, None
        want = self._reference._samples.get(((*at.key[:2], at.like), when))
        want = want if want is not None and want.shape == sample.shape else None
        if want is not None:
            step.add(phase, Error.between(sample, want))
        if value.is_floating_point():
            underflow = samples.underflow(want or sample, value.dtype)
            error = step.errors[phase].size if want else None
            stats = Stats(error, sample.largest, underflow, sample.nonfinite, sample.has_nan)
            by_caller = self.stats.setdefault((at.key, phase), {})
            by_caller[step.caller] = stats.worst(by_caller.get(step.caller, stats))
        return sample, want


def _autograd_nodes(values: list[torch.Tensor], seen: set[Any]) -> Iterator[Any]:
    """Yield the autograd nodes behind `values` that are not in `seen`, and add them to it."""
    pending: list[Any] = [value.grad_fn for value in values]
    while pending:
        function = pending.pop()
        if function is not None and function.next_functions and function not in seen:
            seen.add(function)
            yield function
            pending += [earlier for earlier, _ in function.next_functions]


def _untraced(hook: Callable[..., None]) -> Callable[..., None]:
    """Hide a hook from Dynamo, which would compile it if the program itself runs backward."""
    return torch.compiler.disable(lambda *args: hook(*args))
