"""Lets a graph know that an attention mask is all ones, which eager transformers checks itself.

The mask is made again inside the graph and not dropped, because None means something else to some
models: they then look for packed sequences, or for padding tokens.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp_fx import compat

_TOKENS = ("input_ids", "inputs_embeds")


def positional_names(forward: Callable[..., Any]) -> tuple[str, ...]:
    """Return the names of the arguments that a method takes by position, after ``self``."""
    parameters = inspect.signature(forward).parameters.values()
    return tuple(each.name for each in parameters if each.kind < each.VAR_POSITIONAL)[1:]


def all_ones(names: tuple[str, ...], args: Any, kwargs: dict[str, Any]) -> tuple[str, ...]:
    """Return the names of the masks that cover just this call's tokens, and mask none of them.

    That synchronizes with the device. A decoding step, whose mask covers earlier tokens, does not.
    """
    given, found = dict(zip(names, args, strict=False)) | kwargs, []
    for prefix in ("", "decoder_"):
        mask: Any = given.get(name := f"{prefix}attention_mask")
        if not compat.has_data(mask) or mask.ndim != 2 or mask.shape[1] < 2 or mask.requires_grad:
            continue
        tokens = (given.get(prefix + each) for each in _TOKENS)
        if not any(isinstance(each, Tensor) and each.shape[:2] == mask.shape for each in tokens):
            continue
        if not (mask.is_cuda and torch.cuda.is_current_stream_capturing()) and (mask == 1).all():
            found.append(name)
    return tuple(found)


def remade(ones: tuple[str, ...], names: tuple[str, ...], args: Any, kwargs: Any) -> Any:
    """Return the arguments with a new tensor of ones for each mask that `ones` names."""
    places = [at for at, name in enumerate(names) if name in ones]
    return (
        tuple(torch.ones_like(each) if at in places else each for at, each in enumerate(args)),
        {name: torch.ones_like(each) if name in ones else each for name, each in kwargs.items()},
    )
