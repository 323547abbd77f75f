"""One of our kernels, as a candidate for one node."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from amp_fx.autotune import benchmarking
from amp_fx.autotune.benchmarking import STOCK, Verdict

OURS = "amp_fx"
log = logging.getLogger("amp_fx.kernels")


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """The arguments of `fastest`. The stock candidate is the reference."""

    shape_class: str
    candidates: Mapping[str, Callable[..., Any]]
    samples: Callable[[], Sequence[Any]]
    tolerance: float
    favoured: str = STOCK
    device: torch.device = dataclasses.field(default_factory=lambda: torch.device("cpu"))


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A device's matcher returns one for each node that it applies to."""

    name: str  # as a plan gives it
    install: Callable[[str], None]  # puts the candidate of this name into the graph
    test: Benchmark | Verdict  # a verdict, where nothing is to be timed

    def choose(self, forced_by: str | None = None) -> tuple[str, str]:
        """Install the winner. Gives its name, which is "" for the stock kernel, and the reason."""
        if isinstance(test := self.test, Verdict):
            verdict = test
        elif forced_by and OURS in test.candidates:
            verdict = Verdict(OURS, f"kernels={forced_by!r} asks for it")
        elif forced_by:
            verdict = Verdict(STOCK, "ours cannot run")
        else:
            given = (self.name, test.shape_class, test.device, test.candidates, test.samples)
            verdict = benchmarking.fastest(*given, tolerance=test.tolerance, favoured=test.favoured)
        log.debug("%s: the %s kernel runs: %s", self.name, verdict.name, verdict.reason)
        if verdict.name != STOCK:
            self.install(verdict.name)
        return {STOCK: "", OURS: self.name}.get(verdict.name, verdict.name), verdict.reason
