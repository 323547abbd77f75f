"""Run a call with probes, and measure its results against those of the float32 reference."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from amp_fx import compat
from amp_fx.observe import blame, calls, places, samples
from amp_fx.observe.blame import BACKWARD, FORWARD, Step
from amp_fx.observe.metrics import MASK, tensors_in
from amp_fx.observe.probes import End, Probes
from amp_fx.observe.replay import GraphHook, Replay, TracedGraph, Variant
from amp_fx.options import Options
from amp_fx.passes.graph import stack
from amp_fx.policy import Policy, Rule

_GRADIENT_WEIGHT = 0.25  # a gradient has the error of both passes, and an optimizer averages it
_FAILING = 0.1  # a smaller error counts only in the gradients of a real loss


class Trials:
    """Runs one call as the float32 reference, and then under `options` with any extra rules.

    `call` takes no arguments, and runs its graphs through `replay`. Backward runs too if its output
    needs a gradient, from `loss` if there is one.
    """

    def __init__(
        self,
        replay: Replay,
        call: Callable[[], Any],
        options: Options,
        loss: calls.Loss | None = None,
    ) -> None:
        self._replay, self._call, self._options, self._loss = replay, call, options, loss
        self._names = stack.Names()
        self.reference = self._run(options, None, None)

    def run(self, rules: Sequence[Rule] = (), on_graph: GraphHook | None = None) -> "Trial":
        policy = Policy(self._options.policy.base, (*self._options.policy.rules, *rules))
        options = dataclasses.replace(self._options, policy=policy)
        return self._run(options, self.reference.probes, on_graph)

    def _run(
        self, options: Options, reference: Probes | None, on_graph: GraphHook | None
    ) -> "Trial":
        probes = Probes(reference, self._replay.saved.name_of)
        variant = (Variant.planned if reference else Variant.reference)(options, probes.insert)
        probes.exact = variant.exact
        trial = Trial(probes)

        def before_graph(graph: TracedGraph) -> None:
            probes.caller = self._names.of(stack.modules_in(stack.frames()))
            if on_graph is not None:
                on_graph(graph)

        def after_op(op: Any, arguments: Any, result: Any) -> None:
            if not compat.in_backward() and not compat.is_compiling():
                probes.pass_on(result, arguments)
                if probes.fault is None:
                    self._check_eager_op(trial, op, arguments, result)

        try:
            with self._replay.running(variant, before_graph, after_op):
                output = self._call()
                _measure_outputs(output, probes)
                self._backward(output, trial)
        finally:
            probes.remove()
        return trial

    def _check_eager_op(self, trial: "Trial", op: Any, arguments: Any, result: Any) -> None:
        if places.is_uninitialised(op) and compat.has_data(result) and result.is_floating_point():
            result.zero_()
        exact = trial.probes.exact
        if trial.has_eager_nan or (bad := samples.first_nonfinite(result, exact)) is None:
            return
        given = samples.first_nonfinite(arguments, exact)
        trial.has_eager_nan = bool(bad.isnan().any())
        may_be_mask = given is not None or places.names_infinity(arguments)
        if trial.eager_fault is None and (trial.has_eager_nan or not may_be_mask):
            frames = stack.frames()
            users = (frame for frame in frames if stack.is_users(frame.f_code.co_filename))
            source = next((f"{f.f_code.co_filename}:{f.f_lineno}" for f in users), "")
            module = self._names.of(stack.modules_in(frames))
            name = (compat.qualified_name(op) or str(op)).removeprefix("aten::")
            cause = f"the result of {name} is {samples.kind(bad)}"
            if given is not None:
                weight = self._replay.saved.name_of(given)
                subject = f"the weight {weight}" if weight else f"an input of {name}"
                cause = f"{subject} is already {samples.kind(bad)}"
            trial.eager_fault = EagerFault(name, module, source, cause, bool(bad.isposinf().any()))

    def _backward(self, output: Any, trial: "Trial") -> None:
        """Run backward, unless the program already has. No ``.grad`` is written."""
        has_stepped = bool(trial.probes.finished) and self._replay.saved.wrote_weights()
        if has_stepped or trial.probes.ran_backward(list(tensors_in(output))):
            return
        roots = calls.roots(output, self._loss)
        if roots and (leaves := [t for t in self._replay.saved.leaves if t.requires_grad]):
            trial.has_loss = roots[0].numel() == 1
            seeds = list(map(calls.direction, roots))
            with torch.autocast(roots[0].device.type, enabled=False):
                torch.autograd.grad(roots, leaves, seeds, retain_graph=True, allow_unused=True)


@dataclasses.dataclass(frozen=True)
class EagerFault:
    """The first NaN or infinity that an op outside the graphs produces."""

    op: str
    module: str
    source: str
    cause: str
    is_overflow: bool  # it is +inf, which no mask is


@dataclasses.dataclass(eq=False)
class Trial:
    """The measurements of one run."""

    probes: Probes
    eager_fault: EagerFault | None = None
    has_eager_nan: bool = False  # an infinity alone may be a mask
    has_loss: bool = True  # or else backward started in a random direction

    def _judged(self, phase: str) -> list[End]:
        """Prefer matrices, since the gradient of a bias before a softmax or a norm is noise."""
        ends = [end for end in self.probes.ends if end.phase == phase]
        return [end for end in ends if phase == FORWARD or len(end.sample.shape) > 1] or ends

    def error_of(self, phase: str) -> float | None:
        """Return the error of the worst output, or of the worst gradient."""
        return max((end.error.size for end in self._judged(phase)), default=None)

    @functools.cached_property
    def _weighted(self) -> dict[str, float]:
        gradients = self.error_of(BACKWARD) or 0.0
        counts = self.has_loss or gradients > _FAILING
        gradients = _GRADIENT_WEIGHT * gradients if counts else 0.0
        return {FORWARD: self.error_of(FORWARD) or 0.0, BACKWARD: gradients}

    @property
    def error(self) -> float:
        """The larger of the outputs' error and the gradients' weighted error."""
        return max(self._weighted.values())

    def shares(self) -> dict[blame.Value, float]:
        """Return the share of the squared error that each value caused."""
        weights: list[tuple[blame.Value, float]] = []
        for phase, worst in self._weighted.items():
            ends = [(end.step, end.error.size) for end in self._judged(phase) if end.step]
            if math.isinf(self.error):
                worst, ends = 1.0, [(step, 1.0) for step, size in ends if math.isinf(size)]
            if total := sum(size**2 for _, size in ends):
                weights += [((s, phase), (size * worst) ** 2 / total) for s, size in ends]
        made = blame.shares(self.probes.steps, weights)
        return {value: part / sum(weight for _, weight in weights) for value, part in made.items()}

    def module_of(self, step: Step, module: str) -> str:
        """Return a module's name in `step`. The plan of a shared graph names its first user."""
        assert step.place is not None
        owner, path, _ = step.place.key
        old, new = self.probes.first_callers[owner], step.caller
        weights = [self.probes.weights.get((owner, path, call), "") for call in (0, step.call)]
        if all(weights):
            old, new = weights
            while "." in old and "." in new and old.rpartition(".")[2] == new.rpartition(".")[2]:
                old, new = old.rpartition(".")[0], new.rpartition(".")[0]
        return renamed(module, old, new)


def renamed(module: str, old: str, new: str) -> str:
    return new + module.removeprefix(old) if f"{module}.".startswith(f"{old}.") else module


def _measure_outputs(output: Any, probes: Probes) -> None:
    """Measure each output tensor or, if the output has logits, only those."""
    named = output.get("logits") if isinstance(output, Mapping) else None
    for number, tensor in enumerate(tensors_in(output if named is None else named)):
        if compat.has_data(tensor) and tensor.numel() and not tensor.is_complex():
            judged = tensor if named is None else _centered(probes.exact(tensor))
            probes.end(number, FORWARD, judged, probes.made_by.get(tensor))


def _centered(logits: torch.Tensor) -> torch.Tensor:
    """Subtract each row's mean. Only differences matter, and GPT-2's logits lie around -100."""
    if not logits.is_floating_point() or logits.dim() < 2 or logits.shape[-1] < 2:
        return logits
    with torch.no_grad(), compat.without_modes():
        counted = logits.abs() < MASK
        total = logits.float().where(counted, 0).sum(-1, keepdim=True)
        return logits - total / counted.sum(-1, keepdim=True).clamp(min=1)
