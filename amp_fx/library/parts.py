"""The modules of a model that its library calls from outside ``forward``."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from amp_fx import compat
from amp_fx.errors import OptionError

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_PRETRAINED = ("transformers.modeling_utils", "PreTrainedModel")
_PEFT = ("peft.peft_model", "PeftModel")


def is_instance(value: object, module: str, name: str) -> bool:
    """Like ``isinstance``, for a class of a library that may not have been imported."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def is_from_transformers(module: nn.Module) -> bool:
    """Whether `module` is a model of transformers, or PEFT's wrapper of one."""
    return is_instance(module, *_PRETRAINED) or is_instance(module, *_PEFT)


def without_peft(module: Any) -> nn.Module:
    """Return the model that PEFT wraps, whose output it passes on, or else `module`."""
    return module.get_base_model() if is_instance(module, *_PEFT) else module


def roots(model: object) -> list[nn.Module]:
    """Return the model itself, or a pipeline's models. Raise for what cannot be compiled."""
    if isinstance(model, nn.Module):
        return [_checked(model)]
    if isinstance(model, type):
        raise OptionError(
            f"compile needs a model, not the class {model.__name__}. Build one first."
        )
    if is_instance(model, "transformers.pipelines.base", "Pipeline"):
        return roots(model.model)  # type: ignore[attr-defined]
    components = getattr(model, "components", None)
    if isinstance(components, Mapping):
        found = [part for part in components.values() if isinstance(part, nn.Module)]
        if found:
            return [_checked(part) for part in found]
    advice = ""
    if isinstance(model, str):
        advice = " Load the model first, and pass that."
    elif isinstance(getattr(model, "__self__", None), nn.Module):
        advice = " Pass the module that has this method."
    elif callable(model):
        advice = ' For a function, use torch.compile(function, backend="amp_fx").'
    raise OptionError(
        "compile needs an nn.Module, or a pipeline of diffusers or transformers, "
        f"not {type(model).__name__}.{advice}"
    )


def _checked(module: nn.Module) -> nn.Module:
    name = type(module).__name__
    if isinstance(module, _WRAPPERS):
        return _checked(module.module)
    if isinstance(module, torch.jit.ScriptModule):
        raise OptionError("compile cannot trace TorchScript. Pass the module that was scripted.")
    if compat.uncompiled(module) is not module:
        raise OptionError("compile got a result of torch.compile. Pass the model that it wraps.")
    if type(module).forward is nn.Module.forward and "forward" not in vars(module):
        raise OptionError(f"{name} has no forward to compile. Pass each of the modules it holds.")
    return module


def of(root: nn.Module) -> Iterator[nn.Module]:
    """Yield `root` and the modules that `generate` calls directly: a PEFT base, an encoder."""
    yield root
    for module in root.modules():
        if module is not root and is_instance(module, *_PRETRAINED):
            yield module
        yield from halves_of_autoencoder(module)


def halves_of_autoencoder(module: nn.Module) -> list[nn.Module]:
    """Return the encoder and decoder of a diffusers autoencoder, which bypass its ``forward``."""
    if not is_instance(module, "diffusers.models.modeling_utils", "ModelMixin"):
        return []
    halves = (getattr(module, name, None) for name in ("encoder", "decoder"))
    return [half for half in halves if isinstance(half, nn.Module) and hasattr(module, "decode")]


def overflowing_fp16(root: nn.Module) -> list[nn.Module]:
    """Return the autoencoders, and their halves, whose ``force_upcast`` rules out float16."""
    return [
        part
        for module in root.modules()
        if (halves := halves_of_autoencoder(module))
        and getattr(module.config, "force_upcast", None)
        for part in (module, *halves)
    ]
