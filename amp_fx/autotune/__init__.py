"""Choosing among kernels by checking and timing them on the device."""

from amp_fx.autotune.benchmarking import STOCK, Verdict, fastest, has_peers, size_class
from amp_fx.autotune.kernel import OURS, Benchmark, Kernel

__all__ = ["OURS", "STOCK", "Benchmark", "Kernel", "Verdict", "fastest", "has_peers", "size_class"]
