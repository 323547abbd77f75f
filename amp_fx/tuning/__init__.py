"""The search for the fastest policy within an error budget."""

from amp_fx.errors import TuneError
from amp_fx.observe import emulate  # noqa: F401  (it was released under this package)
from amp_fx.tuning.result import Point, TuneResult
from amp_fx.tuning.session import tune

__all__ = ["Point", "TuneError", "TuneResult", "tune"]
