"""Autotuning: choose among kernels by checking and timing them on the device."""

from amp_fx.autotune.benchmarking import STOCK, Verdict, fastest, has_peers, size_class
from amp_fx.autotune.replacement import OURS, Benchmark, Replacement

__all__ = [
    "OURS",
    "STOCK",
    "Benchmark",
    "Replacement",
    "Verdict",
    "fastest",
    "has_peers",
    "size_class",
]
