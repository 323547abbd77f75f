"""The entry points of a compiled module, and the state behind its generated class."""

import contextvars
import itertools
import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from amp_fx import compat
from amp_fx.compat import frames
from amp_fx.library import freezing, graphs, masks
from amp_fx.library.settings import Settings
from amp_fx.policy import formats

_RUNNING: contextvars.ContextVar[str] = contextvars.ContextVar("amp_fx_running", default="")
_NUMBERS = itertools.count()


class Compiler:
    """The state that all compiled modules of a model share with its copies, and so their graphs."""

    def __init__(self, settings: Settings, shared: Collection[tuple[str, str]] = ()) -> None:
        self.settings = settings
        self.shared = shared  # the weights that a call of a part may not free
        self.number = str(next(_NUMBERS))  # Dynamo would make an int symbolic
        self.classes = weakref.WeakValueDictionary[Any, type]()
        # Not decorators, which would import Dynamo along with amp_fx.
        torch.compiler.assume_constant_result(_is_nested)
        frames.skip_frames_of(forward, call_with_hooks, _is_nested)
        self.call = torch.compiler.disable(_call, reason=frames.COMPILES_ITSELF)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiler, (self.settings, self.shared)

    def __deepcopy__(self, memo: Any) -> "Compiler":
        return self


class Part:
    """The state of one generated class: its base, its compiled functions and its layers' plans."""

    owner: Any  # the mixin that has our ``forward``

    def __init__(
        self, compiler: Compiler, base: Any, overflows_fp16: bool, takes_calls: bool
    ) -> None:
        self.compiler, self.base, self.overflows_fp16 = compiler, base, overflows_fp16
        self.takes_calls = takes_calls  # a ``forward`` on the instance hides ours
        self.arguments = compiler, overflows_fp16, takes_calls  # to give a copy its class
        self.options = compiler.settings.given  # `explain` and `tune` read them
        self.loss_only = compiler.settings.loss_only
        self.number = str(next(_NUMBERS))
        self.dropping_forward: Any = None  # the model's own, but it returns only the loss
        self.argument_names = masks.positional_names(base.forward)
        self.decisions: dict[Any, Any] = {}  # for the layers that Dynamo does not capture
        self.graphs = graphs.Graphs(compiler.settings, f"{base.__name__}_{compiler.number}")


def part_of(module: nn.Module) -> Part | None:
    return getattr(type(module), compat.PART, None)


def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    """The ``forward`` of a generated class. Hooks and accelerate's wrappers stay outside it."""
    part = getattr(type(self), compat.PART, None)
    if part is None:  # a bound method has outlived the class
        return type(self).forward(self, *args, **kwargs)
    if _is_nested(part.compiler.number):
        return graphs.plain(self, False, args, kwargs)
    return part.compiler.call(self, False, args, kwargs)


def call_with_hooks(self: Any, *args: Any, **kwargs: Any) -> Any:
    """The ``_call_impl`` of a generated class whose instance has a ``forward`` of its own."""
    part = getattr(type(self), compat.PART)
    if _is_nested(part.compiler.number):
        return graphs.plain(self, True, args, kwargs)
    return part.compiler.call(self, True, args, kwargs)


def _is_nested(number: str) -> bool:
    """Whether a call comes from inside the same compiled model, or from ``torch.export``.

    Dynamo runs this function instead of tracing it, because a traced ``is_exporting`` is always
    true in torch 2.11.
    """
    return _RUNNING.get() == number or torch.compiler.is_exporting()


def _call(module: nn.Module, with_hooks: bool, args: Any, kwargs: dict[str, Any]) -> Any:
    part = getattr(type(module), compat.PART)
    running = _RUNNING.set(part.compiler.number)
    try:
        if frames.is_compile_off() or _would_overflow(part, module, args):
            return graphs.plain(module, with_hooks, args, kwargs)
        run = freezing.run if part.compiler.settings.freeze else graphs.run
        return run(part, module, with_hooks, args, kwargs)
    finally:
        _RUNNING.reset(running)


def _would_overflow(part: Part, module: nn.Module, inputs: Any) -> bool:
    if not part.overflows_fp16 or any(w.dtype in formats.HALF for w in module.parameters()):
        return False
    # Inputs come first, since offloaded weights wait elsewhere.
    values = itertools.chain(inputs, module.parameters())
    device = next(value.device for value in values if isinstance(value, torch.Tensor))
    return formats.has_fp16_range(part.compiler.settings.low_dtype(device))
