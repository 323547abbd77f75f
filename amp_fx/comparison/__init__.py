"""`compare`: time, error and memory, beside float32 and autocast."""

from amp_fx.comparison.comparing import compare
from amp_fx.comparison.result import Comparison, Row

__all__ = ["Comparison", "Row", "compare"]
