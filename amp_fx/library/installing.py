"""Set up a model's parts."""

from typing import Any, TypeVar

import torch

from amp_fx.library import calls, classes, parts
from amp_fx.library.settings import Settings

Model = TypeVar("Model")


def compile(
    model: Model,
    *,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    autocast: bool = True,
    cache_dtype: torch.dtype | str | None = None,
    **options: Any,
) -> Model:
    """Compile a module or a pipeline with amp_fx, in place, and return it.

    That covers ``forward``, ``generate`` and a pipeline's models. `options` are the backend's, and
    `dynamic` and `fullgraph` are those of ``torch.compile``. A second call replaces the first.

    A linear, convolution or RNN layer that Dynamo does not capture is lowered by itself, unless
    `autocast` is false. `cache_dtype` is the dtype of transformers' KV cache. By default
    ``generate`` keeps each of its layers in the type in which that layer's attention runs.
    """
    roots = parts.roots(model)
    compiler = calls.Compiler(Settings.parse(options, dynamic, fullgraph, autocast, cache_dtype))
    for root in roots:
        earlier = [module for module in root.modules() if calls.part_of(module)]
        overflowing = parts.overflowing_fp16(root)
        for module in dict.fromkeys([*parts.of(root), *earlier]):
            classes.attach(module, compiler, module in overflowing)
    return model
