"""Choosing among kernels by checking and timing them on the device."""

from amp_fx.choosing.contest import STOCK, Verdict, fastest, has_peers, size_class

__all__ = ["STOCK", "Verdict", "fastest", "has_peers", "size_class"]
