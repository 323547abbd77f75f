"""Where amp_fx keeps what it caches, and the versions and the hash of code in the keys."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import os
from pathlib import Path

_PACKAGES = ("amp_fx", "amp_fx.passes", "amp_fx.triton_kernels")  # a checkout has them apart


def cache_folder() -> Path:
    if chosen := os.environ.get("AMP_FX_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("amp_fx")


def version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


@functools.cache
def digest() -> str:
    """Hash amp_fx's source. torch's cache keys omit our passes and a custom op's backward."""
    found = hashlib.sha256()
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        assert spec is not None and spec.origin is not None
        for file in sorted(Path(spec.origin).parent.rglob("*")):
            if file.suffix in (".py", ".h", ".toml"):
                found.update(file.read_bytes())
    return found.hexdigest()[:16]
