"""transformers' KV caches: 16-bit storage, and one layout for all their sizes."""

import collections
import contextlib
import functools
import math
import sys
import threading
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from amp_fx import backend
from amp_fx.compat import symbols
from amp_fx.library.parts import is_instance
from amp_fx.observe import record
from amp_fx.passes.graph import stack
from amp_fx.policy import formats, ops

_MODULE = "transformers.cache_utils"
# These only store what they are given. Other layers quantize it, or hold a recurrent state.
_PLAIN = ("DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer")
_UNKNOWN = (
    "this version of transformers has no {missing}, so its KV cache keeps its dtype, and new "
    "lengths may be compiled again. Upgrade transformers."
)
CROSS, WINDOW, PAST = "cross", "window", "past"
_ATTENTION = ops.ATTENTION | {"matmul", "bmm", "baddbmm", "einsum"}


def is_cache(value: object) -> bool:
    return is_instance(value, _MODULE, "Cache")


def layers_of(cache: Any) -> list[Any]:
    """Return the layers of a cache, with those of an encoder-decoder's cross-attention."""
    names = ("self_attention_cache", "cross_attention_cache")
    halves = [getattr(cache, name) for name in names if hasattr(cache, name)] or [cache]
    return [layer for half in halves for layer in getattr(half, "layers", ())]


def find(arguments: Iterable[Any]) -> Any:
    """Return the KV cache among a call's arguments, if it has the attributes that we rely on."""
    cache = next(filter(is_cache, arguments), None)
    own = getattr(cache, "self_attention_cache", cache)
    if type(own).__module__ == _MODULE and (missing := _missing(own)):
        backend.amp_fx.warn_once([_UNKNOWN.format(missing=missing)])
        return None
    return cache


def _missing(cache: Any) -> str | None:
    if not hasattr(sys.modules[_MODULE], _PLAIN[0]):
        return _PLAIN[0]
    if not isinstance(getattr(cache, "layers", None), list):
        return f"{type(cache).__name__}.layers"
    plain = [layer for layer in cache.layers[:1] if type(layer).__name__ in _PLAIN]
    needed = ("keys", "values", "is_initialized")
    lacks = (f"{type(each).__name__}.{n}" for each in plain for n in needed if not hasattr(each, n))
    return next(lacks, None)


def store_as(
    cache: Any, model: nn.Module, dtype: torch.dtype | None, is_new_static: bool
) -> contextlib.AbstractContextManager[None] | None:
    """Make an empty cache store `dtype`. The model still gets back the dtype that it put in.

    If `dtype` is None inside ``generate``, this returns a context manager for the call that fills
    the cache. On exit, that casts each layer to the dtype in which its attention ran.
    A new static cache may be allocated and yet empty, as it is for a prompt read in chunks.
    """
    cache = getattr(cache, "self_attention_cache", cache)
    if type(cache).__module__ != _MODULE:
        return None
    allocated = (layer for layer in cache.layers if getattr(layer, "is_initialized", False))
    if any(not (is_new_static and _is_plain(each)) or each.get_seq_length() for each in allocated):
        return None
    if dtype is None:
        return _following_attention(cache, model) if is_generating() else None
    if dtype in formats.HALF:
        for layer in _self_attention_layers(cache, model).values():
            _cast(layer, dtype)
        template = getattr(cache, "layer_class_to_replicate", None)
        if template and not _cross_attention_layers(model):
            cache.layer_class_to_replicate = _casting_class(template, dtype)
    return None


@contextlib.contextmanager
def _following_attention(cache: Any, model: nn.Module) -> Iterator[None]:
    """Cast the cache after the prefill, whose plan shows which layers downcast keys anyway."""
    thread, indices = threading.get_ident(), _layer_indices(model)
    seen = collections.defaultdict[int, set[Any]](set)  # the dtypes of each layer's attention

    def observe(made: record.Record) -> None:
        decisions = [each for each in made.plan.walk() if each.op in _ATTENTION]
        if not decisions or threading.get_ident() != thread:
            return
        # After a graph break, layers share a graph, which has the names of the first.
        running = stack.modules_in(stack.frames())[:1]
        inside = {index for module in running for index in _layer_indices(module).values()}
        for decision in decisions:
            names = decision.module.split(".")
            ends = (".".join(names[start:]) for start in range(len(names)))
            named = [indices[end] for end in ends if end in indices][:1]
            for index in inside if len(inside) == 1 and named else named:
                seen[index].add(decision.dtype)

    with record.observed_by(observe):
        yield
    for index, layer in _self_attention_layers(cache, model).items():
        dtype = next((half for half in formats.HALF if seen[index] == {half}), None)
        if dtype is not None and _is_plain(layer):
            stored = {getattr(each, "dtype", None) for each in (layer.keys, layer.values)}
            if torch.float32 in stored:
                _cast(layer, dtype)


def _is_plain(layer: Any) -> bool:
    return type(layer).__module__ == _MODULE and type(layer).__name__ in _PLAIN


def plain_kind(kind: type) -> str | None:
    """Return the name of the plain layer that `kind` is, in any dtype."""
    name = kind.__name__.partition("_")[0]
    return name if kind.__module__.startswith((_MODULE, "amp_fx.")) and name in _PLAIN else None


def _cast(layer: Any, dtype: torch.dtype) -> None:
    """Make a plain layer store `dtype` from now on."""
    if not _is_plain(layer):
        return
    layer.__class__ = _casting_class(layer.__class__, dtype)
    if layer.is_initialized:
        layer.dtype = dtype
        layer.keys, layer.values = (
            each.to(dtype, memory_format=torch.contiguous_format)
            for each in (layer.keys, layer.values)
        )


def _layer_indices(model: nn.Module) -> dict[str, int]:
    found: dict[str, int] = {}
    for name, module in stack.named(model):
        index = vars(module).get("layer_idx", found.get(name.rpartition(".")[0]))
        if isinstance(index, int):
            found[name] = index
    return found


def is_generating() -> bool:
    """Whether a ``generate`` of transformers is among the callers."""
    return any(
        frame.f_code.co_name == "generate"
        and frame.f_globals.get("__name__", "").startswith("transformers.")
        for frame in stack.frames()
    )


def _self_attention_layers(cache: Any, model: nn.Module) -> dict[int, Any]:
    """Return the layers to cast. Cross-attention reads its layers without calling ``update``."""
    cross = _cross_attention_layers(model)
    return {index: layer for index, layer in enumerate(cache.layers) if index not in cross}


def _cross_attention_layers(model: nn.Module) -> Collection[int]:
    config = getattr(model, "config", None)
    return getattr(getattr(config, "text_config", config), "cross_attention_layers", None) or ()


@functools.cache
def _casting_class(base: Any, dtype: torch.dtype) -> Any:
    """Return a subclass of a plain cache layer that stores `dtype`. Other layers keep `base`."""
    if base.__module__ != _MODULE or base.__name__ not in _PLAIN:
        return base

    class Casting(base):
        def update(self, keys: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
            stored = base.update(self, keys.to(dtype), values.to(dtype), *args, **kwargs)
            return stored[0].to(keys.dtype), stored[1].to(values.dtype)

    Casting.__name__ = Casting.__qualname__ = f"{base.__name__}_{formats.name_of(dtype)}"
    return Casting


def __getattr__(name: str) -> Any:
    """Let pickle find the classes of `_casting_class` by name."""
    base, _, dtype = name.partition("_")
    if base not in _PLAIN:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from transformers import cache_utils

    return _casting_class(getattr(cache_utils, base), getattr(torch, dtype))


def has_past(cache: Any) -> bool:
    """Whether the cache has been allocated, which a first call does."""
    return any(getattr(layer, "is_initialized", False) for layer in layers_of(cache))


def dtype_of(cache: Any) -> torch.dtype | None:
    return next((tensor.dtype for _, tensor in stored_in(cache)), None)


def stored_in(cache: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield each layer's keys and values, with what they hold: `CROSS`, `WINDOW` or `PAST`."""
    cross = getattr(getattr(cache, "cross_attention_cache", None), "layers", ())
    for layer in layers_of(cache):
        for name in ("keys", "values"):
            if isinstance(tensor := getattr(layer, name, None), Tensor) and tensor.ndim == 4:
                own = WINDOW if getattr(layer, "is_sliding", False) else PAST
                yield CROSS if any(layer is each for each in cross) else own, tensor


def unpadded_mask(cache: Any, tokens: Tensor, layer_type: str | None = None) -> Tensor | None:
    """Return a mask of no padding, in the form that `generate` gives a padded batch's mask.

    For a static cache, it may give a dict with a mask for each `layer_type`.
    """
    (batch, length), device, layers = tokens.shape[:2], tokens.device, layers_of(cache)
    kinds = {plain_kind(type(layer)) for layer in layers}
    if kinds <= set(_PLAIN[:2]) and layer_type is None:
        return torch.ones(batch, cache.get_seq_length() + length, dtype=torch.int64, device=device)
    if not kinds <= set(_PLAIN[2:]) or has_past(cache):
        return None
    slides = {"full_attention": [False], "sliding_attention": [True], None: [False, True]}
    sizes = {each.max_cache_len for each in layers if each.is_sliding in slides.get(layer_type, ())}
    if len(sizes) != 1 or length > min(sizes):  # a window could hide a token
        return None
    return torch.ones(batch, 1, length, min(sizes), dtype=torch.bool, device=device).tril()


@functools.lru_cache(maxsize=64)
def strides_for(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides of a new tensor of `shape`."""
    return tuple(math.prod(shape[index + 1 :]) for index in range(len(shape)))


def standardize(cache: Any) -> None:
    """Give the cache's tensors the strides and dispatch keys that its graph was compiled for."""
    for layer in layers_of(cache):
        state = vars(layer)
        for name, tensor in state.items():
            if type(tensor) is not Tensor:
                continue
            strides = tensor.stride()
            if name in ("keys", "values") and strides != (wanted := strides_for(tensor.shape)):
                if tensor.is_contiguous():  # only sizes of 1 have other strides
                    state[name] = alias(tensor, wanted)
                    continue
                # Inductor leaves a prompt's heads interleaved, unlike those of later steps.
                if tensor.ndim > 2 and strides[-2] != tensor.shape[-1]:
                    state[name] = tensor.clone(memory_format=torch.contiguous_format)
                    continue
            is_odd = symbols.is_view(tensor) or tensor.is_inference()
            if is_odd and not torch.is_inference_mode_enabled():
                state[name] = alias(tensor, strides)


def alias(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Return a tensor with the same memory and attributes, which is no view."""
    if tensor.requires_grad:
        return tensor
    place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, strides
    other = tensor.new_empty(0).set_(*place)
    vars(other).update(vars(tensor))
    return other
