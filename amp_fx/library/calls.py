"""One call of a compiled part: as one graph if Dynamo can, or else in pieces under autocast.

Autocast is kept away from a whole graph, where it would round the results of an ``fp32`` rule and
could raise dtype errors in a program that has none.
"""

import contextvars
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from amp_fx import backend, compat
from amp_fx.compat import frames
from amp_fx.library import caches, checkpoints, outputs
from amp_fx.library.settings import Settings
from amp_fx.passes.graph import stack
from amp_fx.policy import formats

PART = "_amp_fx"  # the attribute of a module that holds its `Part`
_RUNNING: contextvars.ContextVar[str] = contextvars.ContextVar("amp_fx_running", default="")
_NUMBERS = itertools.count()
_REPLAYED_BLOCKS = 2  # the autocast blocks that torch.utils.checkpoint opens to recompute
_UNDER_AUTOCAST = (
    "amp_fx.compile ran this call under torch.autocast, because Dynamo cannot capture it as one "
    "graph. If that caused the error, pass autocast=False."
)


def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a model's ``forward``, or for a part's call. Inside the model it passes on."""
    part = self._amp_fx
    if _is_running(part.compiler.number):
        return original(self, *args, **kwargs)
    return part.compiler.call(self, args, kwargs)


def original(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not self._amp_fx.is_root:
        return frames.call_uncompiled(self, args, kwargs)
    if self._amp_fx.previous is not None:
        return self._amp_fx.previous(*args, **kwargs)
    return type(self).forward(self, *args, **kwargs)


def _is_running(number: str) -> bool:
    return _RUNNING.get() == number


def _whole(self: Any, args: Any, kwargs: Any) -> Any:
    """The result in a tuple, or None, having done nothing, if Dynamo passes over this frame."""
    if not torch.compiler.is_dynamo_compiling():
        return None
    with frames.refusing_breaks():
        try:
            return (original(self, *args, **kwargs),)
        except Exception:  # left to leave the block, it would make Dynamo skip this frame for good
            frames.break_graph()


def _pieces(self: Any, args: Any, kwargs: Any) -> Any:
    return original(self, *args, **kwargs)


class Compiler:
    """Serves the parts of one model, and of its copies, which so share its graphs."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.number = str(next(_NUMBERS))  # Dynamo would make an int symbolic
        self._functions: dict[tuple[Callable[..., Any], type], Callable[..., Any]] = {}
        self._broken: set[tuple[Any, ...]] = set()  # the kinds of call that are not one graph
        self._was_called_bare = False
        # Not decorators, which would import Dynamo along with amp_fx.
        torch.compiler.assume_constant_result(_is_running)
        frames.skip_frames_of(forward, original, _is_running, frames.call_uncompiled)
        self.call = torch.compiler.disable(self._call, reason=frames.COMPILES_ITSELF)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiler, (self.settings,)

    def __deepcopy__(self, memo: Any) -> "Compiler":
        return self

    def compile(self, function: Callable[..., Any], fullgraph: bool = False) -> Callable[..., Any]:
        options, dynamic = dict(self.settings.given), self.settings.dynamic
        return torch.compile(
            function, backend=backend.amp_fx, options=options, dynamic=dynamic, fullgraph=fullgraph
        )

    def _run(self, function: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        if (key := (function, type(module))) not in self._functions:
            own = frames.renamed(function, f"{type(module).__name__}_{self.number}")
            self._functions[key] = self.compile(own, self.settings.fullgraph)
        return self._functions[key](module, args, kwargs)

    def _call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        running = _RUNNING.set(self.number)
        try:
            if frames.is_compile_off() or self._would_overflow(module, args):
                return original(module, *args, **kwargs)
            self._was_called_bare |= not compat.autocast_depth()
            marks = False
            if torch.is_grad_enabled():
                checkpoints.make_traceable(module)
            elif (cache := caches.find((*kwargs.values(), *args))) is not None:
                self._narrow(cache, module)
                if marks := self.settings.dynamic is None:
                    kwargs = caches.with_dynamic_lengths(cache, kwargs)
            with frames.library_settings(dynamic_lengths=marks):
                return self._whole_or_pieces(module, args, kwargs)
        finally:
            _RUNNING.reset(running)

    def _whole_or_pieces(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self.settings.fullgraph:
            return self._run(_pieces, module, args, kwargs)
        breaks = bool(self._broken) and _kind(module, args, kwargs) in self._broken
        if not breaks:
            try:
                if (result := self._run(_whole, module, args, kwargs)) is not None:
                    return result[0]
            except Exception as error:  # a break is found while tracing, so nothing has run
                if not (breaks := frames.is_break(error)):
                    raise
        output = self._in_pieces(module, args, kwargs)
        if breaks:  # and not because the model rejects these arguments
            self._broken.add(_kind(module, args, kwargs))
        return output

    def _in_pieces(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        inputs = (*args, *kwargs.values())
        device, dtype = _device(module, inputs), None
        if self.settings.autocast and self._is_bare(device) and not _has_16_bit_weights(module):
            dtype = self.settings.low_dtype(device)
        if dtype is None:
            return self._run(_pieces, module, args, kwargs)
        try:
            with torch.autocast(device.type, dtype):
                output = self._run(_pieces, module, args, kwargs)
        except RuntimeError as error:
            error.add_note(_UNDER_AUTOCAST)
            raise
        return outputs.widened(output, dtype, inputs)

    def _is_bare(self, device: torch.device) -> bool:
        """Whether the caller has no autocast block open, enabled or not.

        To recompute, a checkpoint replays "no block" as disabled blocks.
        """
        if device.type not in compat.autocast_devices() or torch.is_autocast_enabled(device.type):
            return False
        depth = compat.autocast_depth()
        is_replay = depth == _REPLAYED_BLOCKS and compat.in_backward()
        return depth == 0 or (is_replay and self._was_called_bare)

    def _would_overflow(self, module: nn.Module, args: Any) -> bool:
        if not vars(module)[PART].overflows_fp16 or _has_16_bit_weights(module):
            return False
        return formats.is_narrow(self.settings.low_dtype(_device(module, args)))

    def _narrow(self, cache: Any, module: nn.Module) -> None:
        if not caches.is_empty(cache):
            return
        dtype, device = self.settings.cache_dtype, _device(module, ())
        if dtype is None:
            generating = any(frame.f_code.co_name == "generate" for frame in stack.frames())
            is_lowered = self._is_bare(device) or torch.is_autocast_enabled(device.type)
            if generating and is_lowered and not self.settings.may_protect_attention:
                dtype = None if _has_16_bit_weights(module) else self.settings.low_dtype(device)
        if dtype in formats.HALF:
            caches.narrow(cache, dtype, module)


def _kind(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, ...]:
    given = frozenset(name for name, value in kwargs.items() if value is not None)
    return type(module), module.training, torch.is_grad_enabled(), len(args), given


def _device(module: nn.Module, inputs: Any) -> torch.device:
    """Inputs come first, since offloaded weights wait elsewhere."""
    values = itertools.chain(inputs, module.parameters(), module.buffers())
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    return next((t.device for t in tensors), torch.get_default_device())


def _has_16_bit_weights(module: nn.Module) -> bool:
    return any(weight.dtype in formats.HALF for weight in module.parameters())
