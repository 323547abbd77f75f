"""The constants that Inductor's graphs hold, such as frozen weights, and the bytes of tensors."""

from collections.abc import Iterable
from types import ModuleType

import torch

from amp_fx.compat.tensors import plain_parts


def generated_modules() -> list[ModuleType]:
    """Return the Python modules that Inductor has generated and loaded. Each graph has one."""
    from torch._inductor.codecache import PyCodeCache

    return list(PyCodeCache.modules)


def constants_of(module: ModuleType) -> list[torch.Tensor]:
    return [value for value in vars(module).values() if isinstance(value, torch.Tensor)]


def release_frozen(module: ModuleType) -> None:
    """Free the frozen weights of a graph that will not run again. Inductor never unloads it."""
    for name in [name for name in vars(module) if name.startswith("_frozen_param")]:
        delattr(module, name)


def stored_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """Return the memory behind `tensors`. A storage that several of them share counts once."""
    sizes = {}
    for tensor in tensors:
        if tensor.is_mkldnn:  # a weight that oneDNN has packed has no storage
            sizes[torch.ops.mkldnn.data_ptr(tensor)] = torch.ops.mkldnn._nbytes(tensor)
        for part in plain_parts(tensor):
            sizes[part.untyped_storage().data_ptr()] = part.untyped_storage().nbytes()
    return sum(sizes.values())
