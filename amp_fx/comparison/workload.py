"""The user's model and batches, as inference or as forward and backward, and their references."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from amp_fx.compat import constants
from amp_fx.errors import OptionError
from amp_fx.observe import calls
from amp_fx.observe.batches import MAX_REFERENCE_BYTES
from amp_fx.observe.metrics import floats_in
from amp_fx.observe.replay import Replay, Variant
from amp_fx.observe.state import Saved
from amp_fx.options import Options
from amp_fx.policy import formats


class Call(NamedTuple):
    """The call that one batch stands for."""

    args: Sequence[Any]
    kwargs: dict[str, Any]
    loss: calls.Loss | None


class Workload:
    """Runs the batches. `saved` restores the state from which each of them starts."""

    def __init__(self, model: Any, batches: list[Call], trains: bool) -> None:
        self.model, self.batches, self.trains = model, batches, trains
        self.saved = Saved(model, [(call.args, call.kwargs) for call in batches])
        self.loss_scale = 1.0
        self.has_half_tensors = any(t.dtype in formats.HALF for t in self.saved.tensors)
        devices = sorted({t.device for t in self.saved.tensors}, key=lambda d: d.type == "cpu")
        self.device = devices[0] if devices else torch.get_default_device()
        self._leaves = [t for t in self.saved.tensors if t.requires_grad and t.is_leaf]
        self._seeds: dict[int, list[Tensor]] = {}
        self._references: dict[int, list[Tensor]] = {}
        self._replay = Replay(self.saved)

    @property
    def is_random(self) -> bool:
        return self._replay.is_random

    def weights(self) -> list[Tensor]:
        """Return a module's parameters and buffers, or the tensors that a function refers to."""
        if isinstance(self.model, nn.Module):
            return [*self.model.parameters(), *self.model.buffers()]
        return Saved(self.model).tensors

    @contextlib.contextmanager
    def with_references(self, options: Options) -> Iterator[None]:
        """Let `run_eagerly` and `reference` run in this block."""
        self._float32 = Variant.reference(options)
        with self._replay.compiled(self.model, without_dropout=True) as self._traced:
            yield

    def run_eagerly(self, index: int) -> None:
        """Run a batch without Dynamo, so that a faulty model raises its own error."""
        with self._replay.running(self._float32), torch.compiler.set_stance("force_eager"):
            self.run(index, self.model)

    def reference(self, index: int) -> list[Tensor]:
        """Return a batch's float32 results. This saves what the batch writes, so it comes first."""
        if index in self._references:
            return self._references[index]
        run = functools.partial(self.run, index, self._traced)
        want = self._replay.results(self._float32, lambda: floats_in(run()))
        kept = [tensor for each in self._references.values() for tensor in each]
        if not kept or constants.stored_bytes([*kept, *want]) <= MAX_REFERENCE_BYTES:
            self._references[index] = want
        return want

    def run(
        self, index: int, program: Callable[..., Any], autocast: torch.dtype | None = None
    ) -> Any:
        """Return the output of a batch or, in training, its gradients."""
        args, kwargs, loss = self.batches[index]
        region = (
            torch.autocast(self.device.type, autocast) if autocast else contextlib.nullcontext()
        )
        with torch.set_grad_enabled(self.trains), region:
            output = program(*args, **kwargs)
            if not self.trains:
                return output
            roots = calls.roots(output, loss)
        del output  # as a training loop would not keep logits for backward
        if not roots or not self._leaves or not all(root.requires_grad for root in roots):
            raise OptionError("A training step needs an output that depends on a trainable weight.")
        if index not in self._seeds:
            self._seeds[index] = [self.loss_scale * calls.direction(root) for root in roots]
        return torch.autograd.grad(roots, self._leaves, self._seeds[index], allow_unused=True)
