"""What the tuner needs: room for recompiles, real values, and a hook on the kernels that run."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_MOST_RECOMPILES = 128


def capturing_everything() -> contextlib.AbstractContextManager[Any]:
    """A frame that fell back to eager would run in float32, and hide the policy's error."""
    from torch._dynamo import config

    return config.patch(recompile_limit=_MOST_RECOMPILES, suppress_errors=False)


def uncompiled(model: Any) -> Any:
    """What ``torch.compile`` was given, if `model` is its result."""
    if isinstance(model, torch.nn.Module):
        return model._modules.get("_orig_mod", model)
    return getattr(model, "_torchdynamo_orig_callable", model)


def real_values(tensor: torch.Tensor) -> torch.Tensor | None:
    """The values behind a functorch wrapper. None for a fake tensor or another subclass."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor if plain and not torch._is_functional_tensor(tensor) else None


def outside_functorch() -> contextlib.AbstractContextManager[Any]:
    return torch._C._DisableFuncTorch()


class KernelHook(TorchDispatchMode):
    """Hands each kernel call, those of Inductor's code too, to ``run(op, args, kwargs)``."""

    supports_higher_order_operators = True

    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()
        self._run = run

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(func, args, kwargs or {})
