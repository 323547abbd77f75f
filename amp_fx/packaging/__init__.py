"""AOTInductor packages that hold amp_fx's kernels, and that load without a compiler."""

from amp_fx.packaging.archive import PackageError
from amp_fx.packaging.loading import load
from amp_fx.packaging.writing import package

__all__ = ["PackageError", "load", "package"]
