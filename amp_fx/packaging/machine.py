"""What a package's native code needs of the machine, which is checked before any of it loads."""

import platform
import sys
from typing import Any

import torch

from amp_fx import compat
from amp_fx.cpu_kernels import library
from amp_fx.packaging.archive import PackageError
from amp_fx.policy import hardware

# Inductor builds with -march=native, so the code may hold any instruction of the CPU that made it,
# but for these, which a compiler emits only where the source asks for them.
_NEVER_EMITTED = {"aes", "sha", "sha1", "sha2", "pmull", "clflush", "clflushopt", "clwb"}


def describe(device: torch.device, has_full_build: bool) -> dict[str, Any]:
    """Return what code that is compiled here and now for `device` needs."""
    return {
        "platform": _platform(),
        "torch": _torch(),
        "instructions": sorted(compat.cpu_features() - _NEVER_EMITTED),
        "sve_length": torch.cpu.get_capabilities().get("sve_max_length"),
        "full_build": has_full_build,
        "device": device.type,
        "gpu": hardware.Target.of(device).arch if device.type == "cuda" else None,
        "runtime": _runtime() if device.type == "cuda" else None,
    }


def check(needs: dict[str, Any]) -> None:
    """Raise `PackageError` unless this machine has all that `needs` lists."""
    _same(needs.get("platform"), _platform(), "this machine is")
    _same(needs.get("torch"), _torch(), "this process has")
    if missing := sorted(set(needs["instructions"]) - compat.cpu_features()):
        raise PackageError(
            f"It was compiled for instructions that this CPU lacks: {', '.join(missing)}. "
            "Make the package on this machine, or on the oldest kind that must run it."
        )
    if length := needs.get("sve_length"):
        found = torch.cpu.get_capabilities().get("sve_max_length")
        _same(f"SVE vectors of length {length}", f"SVE vectors of length {found}", "this CPU has")
    if needs.get("full_build") and hardware.instruction_set() not in library.ARCHS:
        raise PackageError("Its kernels need AVX512-BF16, which ONEDNN_MAX_CPU_ISA forbids here.")
    if (kind := needs["device"]) == "cpu":
        return
    if not getattr(torch, kind).is_available():
        raise PackageError(f"It was made for a GPU ({kind}), and this process has none.")
    _same(needs.get("runtime"), _runtime(), "this torch is built for")
    _same(needs.get("gpu"), hardware.Target.of(torch.device(kind)).arch, "this GPU is")


def _same(needed: str | None, found: str | None, subject: str) -> None:
    if needed is not None and needed != found:
        raise PackageError(f"It was made for {needed}, and {subject} {found}. Make it again here.")


def _platform() -> str:
    return f"{sys.platform} {platform.machine()}"


def _torch() -> str:
    """The release without its build: our kernels link to symbols outside the stable ABI."""
    return f"torch {torch.__version__.partition('+')[0]}"


def _runtime() -> str:
    name, version = (
        ("ROCm", torch.version.hip) if torch.version.hip else ("CUDA", torch.version.cuda)
    )
    return f"{name} {str(version).partition('.')[0]}"
