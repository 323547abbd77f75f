"""Building the C++ kernels with Inductor's compiler and cache, and calling them."""

import ctypes
import functools
import struct
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from amp_fx import compat
from amp_fx.errors import AmpFxError, AmpFxWarning

DTYPES = (torch.float32, torch.bfloat16)
ABSENT = (0,) * 6
OPS = torch.library.Library("amp_fx", "FRAGMENT")

# In the order in which they use each other.
_FILES = (
    *("runtime", "vectors", "packing", "epilogue", "blocked"),
    *("few_rows", "matmul", "attention", "convolution", "pooling", "dropout"),
)
_NEEDS = {"avx512_bf16", "avx512_bw", "avx512_dq", "avx512_vl"}
_ZEROS = [(0,) * (4 - rank) for rank in range(5)]


def source() -> str:
    return "\n".join((Path(__file__).parent / f"csrc/{name}.h").read_text() for name in _FILES)


@functools.cache
def _load() -> ctypes.CDLL | None:
    from amp_fx.compat import cpu

    if not compat.cpu_features() >= _NEEDS or not cpu.has_tile_product():
        return None
    try:
        built = cpu.build(source())
    except cpu.BUILD_ERRORS as error:
        cause = next((line for line in str(error).splitlines() if "error:" in line), error)
        message = f"amp_fx: the stock CPU kernels are used, because ours did not build: {cause}"
        warnings.warn(message, AmpFxWarning, stacklevel=2)
        return None
    whole_tiles(built).value = "amx_bf16" in compat.cpu_features()
    return built


def whole_tiles(built: ctypes.CDLL) -> ctypes.c_int:
    """The switch that pads each 16-bit sum to 32 elements. Results are the same either way."""
    return ctypes.c_int.in_dll(built, "amp_fx_whole_tiles")


def available() -> bool:
    """Whether the kernels can run now. The first call on a machine builds them."""
    return bool(torch.backends.mkldnn.enabled) and _load() is not None


def register(name: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> compat.OpOverload:
    """Implement an op that has been defined in `OPS`."""
    OPS.impl(name, kernel, "CPU")
    torch.library.register_fake(f"amp_fx::{name}", fake, lib=OPS)
    return getattr(torch.ops.amp_fx, name).default


def describe(tensor: torch.Tensor | None) -> tuple[int, ...]:
    """The fields of a ``Tensor`` of vectors.h."""
    if tensor is None:
        return ABSENT
    strides = tensor.stride()
    return (tensor.data_ptr(), tensor.dtype is torch.bfloat16, *_ZEROS[len(strides)], *strides)


def with_dense_rows(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.stride(-1) == 1:
        return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor)  # contiguous() keeps a size-1 dim's stride


def call(name: str, layout: struct.Struct, *fields: Any) -> None:
    """Call a kernel with a struct that holds the number of threads, then `fields`."""
    if not available():
        raise AmpFxError(
            "This graph was compiled to use oneDNN, which is now off (torch.backends.mkldnn). "
            "Turn it on again, or call torch.compiler.reset()."
            if _load() is not None
            else "This graph was compiled with amp_fx's CPU kernels, which need x86-64 Linux with "
            "AVX512-BF16 and a C++ compiler. Compile it here, or with kernels='inductor'."
        )
    if getattr(_load(), name)(layout.pack(torch.get_num_threads(), *fields)):
        raise AmpFxError(f"The CPU kernel {name} could not get memory, or oneDNN refused a tile.")
