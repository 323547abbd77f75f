"""The mixed-precision backend for ``torch.compile``: ``torch.compile(model, backend="amp_fx")``."""

import importlib
from typing import TYPE_CHECKING, Any

from amp_fx import cpu_kernels, migrations, triton_kernels  # noqa: F401  (stored files need them)
from amp_fx.errors import AmpFxError, AmpFxWarning, OptionError, PolicyError
from amp_fx.library import compile, uncompile
from amp_fx.observe import record
from amp_fx.packaging import PackageError, load, package
from amp_fx.policy import Policy, Role, Rule
from amp_fx.report import CoverageError, Report, collect, explain, log
from amp_fx.standalone import plan_of, rewrite

if TYPE_CHECKING:  # imported on first use, by __getattr__
    from amp_fx.comparison import Comparison, compare
    from amp_fx.tuning import TuneError, TuneResult, tune

record.ON_COMPILE.append(log.compiled)

__all__ = [
    "AmpFxError",
    "AmpFxWarning",
    "Comparison",
    "CoverageError",
    "OptionError",
    "PackageError",
    "Policy",
    "PolicyError",
    "Report",
    "Role",
    "Rule",
    "TuneError",
    "TuneResult",
    "collect",
    "compare",
    "compile",
    "explain",
    "load",
    "package",
    "plan_of",
    "rewrite",
    "tune",
    "uncompile",
]


def __getattr__(name: str) -> Any:
    if name in ("tune", "TuneResult", "TuneError"):
        return getattr(importlib.import_module("amp_fx.tuning"), name)
    if name in ("compare", "Comparison"):
        return getattr(importlib.import_module("amp_fx.comparison"), name)
    raise AttributeError(f"module 'amp_fx' has no attribute {name!r}")
