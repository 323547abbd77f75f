"""Measure the values and gradients of graphs as they run: first in float32, then as planned."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.plan import Plan

SAMPLE = 1 << 15  # elements kept of each float32 value, so that memory does not grow with the batch
_MASK = 1e38  # float32's minimum stands for -inf in masks
_PROBED = "amp_fx_probed"
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}

Key = tuple[Hashable, str, str]  # the compile, the path of a subgraph in it, and the node


@dataclasses.dataclass(frozen=True)
class Stats:
    """A value in a real run, beside the same value in a float32 run."""

    error: float | None  # relative L2; None if the float32 run had no such value
    largest: float  # the largest finite magnitude
    underflow: float  # the share that is not zero in float32, yet below the dtype's normal range
    nonfinite: int  # how many elements are NaN or infinite


@dataclasses.dataclass(frozen=True)
class Fault:
    key: Key  # of the planned node that is to blame
    phase: str
    what: str  # "NaN" or "infinite"
    dtype: torch.dtype
    in_float32: float | None  # the largest magnitude there; not finite if it fails there too
    arrives: bool = False  # a gradient that was not finite before this node
    call: int = 0
    operand: str = ""  # the input that became infinite as it was rounded for the node


@dataclasses.dataclass(frozen=True)
class _Reference:
    shape: torch.Size
    sample: torch.Tensor
    largest: float
    infinite: int
    is_finite: bool


@dataclasses.dataclass(frozen=True)
class _Probed:
    key: Key
    like: str  # the node of the float32 graph that holds the same value
    blamed: Key  # the node itself or, for one that the rewrite added, a planned neighbour
    inputs: tuple[str, ...]
    names_infinity: bool
    is_input: bool
    is_uninitialised: bool


class Probes:
    def __init__(self) -> None:
        self.is_reference = True
        self.stats: dict[tuple[Key, str], Stats] = {}  # by node and phase, the worst of all calls
        self.fault: Fault | None = None
        self.saw_backward = False
        self._references: dict[tuple[Key, str, int], _Reference] = {}
        self._calls: collections.Counter[Key] = collections.Counter()
        self._infinite: dict[Key, bool] = {}
        self._failing_in_float32: set[tuple[Key, int]] = set()
        self._handles: list[Any] = []
        self._hooked: set[Any] = set()

    def next_run(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._hooked.clear()
        self._calls.clear()
        self.is_reference = self.saw_backward = False

    def insert(self, gm: fx.GraphModule, plan: Plan, owner: Hashable, path: str = "") -> None:
        """Put a probe after each node of a rewritten graph and of its subgraphs."""
        for name, body in plan.subgraphs:
            if not getattr(gm, name).meta.get(_PROBED):  # one body may serve several graphs
                self.insert(getattr(gm, name), body, owner, f"{path}/{name}")
        gm.meta[_PROBED] = True
        planned = {decision.name for decision in plan.decisions}
        places = {node: _probed(node, (owner, path), planned) for node in gm.graph.nodes}
        start = next(node for node in gm.graph.nodes if node.op != "placeholder").prev
        for node, at in places.items():
            if node.op != "output":
                with gm.graph.inserting_after(start if node.op == "placeholder" else node):
                    probe = gm.graph.call_function(self._probe(at), (node,))
                start = probe if node.op == "placeholder" else start
        gm.recompile()

    def _probe(self, at: _Probed) -> Callable[[Any], None]:
        def probe(value: Any) -> None:
            # Some higher-order ops trace their bodies, and checkpointing runs them again.
            if compat.has_data(value) and value.is_floating_point() and value.numel():
                if at.is_uninitialised:
                    value.detach().zero_()
                if not compat.in_backward():
                    self._forward(at, value)

        return probe

    def _forward(self, at: _Probed, value: torch.Tensor) -> None:
        call = self._calls[at.key]
        self._calls[at.key] += 1
        stats, reference = self._measure(at, "forward", call, value)
        if value.grad_fn is not None:
            self._follow(at, call, value)
        if self.is_reference or stats is None:
            return
        self._infinite[at.key] = stats.nonfinite > 0
        if stats.nonfinite and self.fault is None and not self._is_mask(at, value, reference):
            largest = None
            if reference is not None:
                largest = reference.largest if reference.is_finite else math.nan
            operand = at.like if at.like not in (at.key[2], at.blamed[2]) else ""
            found = (_what(value), value.dtype, largest)
            self.fault = Fault(at.blamed, "forward", *found, call=call, operand=operand)

    def _is_mask(self, at: _Probed, value: torch.Tensor, reference: _Reference | None) -> bool:
        """Infinities that the program wrote or was given, and that float32 has too."""
        if value.isnan().any() or (reference and value.isinf().sum() > reference.infinite):
            return False
        if at.is_input:
            return not value.isposinf().any()
        given = [self._infinite.get((*at.key[:2], name)) for name in at.inputs]
        is_cast = at.like != at.key[2]
        return at.names_infinity or is_cast or any(given) or set(given) <= {None}

    def _follow(self, at: _Probed, call: int, value: torch.Tensor) -> None:
        """Hook the gradient of `value`, and the steps of backward that this node added."""

        def on_gradient(gradient: torch.Tensor | None) -> None:
            if gradient is not None and compat.has_data(gradient):
                self._measure(at, "backward", call, gradient)

        self._handles.append(value.register_hook(_untraced(on_gradient)))
        pending: list[Any] = [value.grad_fn]
        while pending:
            step = pending.pop()
            if step is not None and step.next_functions and step not in self._hooked:
                self._hooked.add(step)
                hook = functools.partial(self._backward, at, call)
                self._handles.append(step.register_hook(_untraced(hook)))
                pending += [earlier for earlier, _ in step.next_functions]

    def _backward(self, at: _Probed, call: int, results: Any, given: Any) -> None:
        self.saw_backward = True
        if self.fault is not None or (bad := _first_nonfinite(results)) is None:
            return
        if self.is_reference:
            self._failing_in_float32.add((at.key, call))
            return
        in_float32 = math.nan if (at.key, call) in self._failing_in_float32 else None
        arrives = _first_nonfinite(given) is not None
        self.fault = Fault(at.blamed, "backward", _what(bad), bad.dtype, in_float32, arrives, call)

    @torch.no_grad()
    def _measure(
        self, at: _Probed, phase: str, call: int, value: torch.Tensor
    ) -> tuple[Stats | None, _Reference | None]:
        with compat.without_modes():
            flat = value.detach().reshape(-1)
            flat = flat.float() if flat.element_size() < 2 else flat
            largest, nonfinite = _range(flat)
            sample = flat[_positions(len(flat)).to(flat.device)] if len(flat) > SAMPLE else flat
            sample = sample.to("cpu", torch.float32, copy=True)
            if self.is_reference:
                infinite = int((flat.abs() > _MASK).sum()) if nonfinite or largest > _MASK else 0
                found = _Reference(value.shape, sample, largest, infinite, nonfinite == 0)
                self._references[at.key, phase, call] = found
                return None, None
            reference = self._references.get(((*at.key[:2], at.like), phase, call))
            if reference is not None and reference.shape != value.shape:
                reference = None
            error, underflow = _compare(sample, reference, value.dtype)
        stats = Stats(error, largest, underflow, nonfinite)
        self.stats[at.key, phase] = _worst(stats, self.stats.get((at.key, phase), stats))
        return stats, reference


def _untraced(hook: Callable[..., None]) -> Callable[..., None]:
    """Dynamo would compile a hook that runs in a backward pass inside the compiled function."""
    return torch.compiler.disable(lambda *args: hook(*args))


def _probed(node: fx.Node, graph: tuple[Hashable, str], planned: set[str]) -> _Probed:
    like = blamed = node
    while like.name not in planned and like.target == "to":
        like = like.all_input_nodes[0]
    if like is not node and node.args[1] == torch.float32:
        blamed = like
    while blamed.name not in planned and blamed.users:
        blamed = next(iter(blamed.users))
    constants = compat.pytree.tree_leaves((node.args, node.kwargs))
    return _Probed(
        (*graph, node.name),
        like.name,
        (*graph, blamed.name),
        tuple(arg.name for arg in node.all_input_nodes),
        any(isinstance(value, float) and abs(value) > _MASK for value in constants),
        node.op in ("placeholder", "get_attr"),
        str(getattr(node.target, "__name__", node.target)).partition(".")[0] in _UNINITIALISED,
    )


@functools.lru_cache(maxsize=64)
def _positions(count: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(count, (SAMPLE,), generator=generator, device="cpu").sort().values


def _range(flat: torch.Tensor) -> tuple[float, int]:
    """The largest finite magnitude, and how many elements are not finite."""
    largest = max(abs(float(end)) for end in torch.aminmax(flat))
    if math.isfinite(largest):
        return largest, 0
    finite = flat.isfinite()
    return float(flat.abs().where(finite, 0).max()), len(flat) - int(finite.sum())


def _compare(
    sample: torch.Tensor, reference: _Reference | None, dtype: torch.dtype
) -> tuple[float | None, float]:
    want = (sample if reference is None else reference.sample).double()
    underflow = float(((want != 0) & (want.abs() < torch.finfo(dtype).tiny)).double().mean())
    if reference is None:
        return None, underflow
    counted = want.abs() < _MASK
    distance = float((sample.double() - want)[counted].norm())
    size = float(want[counted].norm())
    if not math.isfinite(distance):
        return math.inf, underflow
    return distance / size if size else float(distance > 0), underflow


def _worst(a: Stats, b: Stats) -> Stats:
    errors = [error for error in (a.error, b.error) if error is not None]
    return Stats(
        max(errors, default=None),
        max(a.largest, b.largest),
        max(a.underflow, b.underflow),
        max(a.nonfinite, b.nonfinite),
    )


def _first_nonfinite(tensors: Any) -> torch.Tensor | None:
    real = (t for t in tensors if compat.has_data(t) and t.is_floating_point())
    return next((t for t in real if not t.isfinite().all()), None)


def _what(value: torch.Tensor) -> str:
    return "NaN" if value.isnan().any() and not value.isinf().any() else "infinite"
