"""The replacement of one node by one of amp_fx's kernels, if autotuning finds it faster."""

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
class Replacement:
    """What a matcher returns for a node that its kernel can run."""

    name: str  # the kernel's, as plans report it
    install: Callable[[str], None]  # puts the candidate of this name into the graph
    test: Benchmark | Verdict  # a verdict if nothing needs to be timed

    def choose(self, forced_by: str | None = None) -> tuple[str, str]:
        """Install the fastest candidate. Return its name, or "" for the stock one, and why."""
        if isinstance(test := self.test, Verdict):
            verdict = test
        elif forced_by and OURS in test.candidates:
            verdict = Verdict(OURS, f"kernels={forced_by!r} asks for it")
        elif forced_by:
            verdict = Verdict(STOCK, "amp_fx's kernel cannot run")
        else:
            given = (self.name, test.shape_class, test.device, test.candidates, test.samples)
            verdict = benchmarking.fastest(*given, tolerance=test.tolerance, favoured=test.favoured)
        log.debug("%s: the %s kernel runs: %s", self.name, verdict.name, verdict.reason)
        if verdict.name != STOCK:
            self.install(verdict.name)
        return {STOCK: "", OURS: self.name}.get(verdict.name, verdict.name), verdict.reason
