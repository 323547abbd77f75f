"""Sliding windows of a dynamic KV cache, which one graph serves before and after they fill.

transformers' layer branches on whether its window is full, and each branch would be a graph. So
during a call the layer only grows, and its oldest tokens are dropped afterwards.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from amp_fx.library import caches

_ENDLESS = 1 << 30


@contextlib.contextmanager
def trimmed_afterwards(cache: Any) -> Iterator[None]:
    """On exit, each layer is as transformers would have left it."""
    classes = [(layer, layer.__class__) for layer in caches.layers_of(cache) if _slides(layer)]
    for layer, own in classes:
        layer.__class__ = _growing(own)
    try:
        yield
    finally:
        for layer, own in classes:
            layer.__class__ = own
            if _held(layer) > (most := layer.sliding_window - 1):
                layer.keys, layer.values = (
                    each[:, :, -most:].clone(memory_format=torch.contiguous_format)
                    for each in (layer.keys, layer.values)
                )


def are_filled(cache: Any, tokens: int) -> bool:
    """Whether a call with this many tokens reaches the end of a window."""
    growing = (layer for layer in caches.layers_of(cache) if hasattr(layer, "is_growing"))
    return any(_held(layer) + tokens >= layer.sliding_window for layer in growing)


def _slides(layer: Any) -> bool:
    """A layer that records its past, for assisted decoding, is trimmed by its caller."""
    is_ours = caches.plain_kind(type(layer)) == "DynamicSlidingWindowLayer"
    is_ours = is_ours and not hasattr(layer, "is_growing")
    return is_ours and layer.sliding_window > 1 and not getattr(layer, "record_past", False)


def _held(layer: Any) -> Any:
    return layer.keys.shape[-2] if layer.is_initialized and layer.keys.ndim == 4 else 0


@functools.cache
def _growing(base: Any) -> Any:
    def without_window(self: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
        window, self.sliding_window = self.sliding_window, _ENDLESS
        try:
            return method(self, *args, **kwargs)
        finally:
            self.sliding_window = window

    class Growing(base):
        is_growing = True

        def update(self, *args: Any, **kwargs: Any) -> Any:
            return without_window(self, base.update, *args, **kwargs)

        def get_mask_sizes(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
            length, _ = without_window(self, base.get_mask_sizes, *args, **kwargs)
            dropped = self.get_seq_length() - _held(self)
            return length - dropped, dropped

    Growing.__name__ = Growing.__qualname__ = f"{base.__name__}_growing"
    return Growing
