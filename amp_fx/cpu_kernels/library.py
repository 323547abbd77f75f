"""Building the C++ kernels with Inductor's compiler and cache, and calling them."""

import ctypes
import functools
import hashlib
import struct
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from amp_fx import compat
from amp_fx.errors import AmpFxError, AmpFxWarning
from amp_fx.policy import hardware

DTYPES = (torch.float32, torch.bfloat16)
ABSENT = (0,) * 6
OPS = torch.library.Library("amp_fx", "FRAGMENT")

# The full build is for AVX512-BF16, and the basic one for any CPU. A file uses those before it.
_LONG_VECTORS = ("runtime", "vectors", "packing", "epilogue", "panels", "blocked")
FULL = (*_LONG_VECTORS, "few_rows", "matmul", "int8", "attention", "convolution", "pooling", "ops")
BASIC = ("runtime", "short_vectors", "epilogue", "panels", "upcasting", "int8", "ops")
# For AVX512-VNNI: the basic build on long vectors, with attention, which is for float32 there.
WIDE = (*_LONG_VECTORS, "upcasting", "int8", "attention", "ops")
ARCHS = ("amx_fp16", "amx", "avx512_bf16")  # that get the full build
_ZEROS = [(0,) * (4 - rank) for rank in range(5)]
NATIVE: dict[str, str] = {}  # the ops that ops.h implements, with their schemas
_PACKAGED: dict[str, torch.library.Library] = {}  # the ops of packages' kernels, by namespace
_LOADING = threading.Lock()


def source(files: Sequence[str]) -> str:
    return "\n".join((Path(__file__).parent / f"csrc/{name}.h").read_text() for name in files)


@functools.cache
def _load() -> ctypes.CDLL | None:
    """Build and load the kernels, once for a process, with the instructions that oneDNN may use."""
    from amp_fx.compat import cpu

    if not cpu.has_brgemm():
        return None
    arch = hardware.instruction_set()
    try:
        basic = WIDE if arch == "avx512" and "avx512_vnni" in compat.cpu_features() else BASIC
        built = cpu.build(source(FULL if arch in ARCHS else basic), arch == "avx2")
    except cpu.BUILD_ERRORS as error:
        cause = next((line for line in str(error).splitlines() if "error:" in line), error)
        message = f"amp_fx: the stock CPU kernels are used, because ours did not build: {cause}"
        warnings.warn(message, AmpFxWarning, stacklevel=2)
        return None
    _register(built, "amp_fx")
    return built


def _register(built: ctypes.CDLL, space: str) -> None:
    """Make a build the kernels of the ops in `space`. Packages hold builds of earlier releases."""
    is_full = hasattr(built, "amp_fx_full_build")
    whole_tiles(built).value = is_full and hardware.instruction_set().startswith("amx")
    built.amp_fx_register(space.encode())


def built_file() -> bytes | None:
    """Return the shared library that this process runs, for a package to hold."""
    return None if (built := _load()) is None else Path(built._name).read_bytes()


def namespace_of(file: bytes) -> str:
    """Name the ops of a package's library, so that each build reads only weights that it packed."""
    return f"amp_fx_{hashlib.sha256(file).hexdigest()[:16]}"


def load_packaged(file: Path, space: str, schemas: Mapping[str, str]) -> None:
    """Load a package's library and define its ops in `space`, once for the life of the process."""
    with _LOADING:
        if space not in _PACKAGED:
            built = ctypes.CDLL(str(file))
            _PACKAGED[space] = torch.library.Library(space, "FRAGMENT")
            for schema in schemas.values():
                _PACKAGED[space].define(schema)
            _register(built, space)


def whole_tiles(built: ctypes.CDLL) -> ctypes.c_int:
    """Return the switch that pads a 16-bit K to a multiple of 32 for AMX. It changes no result."""
    return ctypes.c_int.in_dll(built, "amp_fx_whole_tiles")


def available(*, full: bool = True) -> bool:
    """Whether the full build, or else the basic one, can run now. The first call builds it."""
    if not torch.backends.mkldnn.enabled or (built := _load()) is None:
        return False
    return not full or hasattr(built, "amp_fx_full_build")


def has_attention() -> bool:
    """Whether the full or the wide build can run now. The first call builds it."""
    return available(full=False) and hasattr(_load(), "amp_fx_has_attention")


def _unavailable() -> AmpFxError:
    return AmpFxError(
        "This graph was compiled to use oneDNN, which is now off (torch.backends.mkldnn). "
        "Turn it on again, or call torch.compiler.reset()."
        if not torch.backends.mkldnn.enabled
        else "This graph was compiled with amp_fx's CPU kernels, which need x86-64 Linux with "
        "AVX512-BF16 and a C++ compiler. Compile it here, or with kernels='inductor'."
    )


def define(schema: str) -> None:
    """Define an op that takes any strides, so that Inductor need not copy its inputs."""
    OPS.define(schema, tags=(torch.Tag.flexible_layout,))


def native(
    name: str, fake: Callable[..., Any], needs: Callable[[], bool] = lambda: available(full=False)
) -> compat.OpOverload:
    """Register an op of `OPS` that ops.h implements. Its first call builds and loads the C++."""
    op = getattr(torch.ops.amp_fx, name).default

    def first_call(*args: Any) -> Any:
        if not (args[0].is_cpu and needs()):
            raise _unavailable()
        return op(*args)

    NATIVE[name] = str(op._schema).removeprefix("amp_fx::")
    OPS.impl(name, first_call, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=OPS)
    return op


def register(name: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> compat.OpOverload:
    """Register a Python implementation for an op of `OPS`."""
    OPS.impl(name, kernel, "CPU")
    torch.library.register_fake(f"amp_fx::{name}", fake, lib=OPS)
    return getattr(torch.ops.amp_fx, name).default


def describe(tensor: torch.Tensor | None) -> tuple[int, ...]:
    """Return the fields of the struct ``Tensor`` of runtime.h."""
    if tensor is None:
        return ABSENT
    strides = tensor.stride()
    return (tensor.data_ptr(), tensor.dtype is torch.bfloat16, *_ZEROS[len(strides)], *strides)


def with_dense_rows(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.stride(-1) == 1:
        return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor)  # contiguous() keeps a size-1 dim's stride


def call(name: str, layout: struct.Struct, *fields: Any) -> None:
    """Call a kernel with a struct that holds the number of threads, then `fields`.

    This is for training's ops. One that inference calls is `native`, so that a package can hold it.
    """
    if not available():
        raise _unavailable()
    if getattr(_load(), name)(layout.pack(torch.get_num_threads(), *fields)):
        raise AmpFxError(f"The CPU kernel {name} could not get memory, or oneDNN refused a tile.")
