"""``amp-fx doctor``: versions, 16-bit support, kernels, and what is missing."""

import argparse
import importlib.util
import os
import platform
import shutil
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch

from amp_fx import compat, sources, triton_kernels
from amp_fx.policy import formats
from amp_fx.policy.hardware import Target


def run(given: argparse.Namespace) -> int:
    sections = {
        "Versions": _versions(),
        "Devices": [_describe(device) for device in _devices()],
        "Kernels": _kernels(),
        "Missing": list(_missing()) or ["nothing"],
    }
    print("\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items()))
    return 0


def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _versions() -> Iterator[str]:
    yield f"amp_fx {sources.version_of('amp_fx')}"
    yield f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    runtimes = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    built = "".join(f", built for {name} {number}" for name, number in runtimes.items() if number)
    yield f"torch {torch.__version__}{built}"
    yield f"Triton {sources.version_of('triton') if _has_triton() else 'not installed'}"


def _devices() -> Iterator[torch.device]:
    yield torch.device("cpu")
    for kind in ("cuda", "xpu", "mps"):
        module = getattr(torch, kind)
        count = module.device_count() if module.is_available() else 0
        yield from (torch.device(kind, index) for index in range(count))


def _describe(device: torch.device) -> str:
    target = Target.of(device)
    name = f" {torch.cuda.get_device_name(device)}" if device.type == "cuda" else ""
    speeds = [
        f"{formats.name_of(dtype)} is {'fast' if dtype in target.fast_dtypes() else 'not fast'}"
        for dtype in formats.HALF
    ]
    default = formats.name_of(target.current_dtype())
    quantized = " and ".join(target.quantized_rates()) or "none"
    facts = f"{', '.join(speeds)}; the default is {default}; quantized: {quantized}"
    return f"{device}{name} (target {target}): {facts}"


def _compiler() -> str | None:
    usual = {"Darwin": "clang++", "Windows": "cl"}.get(platform.system(), "g++")
    return shutil.which(os.environ.get("CXX", usual))


def _kernels() -> Iterator[str]:
    compiler = _compiler()
    yield f"Inductor on the CPU: {f'yes, with {compiler}' if compiler else 'no C++ compiler'}"
    yield f"amp_fx's CPU kernels (matmul, attention): {_cpu_kernels()}"
    state = "yes" if torch.cuda.is_available() else "no GPU to run on"
    names = ", ".join(triton_kernels.__all__)
    yield f"amp_fx's Triton kernels ({names}): {state if _has_triton() else 'no Triton'}"
    yield f"Timings are cached in {sources.cache_folder()}"


def _cpu_kernels() -> str:
    """Say which CPU kernels run. They are built if not cached, which is the only sure test."""
    from amp_fx.cpu_kernels import library

    if _compiler() is None:
        return "no C++ compiler"
    if library.available():
        return "yes"
    if library.available(full=False):
        return "only those for quantized and upcast weights; the rest need AVX-512 with bf16"
    return "no; they need Linux and oneDNN"


def _missing() -> Iterator[str]:
    if "amp_fx" not in compat.backend_names():
        yield 'The entry point behind backend="amp_fx". Install the package with pip.'
    if _compiler() is None:
        yield "A C++ compiler, which Inductor needs on a CPU. Install g++, or set CXX."
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        yield "Python's C headers, which Inductor needs. On Debian they are in python3-dev."
    if not _has_triton():
        yield "Triton, which only a GPU needs."
    if (torch.version.cuda or torch.version.hip) and not torch.cuda.is_available():
        yield "A GPU. This torch is built for one, but finds no device or no driver."
    for device in _devices():
        target = Target.of(device)
        if (dtype := target.current_dtype()) not in target.fast_dtypes():
            name = formats.name_of(dtype)
            yield f"Fast {name} on {device}. With default options, matrix work there stays float32."
    folder = sources.cache_folder().absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        yield f"A cache folder that can be written, as {folder} cannot. Set AMP_FX_CACHE_DIR."
