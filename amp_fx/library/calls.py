"""A call of a compiled module: as one graph if Dynamo can, and otherwise with graph breaks."""

import contextlib
import contextvars
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from amp_fx import backend, compat
from amp_fx.compat import frames
from amp_fx.library import caches, checkpoints, layers, losses
from amp_fx.library.settings import Settings
from amp_fx.policy import formats

_RUNNING: contextvars.ContextVar[str] = contextvars.ContextVar("amp_fx_running", default="")
_NUMBERS = itertools.count()


class Compiler:
    """The state that all compiled modules of a model share with its copies, and so their graphs."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.number = str(next(_NUMBERS))  # Dynamo would make an int symbolic
        self.classes = weakref.WeakValueDictionary[Any, type]()
        # Not decorators, which would import Dynamo along with amp_fx.
        torch.compiler.assume_constant_result(_is_nested)
        frames.skip_frames_of(forward, call_with_hooks, _plain, _traced, _is_nested)
        frames.skip_frames_of(losses.only, losses.found_in)
        self.call = torch.compiler.disable(_call, reason=frames.COMPILES_ITSELF)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiler, (self.settings,)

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
        self.decisions: dict[Any, Any] = {}  # for the layers that Dynamo does not capture
        self.broken: set[tuple[Any, ...]] = set()  # the kinds of call that are not one graph
        self._functions: dict[Callable[..., Any], Callable[..., Any]] = {}

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if function not in self._functions:
            settings = self.compiler.settings
            self._functions[function] = torch.compile(
                frames.renamed(function, f"{self.base.__name__}_{self.compiler.number}"),
                backend=backend.amp_fx,
                options=dict(settings.given),
                dynamic=settings.dynamic,
                fullgraph=settings.fullgraph,
            )
        return self._functions[function]


def part_of(module: nn.Module) -> Part | None:
    return getattr(type(module), compat.PART, None)


def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    """The ``forward`` of a generated class. Hooks and accelerate's wrappers stay outside it."""
    part = getattr(type(self), compat.PART, None)
    if part is None:  # a bound method has outlived the class
        return type(self).forward(self, *args, **kwargs)
    if _is_nested(part.compiler.number):
        return _plain(self, False, args, kwargs)
    return part.compiler.call(self, False, args, kwargs)


def call_with_hooks(self: Any, *args: Any, **kwargs: Any) -> Any:
    """The ``_call_impl`` of a generated class whose instance has a ``forward`` of its own."""
    part = getattr(type(self), compat.PART)
    if _is_nested(part.compiler.number):
        return _plain(self, True, args, kwargs)
    return part.compiler.call(self, True, args, kwargs)


def _plain(self: Any, with_hooks: bool, args: Any, kwargs: Any) -> Any:
    below = super(getattr(type(self), compat.PART).owner, self)
    return getattr(below, frames.CALL if with_hooks else "forward")(*args, **kwargs)


def _is_nested(number: str) -> bool:
    """Whether a call comes from inside the same compiled model, or from ``torch.export``.

    Dynamo runs this function instead of tracing it, because a traced ``is_exporting`` is always
    true in torch 2.11.
    """
    return _RUNNING.get() == number or torch.compiler.is_exporting()


def _traced(self: Any, with_hooks: bool, args: Any, kwargs: Any) -> Any:
    """The call that Dynamo captures."""
    output = _plain(self, with_hooks, args, kwargs)
    if torch.is_grad_enabled() and getattr(type(self), compat.PART).loss_only:
        return losses.only(output)
    return output


def _as_one_graph(self: Any, with_hooks: bool, args: Any, kwargs: Any) -> Any:
    """Return the result in a tuple. If Dynamo skips this frame, run nothing and return None."""
    if not torch.compiler.is_dynamo_compiling():
        return None
    with frames.refusing_breaks():
        try:
            return (_traced(self, with_hooks, args, kwargs),)
        except Exception:  # left to leave the block, it would make Dynamo skip this frame for good
            frames.break_graph()


def _with_graph_breaks(self: Any, with_hooks: bool, args: Any, kwargs: Any) -> Any:
    return _traced(self, with_hooks, args, kwargs)


def _call(module: nn.Module, with_hooks: bool, args: Any, kwargs: dict[str, Any]) -> Any:
    part = getattr(type(module), compat.PART)
    settings, running = part.compiler.settings, _RUNNING.set(part.compiler.number)
    try:
        if frames.is_compile_off() or _would_overflow(part, module, args):
            return _plain(module, with_hooks, args, kwargs)
        marks, casting = False, None
        if torch.is_grad_enabled():
            checkpoints.make_traceable(module)
        elif (cache := caches.find((*kwargs.values(), *args))) is not None:
            casting = caches.store_as(cache, module, settings.cache_dtype)
            if marks := settings.dynamic is None:
                kwargs = caches.with_dynamic_lengths(cache, kwargs)
        with casting or contextlib.nullcontext(), frames.library_settings(dynamic_lengths=marks):
            output = _run_compiled(part, module, with_hooks, args, kwargs)
        if settings.loss_only and torch.is_grad_enabled() and not losses.found_in(output):
            backend.amp_fx.warn_once([losses.NO_LOSS.format(name=type(module).__name__)])
        return output
    finally:
        _RUNNING.reset(running)


def _run_compiled(part: Part, module: nn.Module, *call: Any) -> Any:
    settings = part.compiler.settings
    if settings.fullgraph:
        return part.compiled(_with_graph_breaks)(module, *call)
    breaks = bool(part.broken) and _kind(module, *call) in part.broken
    if not breaks:
        try:
            if (result := part.compiled(_as_one_graph)(module, *call)) is not None:
                return result[0]
        except Exception as error:  # a break is found while tracing, so nothing has run
            if not (breaks := frames.is_break(error)):
                raise
    lowering = layers.lowered(module, settings, part.decisions)
    with lowering if settings.autocast else contextlib.nullcontext():
        output = part.compiled(_with_graph_breaks)(module, *call)
    if breaks:  # and not because the model rejects these arguments
        part.broken.add(_kind(module, *call))
    return output


def _kind(module: nn.Module, with_hooks: bool, args: Any, kwargs: Any) -> tuple[Any, ...]:
    given = frozenset(name for name, value in kwargs.items() if value is not None)
    return with_hooks, module.training, torch.is_grad_enabled(), len(args), given


def _would_overflow(part: Part, module: nn.Module, inputs: Any) -> bool:
    if not part.overflows_fp16 or any(w.dtype in formats.HALF for w in module.parameters()):
        return False
    # Inputs come first, since offloaded weights wait elsewhere.
    values = itertools.chain(inputs, module.parameters())
    device = next(value.device for value in values if isinstance(value, torch.Tensor))
    return formats.has_fp16_range(part.compiler.settings.low_dtype(device))
