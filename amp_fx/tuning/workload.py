"""Run a program on the user's batches, and score its results against the float32 reference."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from amp_fx.errors import AmpFxError, TuneError, cause
from amp_fx.observe import emulate
from amp_fx.observe.batches import A_BATCH, MAX_REFERENCE_BYTES, arguments, copied, takes_batch
from amp_fx.observe.metrics import copy_of, floats_in, is_finite, relative_l2, tensors_in
from amp_fx.observe.replay import GraphHook, Replay, Variant
from amp_fx.passes.graph import autocast
from amp_fx.tuning import metrics

Program = Callable[..., Any]


class Outcome(NamedTuple):
    output: Any
    gradients: dict[object, torch.Tensor]


class Score(NamedTuple):
    error: float  # what the tolerance bounds
    smooth: float  # the same, or a proxy where that moves in steps


@dataclasses.dataclass
class Workload:
    """The batches, with their references and the way in which results are scored."""

    batches: list[Any]
    metric: metrics.Metric
    loss: Callable[..., torch.Tensor] | None
    gradient_weight: float  # brings the gradients' error to the scale of the tolerance
    inputs: Callable[[Any], Any] | None
    replay: Replay
    program: Program  # the model as `replay` compiled it
    float32: Variant
    slow_dtypes: set[torch.dtype] = dataclasses.field(default_factory=set)
    passes: int = 0
    _references: dict[int, Outcome] = dataclasses.field(default_factory=dict)
    _bytes: int = 0

    def reference(self, index: int, on_graph: GraphHook | None = None) -> Outcome:
        """Return the float32 outputs and gradients of one batch."""
        if index in self._references:
            return self._references[index]
        try:
            outcome = self.replay.results(self.float32, lambda: self._run(index), on_graph)
        except AmpFxError:
            raise
        except Exception as error:
            raise TuneError(
                f"The model fails on batch {index} in float32, with {cause(error)}. {A_BATCH}, "
                "and inputs= can pick them out of a batch that holds labels too."
            ) from error
        for name, value in zip(("outputs", "gradients"), outcome, strict=True):
            if not is_finite(value):
                raise TuneError(
                    f"The float32 reference is not finite: its {name} for batch {index} hold NaN "
                    "or infinity. Fix the model or the batch first."
                )
        self._bytes += sum(t.numel() * t.element_size() for t in tensors_in(outcome))
        if self._bytes <= MAX_REFERENCE_BYTES or not self._references:
            self._references[index] = outcome
        return outcome

    def score(self, index: int, candidate: Variant | Program) -> Score:
        """Score a variant of the graphs, or the model as another backend has compiled it."""
        want = self.reference(index)
        with emulate.emulating(self.slow_dtypes):
            if isinstance(candidate, Variant):
                got = self.replay.results(candidate, lambda: self._run(index))
            else:
                with self.replay.saved:
                    got = copy_of(self._run(index, candidate))
        if not is_finite(got):
            return Score(math.inf, math.inf)
        with _without_autocast():
            error = smooth = _distance(self.metric, got.output, want.output)
            if self.metric.smooth is not None and floats_in(want.output):
                smooth = _distance(self.metric.smooth, got.output, want.output)
        if not want.gradients:
            return Score(error, smooth)
        pairs = [(got.gradients.get(k, 0 * g), g) for k, g in want.gradients.items()]
        of_gradients = relative_l2(*map(list, zip(*pairs, strict=True)))
        of_gradients *= self.gradient_weight
        return Score(max(error, of_gradients), max(smooth, of_gradients))

    def _run(self, index: int, program: Program | None = None) -> Outcome:
        self.passes, program = self.passes + 1, self.program if program is None else program
        batch, loss = copied(self.batches[index]), self.loss
        args, kwargs = arguments(batch, self.inputs)
        with torch.set_grad_enabled(loss is not None):
            output = program(*args, **kwargs)
            if loss is None:
                return Outcome(output, {})
            return Outcome(output, self._gradients(_loss_of(loss, output, batch), batch))

    def _gradients(self, loss: torch.Tensor, batch: Any) -> dict[object, torch.Tensor]:
        saved = self.replay.saved  # a function's weights may be known only as inputs of its graphs
        weights = (leaf for leaf in saved.leaves if isinstance(leaf, nn.Parameter))
        named: dict[object, torch.Tensor] = {id(t): t for t in (*saved.tensors, *weights)}
        named |= {f"input {n}": t for n, t in enumerate(tensors_in(batch))}
        leaves = {key: t for key, t in named.items() if t.requires_grad and t.is_leaf}
        if not leaves or not loss.requires_grad:
            raise TuneError("loss= is given, but it depends on nothing that requires a gradient.")
        with _without_autocast():
            found = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
        return {key: g for key, g in zip(leaves, found, strict=True) if g is not None}


def _without_autocast() -> contextlib.AbstractContextManager[None]:
    """Leave the caller's autocast block, as a program does before backward."""
    switches = tuple((device, False, dtype) for device, _, dtype in autocast.current_switches())
    return autocast.switched_to(switches)


def _distance(metric: metrics.Metric, got: Any, want: Any) -> float:
    value = metric.distance(got, want)
    try:
        error = float(value)
    except (TypeError, ValueError, RuntimeError):
        kind = type(value).__name__
        shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
        raise TuneError(f"metric must return one number, not a {kind}{shape}.") from None
    return math.inf if math.isnan(error) else error


def _loss_of(loss: Callable[..., Any], output: Any, batch: Any) -> torch.Tensor:
    try:
        value = loss(output, batch) if takes_batch(loss) else loss(output)
    except Exception as error:
        raise TuneError(
            f"loss fails with {cause(error)}. It is called as loss(output) or, if it needs two "
            "arguments, as loss(output, batch)."
        ) from error
    if not isinstance(value, torch.Tensor) or value.numel() != 1:
        raise TuneError("loss must return a tensor of one element.")
    return value
