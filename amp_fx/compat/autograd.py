"""Private APIs of autocast and autograd."""

import contextlib
from typing import Any

import torch

ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast


def autocast_devices() -> tuple[str, ...]:
    """Return the device types that have autocast, under the names that their tensors report."""
    custom = torch._C._get_privateuse1_backend_name()
    devices = torch._C._autocast_supported_devices()
    return tuple(custom if device == "privateuseone" else device for device in devices)


def autocast_depth() -> int:
    """Return how many ``torch.autocast`` blocks are open on this thread, enabled or not."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def backward_without_autocast() -> contextlib.AbstractContextManager[Any]:
    """By default AOTAutograd traces backward under the caller's autocast, lowering fp32 work."""
    import torch._functorch.config as config

    return config.patch(backward_pass_autocast="off")


def without_saved_tensor_hooks() -> contextlib.AbstractContextManager[Any]:
    """Hide what a compile runs from the caller's hooks. ``checkpoint`` would count those saves."""
    return torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing()


def in_compiled_autograd() -> bool:
    """Whether the graph being compiled is a backward pass that compiled autograd captured."""
    from torch._dynamo import compiled_autograd

    return bool(compiled_autograd.in_compiled_autograd_region)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
