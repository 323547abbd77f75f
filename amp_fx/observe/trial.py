"""One run of a model with probes, and how far its results are from those of a float32 run."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from amp_fx import compat
from amp_fx.observe import blame, calls
from amp_fx.observe.blame import BACKWARD, FORWARD, Step
from amp_fx.observe.metrics import tensors_in
from amp_fx.observe.probes import End, Probes
from amp_fx.observe.strays import Strays
from amp_fx.options import Options
from amp_fx.passes.graph import stack

_GRADIENT_WEIGHT = 0.25  # a gradient is rounded on both ways, and an optimizer averages it
_FAILING = 0.1  # a smaller error counts only in the gradients of a real loss


@dataclasses.dataclass(eq=False)
class Trial:
    options: Options
    probes: Probes
    strays: Strays
    has_loss: bool = True  # or else backward started in a made-up direction

    @classmethod
    def of(
        cls, options: Options, reference: "Trial | None", name_of: Callable[[torch.Tensor], str]
    ) -> "Trial":
        probes = Probes(reference.probes if reference else None, name_of)
        return cls(options, probes, Strays(stack.Names()))

    def after_op(self, op: Any, arguments: Any, result: Any) -> None:
        """Hears of each op outside the graphs."""
        if not compat.in_backward() and not compat.is_compiling():
            self.probes.pass_on(result, arguments)
            if self.probes.fault is None:
                self.strays.after_op(op, arguments, result)

    def conclude(
        self, output: Any, loss: calls.Loss | None, leaves: Sequence[torch.Tensor]
    ) -> None:
        """Measure the output, and run backward if the program has not. No ``.grad`` is written."""
        named = output.get("logits") if isinstance(output, Mapping) else None
        for number, tensor in enumerate(tensors_in(output if named is None else named)):
            if compat.has_data(tensor) and tensor.numel() and not tensor.is_complex():
                judged = tensor if named is None else _up_to_a_shift(tensor)
                self.probes.end(number, FORWARD, judged, self.probes.step_of(tensor))
        roots = [] if self.probes.saw_backward else calls.roots(output, loss)
        if roots and (leaves := [t for t in leaves if t.requires_grad]):
            self.has_loss = roots[0].numel() == 1
            with compat.without_modes():
                seeds = list(map(calls.direction, roots))
            with torch.autocast(roots[0].device.type, enabled=False):
                torch.autograd.grad(roots, leaves, seeds, retain_graph=True, allow_unused=True)

    def _judged(self, phase: str) -> list[End]:
        """A bias before a softmax or a norm has a gradient of pure noise, so matrices speak."""
        ends = [end for end in self.probes.ends if end.phase == phase]
        return [end for end in ends if phase == FORWARD or len(end.sample.shape) > 1] or ends

    def error_of(self, phase: str) -> float | None:
        """The relative L2 error of the worst output, or of the worst gradient."""
        return max((end.error.size for end in self._judged(phase)), default=None)

    @functools.cached_property
    def _weighted(self) -> dict[str, float]:
        gradients = self.error_of(BACKWARD) or 0.0
        counts = self.has_loss or gradients > _FAILING
        gradients = _GRADIENT_WEIGHT * gradients if counts else 0.0
        return {FORWARD: self.error_of(FORWARD) or 0.0, BACKWARD: gradients}

    @property
    def error(self) -> float:
        """One figure for both the outputs and the gradients."""
        return max(self._weighted.values())

    def shares(self) -> dict[blame.Value, float]:
        """The share of the error that each value made."""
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
        """A plan names the modules of a shared graph's first user. This is the name in `step`."""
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


def _up_to_a_shift(logits: torch.Tensor) -> torch.Tensor:
    """Only the differences between logits matter, and GPT-2's lie around -100."""
    if not logits.is_floating_point() or logits.dim() < 2 or logits.shape[-1] < 2:
        return logits
    with torch.no_grad(), compat.without_modes():
        counted = logits.abs() < 1e38
        total = logits.float().where(counted, 0).sum(-1, keepdim=True)
        return logits - total / counted.sum(-1, keepdim=True).clamp(min=1)
