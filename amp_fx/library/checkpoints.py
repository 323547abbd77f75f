"""The hook by which transformers and PEFT make a frozen embedding's output need a gradient.

They add it along with checkpointing, which Trainer turns on after `compile`. Its
``requires_grad_()`` would break the graph at the model's first line.
"""

import sys
from typing import Any

import torch
from torch import nn

from amp_fx.compat import frames

_NAMES = ("make_inputs_require_grads", "make_inputs_require_grad")


class NeedsGradient:
    """A replacement for that hook, which adds a zero that needs a gradient. Dynamo can trace it."""

    def __init__(self, device: torch.device) -> None:
        self.zero = torch.zeros((), device=device, requires_grad=True)

    def __call__(self, module: nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        if output.requires_grad:
            return output
        if torch.compiler.is_dynamo_compiling():
            return output + self.zero
        return output.requires_grad_(True)


def make_traceable(model: nn.Module) -> None:
    if not model.training or "transformers" not in sys.modules:
        return
    for module in model.modules():
        hooks = frames.forward_hooks(module)
        for key, hook in hooks.items():
            is_ours = isinstance(hook, NeedsGradient)
            if is_ours or (getattr(hook, "__name__", "") in _NAMES and _is_from_library(hook)):
                device = next(module.parameters(), torch.empty(0)).device
                if device.type != "meta" and not (is_ours and hook.zero.device == device):
                    hooks[key] = NeedsGradient(device)


def _is_from_library(hook: Any) -> bool:
    return hook.__module__.partition(".")[0] in ("transformers", "peft")
