"""Lower the linear, convolution and RNN layers that Dynamo does not capture, one by one.

During a call with graph breaks, each such layer has a subclass that intercepts its matmul or
convolution. The planner decides as for a graph of that op alone, and the result keeps its dtype.
"""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from amp_fx import backend, compat
from amp_fx.autotune import size_class
from amp_fx.compat import checkpoints, frames
from amp_fx.library.settings import Settings
from amp_fx.library.subclasses import named_like
from amp_fx.passes import eager_layers
from amp_fx.passes.graph import autocast
from amp_fx.passes.plan import Decision
from amp_fx.policy import Role, formats, ops

_LAYER_TYPES = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.RNN, nn.GRU, nn.LSTM, nn.RNNCell, nn.GRUCell, nn.LSTMCell),
)
_CALL: contextvars.ContextVar["_Call | None"] = contextvars.ContextVar("layers", default=None)
_LOCK = threading.Lock()
_USERS = collections.Counter[int]()  # the calls in progress, by the id of a layer
_OWN_CLASS = "amp_fx_own_class"


@dataclasses.dataclass(frozen=True)
class _Call:
    model: nn.Module
    settings: Settings
    decisions: dict[Any, Decision]
    names: dict[int, str]  # by the id of a layer

    def decide(self, layer: nn.Module, function: Any, args: Any) -> Decision:
        x, name = args[0], self.names[id(layer)]
        shapes = [(tuple(map(size_class, t.shape)), t.requires_grad) for t in _floats(args)]
        state = torch.is_grad_enabled(), torch.get_autocast_dtype(x.device.type)
        if (key := (name, function, x.dtype, x.device, *state, *shapes)) not in self.decisions:
            options = self.settings.options
            decision, warnings = eager_layers.decide(function, args, self.model, name, options)
            backend.amp_fx.warn_once(warnings)
            self.decisions[key] = decision
        return self.decisions[key]


@contextlib.contextmanager
def lowered(model: nn.Module, settings: Settings, decisions: dict[Any, Decision]) -> Iterator[None]:
    """Lower the layers of `model` that run eagerly in the block. `decisions` is a cache."""
    named = [(name, m) for name, m in model.named_modules() if isinstance(m, _LAYER_TYPES)]
    token = _CALL.set(_Call(model, settings, decisions, {id(layer): name for name, layer in named}))
    with _LOCK:
        for _, layer in named:
            _USERS[id(layer)] += 1
            if not hasattr(type(layer), _OWN_CLASS):
                object.__setattr__(layer, "__class__", _lowering_class(cast(Any, type(layer))))
    try:
        yield
    finally:
        _CALL.reset(token)
        with _LOCK:
            for _, layer in named:
                _USERS[id(layer)] -= 1
                if not _USERS[id(layer)]:
                    del _USERS[id(layer)]
                    own = vars(type(layer)).get(_OWN_CLASS, type(layer))
                    object.__setattr__(layer, "__class__", own)


@functools.lru_cache(maxsize=1024)
def _lowering_class(kind: type) -> type:
    """Derive a class with our ``forward`` just above torch's, so a subclass's still runs first."""
    layer = _lowering_base(next(each for each in _LAYER_TYPES if issubclass(kind, each)))
    bases = (layer,) if kind in _LAYER_TYPES else (kind, layer)
    return named_like(kind, bases, {_OWN_CLASS: kind, "__reduce_ex__": _reduce})


def _reduce(self: nn.Module, protocol: int) -> Any:
    """Pickle or copy the layer with its original class, also during a call."""
    plain = object.__new__(getattr(type(self), _OWN_CLASS))
    vars(plain).update(vars(self))
    _, args, *rest = reduced = plain.__reduce_ex__(protocol)
    return (object.__new__, args, *rest) if args == (type(plain),) else reduced


@functools.cache
def _lowering_base(kind: Any) -> type:
    run = torch.compiler.disable(_run)

    @functools.wraps(kind.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return kind.forward(self, *args, **kwargs)
        return run(kind.forward, self, args, kwargs)

    frames.skip_frames_of(forward)
    return type(kind.__name__, (kind,), {"forward": forward})


def _run(forward: Callable[..., Any], layer: nn.Module, args: Any, kwargs: Any) -> Any:
    call = _CALL.get()
    if call is None or id(layer) not in call.names or frames.is_compile_off():
        return forward(layer, *args, **kwargs)
    # A checkpoint around this call must recompute its layers in their present dtypes.
    block = functools.partial(lowered, call.model, call.settings, call.decisions)
    checkpoints.on_replay(f"layers of {id(call.model)}", block)
    with _LoweringMode(call, layer):
        return forward(layer, *args, **kwargs)


def _floats(args: Any) -> list[Tensor]:
    leaves = compat.pytree.tree_leaves(args)
    return [each for each in leaves if isinstance(each, Tensor) and each.is_floating_point()]


def _cast(values: Any, *dtypes: torch.dtype) -> Any:
    def each(value: Tensor) -> Tensor:
        return functools.reduce(Tensor.to, dtypes, value) if value.is_floating_point() else value

    return compat.pytree.tree_map_only(Tensor, each, values)


class _LoweringMode(TorchFunctionMode):
    def __init__(self, call: _Call, layer: nn.Module) -> None:
        super().__init__()
        self._call, self._layer = call, layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_layer = name == "linear" or name in ops.CONVOLUTION or name in eager_layers.RECURRENT
        if kwargs or not is_layer or not _is_ours_to_lower(_floats(args)):
            return func(*args, **(kwargs or {}))
        decision, x = self._call.decide(self._layer, func, args), args[0]
        dtype = decision.result if decision.format else decision.dtype
        if decision.role is Role.KEEP or dtype in (None, x.dtype):
            return func(*args)
        assert dtype is not None
        if decision.role is Role.LOW_INPUTS:
            return func(*_cast(args, dtype, x.dtype))
        if name in eager_layers.RECURRENT and dtype in formats.HALF:
            # It packs the weights as each library wants them, and keeps the state in float32.
            with torch.autocast(x.device.type, dtype, cache_enabled=False):
                return _cast(func(x.to(dtype), *args[1:]), x.dtype)
        return _cast(func(*_cast(args, dtype)), x.dtype)


def _is_ours_to_lower(tensors: list[Tensor]) -> bool:
    """Whether to lower. The user's autocast block holds, and mismatched operands still raise."""
    kinds = {(t.dtype, t.device.type) for t in tensors}
    if len(kinds) != 1 or not all(map(compat.has_data, tensors)):
        return False
    ((dtype, device),) = kinds
    if dtype not in formats.MANAGED or device not in compat.autocast_devices():
        return False
    return not (autocast.inside_disabled_block() or torch.is_autocast_enabled(device))
