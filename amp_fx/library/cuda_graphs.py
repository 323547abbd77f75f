"""CUDA graphs for inference: which calls get them, and what must outlive a replay.

A CUDA graph writes only to inputs that never move, and its next replay overwrites its outputs.
"""

import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from amp_fx import compat
from amp_fx.compat import static_inputs
from amp_fx.library import caches
from amp_fx.options import Options

_SETTING = "triton.cudagraphs"
# These may synchronize with the device, which is an error while a CUDA graph is captured.
_UNCAPTURABLE = ("amp_fx::experts", "transformers::grouped_mm_fallback")
_REQUESTED = contextvars.ContextVar("amp_fx_cuda_graphs", default=False)
_SEEN = WeakIdKeyDictionary()  # the static caches that a compiled call has filled


def get_compiled_call(self: nn.Module, *args: Any, **kwargs: Any) -> Callable[..., Any]:
    """The method by which ``generate`` compiles a model. Only its wish for CUDA graphs is kept."""
    below: Any = super(getattr(type(self), compat.PART).owner, self)
    backend, _ = compat.compiled_with(below.get_compiled_call(*args, **kwargs))
    is_requested = bool(getattr(backend, "config", {}).get(_SETTING))

    def call(*args: Any, **kwargs: Any) -> Any:
        token = _REQUESTED.set(is_requested)
        try:
            return self(*args, **kwargs)
        finally:
            _REQUESTED.reset(token)

    return call


def asked_by(options: Options) -> bool | None:
    """Return whether `options` turn CUDA graphs on, or None if they leave that open."""
    if options.inner != "inductor":
        return False
    otherwise = False if "no-cudagraphs" in (options.mode or "") else None
    return compat.inductor_backend(options.mode, options.inductor).config.get(_SETTING, otherwise)


def are_used(asked: bool | None, cache: Any) -> bool:
    """Whether a call gets CUDA graphs. With a KV cache, all its tensors must be static."""
    if asked is None:
        asked = _REQUESTED.get() or compat.inductor_setting(_SETTING)
    if not asked or cache is None:
        return asked
    return cache in _SEEN and all(static_inputs.is_marked(t) for *_, t in _static_state(cache))


def switched(options: Options, asked: bool | None, used: bool) -> dict[str, Any]:
    """Return the Inductor options that turn CUDA graphs on or off for a call."""
    if not used:
        return {_SETTING: False} if asked is not False else {}
    name = "custom_should_partition_ops"
    return {
        _SETTING: True,
        name: [*compat.inductor_setting(name, options.inductor), *_UNCAPTURABLE],
    }


def is_new_static(cache: Any) -> bool:
    """Whether `cache` is a static one that no compiled call has written to yet."""
    own = getattr(cache, "self_attention_cache", cache)
    if cache in _SEEN or not getattr(cache, "is_compileable", False):
        return False
    return type(own).__name__ != "DynamicCache" and not getattr(own, "offloading", False)


def make_static(cache: Any) -> None:
    """Move what a graph allocated for a static cache to memory of its own, and mark it static.

    transformers marks a cache where it allocates it, which it cannot do while Dynamo traces.
    """
    for holder, key, tensor in _static_state(cache):
        if not static_inputs.is_marked(tensor):
            holder[key] = tensor.clone(memory_format=torch.contiguous_format)
            static_inputs.mark(holder[key])
    _SEEN[cache] = True


def copied_out(output: Any) -> Any:
    """Return `output` with copies of its tensors, which a later replay would overwrite."""

    def copied(value: Any) -> Any:
        if caches.is_cache(value):
            for holder, key, tensor in _state(caches.layers_of(value)):
                if not static_inputs.is_marked(tensor):
                    holder[key] = tensor.clone()
        return value.clone() if isinstance(value, Tensor) else value

    return compat.pytree.tree_map(copied, output, is_leaf=caches.is_cache)


def _static_state(cache: Any) -> Iterator[tuple[Any, Any, Tensor]]:
    return _state([each for each in caches.layers_of(cache) if each.is_compileable])


def _state(layers: list[Any]) -> Iterator[tuple[Any, Any, Tensor]]:
    """Yield each tensor of `layers`, with the dict that holds it and its key there."""
    for layer in layers:
        attributes = vars(layer)
        for holder in (attributes, *(v for v in attributes.values() if type(v) is dict)):
            for key, value in holder.items():
                if isinstance(value, Tensor):
                    yield holder, key, value
