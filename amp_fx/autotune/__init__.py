"""Choosing among kernels by checking and timing them on the device."""

from amp_fx.autotune.contest import STOCK, Verdict, fastest, has_peers, size_class
from amp_fx.autotune.kernel import OURS, Contest, Kernel

__all__ = ["OURS", "STOCK", "Contest", "Kernel", "Verdict", "fastest", "has_peers", "size_class"]
