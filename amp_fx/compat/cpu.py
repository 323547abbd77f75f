"""Inductor's C++ build, and the parts of libtorch that the CPU kernels link against."""

import ctypes
import sys
from pathlib import Path

import torch
from torch._inductor import codecache, config, exc

BUILD_ERRORS = (exc.CppCompileError, exc.InvalidCxxCompiler, OSError)
_LIBTORCH = Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"


def has_brgemm() -> bool:
    """Whether libtorch exports its thread pool and oneDNN's batch-reduce GEMM."""
    if sys.platform != "linux" or not torch.backends.mkldnn.is_available():
        return False
    library = ctypes.CDLL(str(_LIBTORCH)) if _LIBTORCH.exists() else None
    names = ("torch_parallel_for", "_ZN2at6native7cpublas14brgemm_releaseEb")
    return all(hasattr(library, name) for name in names)


def build(source: str, avx2_only: bool = False) -> ctypes.CDLL:
    """Compile C++ `source` into a shared library, through Inductor's cache."""
    flags = ("-mno-avx512f",) if avx2_only else ()
    with config.patch({"cpp.simdlen": 256} if avx2_only else {}):  # or its own flags undo that
        library = codecache.CppCodeCache.load_async(source, "cpu", extra_flags=flags)()
    assert isinstance(library, ctypes.CDLL)
    return library
