"""What ``freeze=True`` needs: tensors without memory, hooks of state dicts, and new inputs."""

import ctypes
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from amp_fx.compat.tensors import FakeTensorMode, has_data, version_of

_FREED = "amp_fx_freed"
APPLY = "_apply"  # the method of a module behind ``to``, ``cuda``, ``half`` and their like


def without_memory(like: torch.Tensor, message: str) -> torch.Tensor:
    """Return a tensor with the layout of `like`. Reading or writing its values raises `message`."""
    storage: Any = torch._C._construct_storage_from_data_pointer(0, like.device, like.nbytes)
    tensor = like.new_empty(0).set_(storage, 0, like.shape, like.stride())
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, message)
    # The method of this name does not catch that error (2.11 to 2.14), and aborts the process.
    storage.is_shared = lambda: False
    setattr(storage, _FREED, True)
    return tensor


def is_freed(value: Any) -> bool:
    """Whether `value` is a result of `without_memory`, or a view of one."""
    is_dense = has_data(value) and not nn.parameter.is_lazy(value)
    return is_dense and hasattr(value.untyped_storage(), _FREED)


def return_free_memory() -> None:
    """Give the heap's free pages back to the system. glibc keeps those of most weights."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def version_reader(tensors: Sequence[torch.Tensor]) -> Callable[[torch.Tensor], int | None]:
    """Return the fastest function that gives the version counter of each of these tensors."""
    has_all = not any(tensor.is_inference() for tensor in tensors)
    return operator.attrgetter("_version") if has_all else version_of


def hook_state_dicts(module: nn.Module, on_save: Any, on_load: Any) -> None:
    """Have two functions called before `module` saves or loads its state, unless they are."""
    if on_save not in module._state_dict_pre_hooks.values():
        module.register_state_dict_pre_hook(on_save)
        module.register_load_state_dict_pre_hook(on_load)


def unhook_state_dicts(module: nn.Module, *functions: Any) -> None:
    for hooks in (module._state_dict_pre_hooks, module._load_state_dict_pre_hooks):
        for key in [key for key, hook in hooks.items() if getattr(hook, "hook", hook) in functions]:
            del hooks[key]


def fake_parameter(mode: FakeTensorMode, like: torch.Tensor, device: torch.device) -> Any:
    with mode:
        tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
        return nn.Parameter(tensor, requires_grad=False)


def declare_static(placeholder: fx.Node) -> None:
    """Tell AOTAutograd that an input is none of Dynamo's, and that CUDA graphs need not copy it."""
    placeholder._dynamo_source = None  # type: ignore[attr-defined]
    placeholder.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"}


def without_inductor_freezing() -> Any:
    return torch._inductor.config.patch(freezing=False)
