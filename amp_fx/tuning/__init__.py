"""The search for the fastest policy within an error budget."""

from amp_fx.errors import TuneError
from amp_fx.tuning.result import Point, TuneResult
from amp_fx.tuning.tuner import tune

__all__ = ["Point", "TuneError", "TuneResult", "tune"]
