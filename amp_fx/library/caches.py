"""transformers' KV caches: 16-bit storage, and one graph for all their lengths."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from amp_fx.compat import frames
from amp_fx.library.parts import is_instance

_MODULE = "transformers.cache_utils"
# These only store what they are given. Other layers quantize it, or hold a recurrent state.
_PLAIN = ("DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer")
# The dimension that counts tokens, for arguments with or without the prefix "decoder_".
_TOKENS = {
    "input_ids": -1,
    "attention_mask": -1,
    "position_ids": -1,
    "cache_position": -1,
    "token_type_ids": -1,
    "inputs_embeds": -2,
}


def find(arguments: Iterable[Any]) -> Any:
    return next((value for value in arguments if is_instance(value, _MODULE, "Cache")), None)


def is_empty(cache: Any) -> bool:
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
    return not any(getattr(layer, "is_initialized", False) for layer in layers)


def narrow(cache: Any, dtype: torch.dtype, model: nn.Module) -> None:
    """Make an empty cache store `dtype`. The model still gets the dtype that it put in.

    Cross-attention reads its layers without calling them, so those stay as they are.
    """
    cache = getattr(cache, "self_attention_cache", cache)
    if type(cache).__module__ != _MODULE:
        return
    config = model.config.get_text_config(decoder=True) if hasattr(model, "config") else None  # type: ignore[operator, union-attr]
    crossing = getattr(config, "cross_attention_layers", None) or ()
    for index, layer in enumerate(cache.layers):
        if index not in crossing:
            layer.__class__ = _narrow_class(layer.__class__, dtype)
    if getattr(cache, "layer_class_to_replicate", None) and not crossing:
        cache.layer_class_to_replicate = _narrow_class(cache.layer_class_to_replicate, dtype)


@functools.cache
def _narrow_class(base: Any, dtype: torch.dtype) -> Any:
    if base.__module__ != _MODULE or base.__name__ not in _PLAIN:
        return base

    class Narrow(base):
        def update(self, keys: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
            stored = base.update(self, keys.to(dtype), values.to(dtype), *args, **kwargs)
            return stored[0].to(keys.dtype), stored[1].to(values.dtype)

    Narrow.__name__ = Narrow.__qualname__ = f"{base.__name__}_{str(dtype).removeprefix('torch.')}"
    return Narrow


def __getattr__(name: str) -> Any:
    """The classes above, for pickle."""
    base, _, dtype = name.partition("_")
    if base not in _PLAIN:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from transformers import cache_utils

    return _narrow_class(getattr(cache_utils, base), getattr(torch, dtype))


def with_dynamic_lengths(cache: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Tell Dynamo at the first call which sizes will change, and spare it a graph for each."""
    halves = ("self_attention_cache", "cross_attention_cache")
    for half in [getattr(cache, name) for name in halves if hasattr(cache, name)] or [cache]:
        for layer in getattr(half, "layers", ()):
            for name in ("keys", "values"):
                stored = getattr(layer, name, None)
                if isinstance(stored, torch.Tensor) and stored.ndim > 2:
                    # Inductor leaves a prompt's heads interleaved, unlike those of later steps.
                    if stored.stride(-2) != stored.shape[-1]:
                        stored = stored.clone(memory_format=torch.contiguous_format)
                        setattr(layer, name, stored)
                    frames.mark_dynamic(stored, -2)
    marked = dict(kwargs)
    for name, value in kwargs.items():
        if (dim := _TOKENS.get(name.removeprefix("decoder_"))) is not None:
            marked[name] = _marked(value, dim)
    if isinstance(encoded := kwargs.get("encoder_outputs"), Mapping):
        states = encoded.get("last_hidden_state")
        if isinstance(states, torch.Tensor) and states.ndim > 2:
            frames.mark_dynamic(states, -2)
    return marked


def _marked(value: Any, dim: int) -> Any:
    if isinstance(value, dict):  # a mask for each kind of layer
        return {key: _marked(item, dim) for key, item in value.items()}
    if not isinstance(value, torch.Tensor) or value.ndim < -dim:
        return value
    # A fresh tensor, since the mark stays on it, and a slice's strides would be guarded.
    value = value.clone(memory_format=torch.contiguous_format)
    for each in (-2, -1) if value.ndim == 4 else (dim,):
        if value.shape[each] > 1:
            frames.mark_dynamic(value, each)
    return value
