"""The autotuning cache. Each benchmark has its own file, so concurrent writers need no lock."""

import contextlib
import functools
import hashlib
import json
import os
import platform
from pathlib import Path
from typing import Any

import torch

from amp_fx import atomic, compat, sources
from amp_fx.errors import AmpFxError

_KEY_KEPT = 2000  # characters. The file's name is a hash of all of them.
_IN_MEMORY: dict[Path, dict[str, Any]] = {}  # serves where the folder cannot be written


def key(kind: str, shape_class: str, device: torch.device, names: list[str]) -> str:
    return " | ".join([kind, shape_class, ",".join(names), _hardware(device), _versions()])


def read(key: str) -> dict[str, Any] | None:
    """Return the stored entry, or None if it is absent, damaged or unreadable."""
    path = _path(key)
    if path in _IN_MEMORY:
        return _IN_MEMORY[path]
    try:
        entry = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return entry if isinstance(entry, dict) and entry.get("key") == key[:_KEY_KEPT] else None


def write(key: str, entry: dict[str, Any]) -> None:
    path, entry = _path(key), {"key": key[:_KEY_KEPT], **entry}
    _IN_MEMORY[path] = entry
    with contextlib.suppress(OSError, AmpFxError):
        path.parent.mkdir(parents=True, exist_ok=True)
        atomic.write(path, json.dumps(entry, indent=1), AmpFxError)


def _path(key: str) -> Path:
    name = hashlib.sha256(key.encode()).hexdigest()[:24]
    return sources.cache_folder() / "timings" / f"{name}.json"


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cap = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA")
    return f"{_cpu()}, cap {cap}, {torch.get_num_threads()} threads {compat.downcasts_float32()}"


@functools.cache
def _cpu() -> str:
    """Identify the CPU by name and features, since virtual machines give many CPUs one name."""
    found = torch.cpu.get_capabilities()
    features = hashlib.sha256(repr(sorted(found.items())).encode()).hexdigest()[:8]
    return f"{found.get('cpu_name', platform.machine())} {features}"


@functools.cache
def _versions() -> str:
    triton = sources.version_of("triton")
    return f"torch {torch.__version__}, triton {triton}, amp_fx {sources.digest()}"
