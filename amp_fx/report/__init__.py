"""Reports: what was decided for each node, and why."""

from amp_fx.errors import CoverageError
from amp_fx.report.collector import Collector, collect
from amp_fx.report.explaining import explain
from amp_fx.report.report import Report

__all__ = ["Collector", "CoverageError", "Report", "collect", "explain"]
