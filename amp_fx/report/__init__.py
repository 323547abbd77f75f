"""Reports: what was decided for each node, and why."""

from amp_fx.errors import CoverageError
from amp_fx.report.explaining import explain
from amp_fx.report.report import Report
from amp_fx.report.watch import Collector, collect

__all__ = ["Collector", "CoverageError", "Report", "collect", "explain"]
