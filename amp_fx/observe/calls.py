"""The call that `explain` and `compare` take: its arguments, its options and its loss."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from amp_fx import compat
from amp_fx.compat import frozen_weights
from amp_fx.errors import AmpFxError, OptionError
from amp_fx.observe.metrics import tensors_in

BACKEND_NAME = "amp_fx"
Loss = Callable[[Any], torch.Tensor]


def checked(
    verb: str, model: object, args: Any, kwargs: Any, loss: object
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if not callable(model):
        raise OptionError(f"{verb} needs a module or a function, not {type(model).__name__}.")
    if isinstance(model, torch.nn.Module) and any(map(frozen_weights.is_freed, model.parameters())):
        raise AmpFxError(
            f"{verb} needs the model's weights, but keep_weights=False has freed them. Bring them "
            "back with load_state_dict first."
        )
    if isinstance(args, torch.Tensor):
        args = (args,)
    if isinstance(args, Mapping):
        raise OptionError("args must be a tuple. Pass a dict of keyword arguments as kwargs=.")
    if not isinstance(args, tuple | list):
        raise OptionError(f"args must be a tuple of example inputs, not {type(args).__name__}.")
    if not isinstance(kwargs, Mapping | None):
        raise OptionError(f"kwargs must be a dict, not {type(kwargs).__name__}.")
    if loss is not None and not callable(loss):
        raise OptionError(f"loss must be a function of the output, not {type(loss).__name__}.")
    return args, kwargs or {}


def options_of(model: object) -> dict[str, Any]:
    """Return the options that a model was compiled with, if its backend is amp_fx."""
    if (part := getattr(type(compat.uncompiled(model)), compat.PART, None)) is not None:
        return {name: value for name, value in part.options.items() if name != "freeze"}
    backend, keywords = compat.compiled_with(model)
    if getattr(backend, "__name__", "") != BACKEND_NAME:
        return {}
    return {"mode": keywords.get("mode"), **keywords.get("options", {})}


def freeze_of(model: object) -> dict[str, Any]:
    """Return the option that makes a plan that of ``freeze=True``, if the model is frozen."""
    part = getattr(type(compat.uncompiled(model)), compat.PART, None)
    return {"freeze": part.options["freeze"]} if part and "freeze" in part.options else {}


def roots(output: Any, loss: Loss | None) -> list[torch.Tensor]:
    """Return where backward starts: the loss, or else the scalar outputs, or else all outputs."""
    if loss is not None:
        output = loss(output)
        if not isinstance(output, torch.Tensor) or output.numel() != 1:
            raise OptionError("loss must turn the model's output into a tensor with one element.")
    elif isinstance(output, Mapping) and output.get("loss") is not None:
        output = output["loss"]
    found = [t for t in tensors_in(output) if t.grad_fn is not None and t.is_floating_point()]
    return [t for t in found if t.dim() == 0] or found


def direction(root: torch.Tensor) -> torch.Tensor:
    """Return a fixed random gradient of norm 1. A softmax or a norm maps all ones to zero."""
    if root.numel() == 1:
        return torch.ones_like(root)
    with compat.without_modes():
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(root.shape, generator=generator, device="cpu")
        return (noise / math.sqrt(max(root.numel(), 1))).to(root)
