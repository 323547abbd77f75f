"""Autotuning: choose among kernels by checking and timing them on the device."""

from amp_fx.autotune.benchmarking import *  # noqa: F403
