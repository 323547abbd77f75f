"""A KV cache of transformers crosses a package's edge as a tuple of ``(keys, values)`` pairs.

An encoder-decoder's has four tensors for each layer: those of self-attention come first.
"""

import sys
from typing import Any

from torch import Tensor

from amp_fx.errors import OptionError

_MODULE = "transformers.cache_utils"
_GROWING, _SLIDING = "DynamicLayer", "DynamicSlidingWindowLayer"


def is_cache(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get(_MODULE), "Cache", ()))


def to_tuples(cache: Any, *, is_input: bool) -> tuple[tuple[Tensor, ...], ...]:
    """Return the tensors of each layer, or raise if they are not all of the cache's state."""
    if hasattr(cache, "cross_attention_cache"):
        halves = (cache.self_attention_cache, cache.cross_attention_cache)
        own, cross = (to_tuples(half, is_input=is_input) for half in halves)
        return tuple(a + b for a, b in zip(own, cross, strict=True))
    # A sliding window also counts the tokens that it has dropped.
    allowed = (_GROWING,) if is_input else (_GROWING, _SLIDING)
    for layer in getattr(cache, "layers", None) or [cache]:
        kind = next((k for k in type(layer).__mro__ if k.__module__ == _MODULE), type(layer))
        is_empty = kind.__name__ in allowed and layer.keys is None
        if is_empty or kind.__name__ not in allowed:
            raise OptionError(
                f"A package cannot {'take' if is_input else 'return'} this cache, which is empty "
                f"or has more state than keys and values ({kind.__name__}). "
                "Pass use_cache=False in kwargs, and no cache."
            )
    return tuple((layer.keys, layer.values) for layer in cache.layers)


def from_tuples(layers: tuple[tuple[Tensor, ...], ...]) -> Any:
    module = sys.modules[_MODULE]
    return (module.DynamicCache if len(layers[0]) == 2 else module.EncoderDecoderCache)(layers)
