"""The setups that `compare` runs a call in. Each run starts from the same state."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from amp_fx import compat, timing
from amp_fx.backend import Backend
from amp_fx.errors import OptionError
from amp_fx.library import losses
from amp_fx.observe import calls, dropout
from amp_fx.observe.metrics import error, floats_in, relative_l2
from amp_fx.observe.replay import Replay, Variant
from amp_fx.observe.state import Saved
from amp_fx.options import Options
from amp_fx.policy import formats


@dataclasses.dataclass(frozen=True)
class Setup:
    name: str
    options: Mapping[str, Any] | None = None  # amp_fx's, or None for eager mode
    autocast: torch.dtype | None = None  # with it, Inductor gets its part of `options` directly
    loss_only: bool = False

    @property
    def is_ours(self) -> bool:
        return self.options is not None and self.autocast is None


class Call:
    """The user's call, as inference or as forward and backward."""

    def __init__(
        self,
        model: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        trains: bool,
        loss: calls.Loss | None,
    ) -> None:
        self.model, self._args, self._kwargs = compat.uncompiled(model), args, kwargs
        self.trains, self._loss = trains, loss
        self.saved = Saved(model, args, kwargs)
        self._modules = [m for m in self.saved.modules if m is not model or m is self.model]
        self.loss_scale = 1.0
        self.has_half_tensors = any(t.dtype in formats.HALF for t in self.saved.tensors)
        devices = sorted({t.device for t in self.saved.tensors}, key=lambda d: d.type == "cpu")
        self.device = devices[0] if devices else torch.get_default_device()
        self._leaves = [t for t in self.saved.tensors if t.requires_grad and t.is_leaf]
        self._seeds: list[torch.Tensor] = []
        self._backend = Backend()  # so that a later compile of the user's still gives its warnings

    def run_reference(self, options: Options) -> None:
        """Run the call in float32. This also saves what the call writes, so it must come first."""
        replay, float32 = Replay(self.saved), Variant.reference(options)
        with replay.running(float32), torch.compiler.set_stance("force_eager"):
            self.run(self.model, None)  # so a faulty model raises its own error, and not Dynamo's
        with replay.compiled(self.model, without_dropout=True) as program:
            self.want = replay.results(float32, lambda: floats_in(self.run(program, None)))
        self.is_random = replay.is_random

    @contextlib.contextmanager
    def compiled(self, setup: Setup, *, like_eager: bool = False) -> Iterator["Step"]:
        """With `like_eager`, dropout drops nothing and other random numbers are eager mode's."""
        if setup.options is None and not like_eager:
            yield Step(self, setup, self.model, {"stance": "force_eager"})
            return
        # Dynamo may keep the backend, so it must not lead to this call and its model.
        own, parsed = self._backend, Options.parse(setup.options or {})
        more = {"fallback_random": True} if like_eager else {}

        def backend(gm: fx.GraphModule, inputs: Sequence[Any]) -> Any:
            if like_eager:
                dropout.disable(gm)
            if setup.options is None:
                return gm.forward
            if setup.autocast is not None:
                return compat.inductor_backend(parsed.mode, {**parsed.inductor, **more})(gm, inputs)
            options = {**setup.options, **(more if parsed.inner == "inductor" else {})}
            return own(gm, inputs, options=options)

        program = _returning_loss(self.model) if setup.loss_only else self.model
        backend.__name__ = calls.BACKEND_NAME if setup.is_ours else setup.name
        with compat.isolated(backend) as compile_:
            # Forcing a backend slows each call, and only a compiled part of the model needs it.
            is_nested = any(map(compat.is_compiled, self._modules))
            stance = {"force_backend": backend} if is_nested else {}
            yield Step(self, setup, compile_(program), stance)

    def run(self, program: Callable[..., Any], autocast: torch.dtype | None) -> Any:
        """Return the output or, in training, the gradients."""
        region = (
            torch.autocast(self.device.type, autocast) if autocast else contextlib.nullcontext()
        )
        with torch.set_grad_enabled(self.trains), region:
            output = program(*self._args, **self._kwargs)
            if not self.trains:
                return output
            roots = calls.roots(output, self._loss)
        del output  # as a training loop would not keep logits for backward
        if not roots or not self._leaves or not all(root.requires_grad for root in roots):
            raise OptionError("A training step needs an output that depends on a trainable weight.")
        self._seeds = self._seeds or [self.loss_scale * calls.direction(root) for root in roots]
        return torch.autograd.grad(roots, self._leaves, self._seeds, allow_unused=True)


def _returning_loss(model: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: losses.only(model(*args, **kwargs))


@dataclasses.dataclass(frozen=True)
class Step:
    """The call, compiled for one setup."""

    call: Call
    setup: Setup
    program: Callable[..., Any]
    stance: Mapping[str, Any]

    @contextlib.contextmanager
    def ready(self) -> Iterator[Callable[[], Any]]:
        with self.call.saved, torch.compiler.set_stance(**self.stance):
            yield lambda: self.call.run(self.program, self.setup.autocast)

    def seconds(self) -> float:
        with self.ready() as run:
            return timing.wall_seconds(run, self.call.device)

    def error(self) -> float:
        with self.ready() as run:
            return (relative_l2 if self.call.trains else error)(run(), self.call.want)
