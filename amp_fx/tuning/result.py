"""What `tune` returns."""

import dataclasses
import math
import textwrap
from collections.abc import Mapping
from typing import Any

from amp_fx.policy import Policy
from amp_fx.report import Report

_WIDTH = 100


@dataclasses.dataclass(frozen=True)
class Point:
    """A policy that was measured."""

    error: float  # on the worst batch
    speedup: float  # of the matrix work over float32, as the cost model estimates it
    low_share: float  # of the matrix FLOPs, those with operands of 16 bits or fewer
    policy: Policy = dataclasses.field(repr=False)
    label: str = ""


@dataclasses.dataclass(frozen=True)
class TuneResult:
    policy: Policy
    error: float  # on the worst batch, through the real backend if `confirmed`
    speedup: float
    low_share: float
    curve: tuple[Point, ...]  # from float32 to the most lowered work
    metric: str
    tolerance: float
    confirmed: bool
    stopped: str | None  # "time limit" or "interrupt", if the work was cut short
    passes: int  # how often a batch was run
    seconds: float
    options: Mapping[str, Any] = dataclasses.field(repr=False)  # for torch.compile

    def table(self) -> str:
        """The trade-off curve."""
        rows = [(self.metric, "lowered", "speed-up", "rules", "")]
        rows += [
            (
                f"{point.error:.2e}" if math.isfinite(point.error) else "not finite",
                f"{point.low_share:.0%}",
                f"{point.speedup:.2f}",
                str(len(point.policy.rules)),
                point.label,
            )
            for point in self.curve
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)][:-1]
        lines = ("  ".join([*map(str.rjust, row, widths), row[-1]]) for row in rows)
        return "\n".join(map(str.rstrip, lines))

    def report(self, base: Report | None = None) -> Report:
        """A report whose page plots the curve: `base`, from `explain`, or the plot alone."""
        points = (
            {"error": p.error, "speedup": p.speedup, "share": p.low_share, "label": p.label}
            | {"chosen": p.policy == self.policy}
            for p in self.curve
        )
        return (Report() if base is None else base).with_curve(
            points, tolerance=self.tolerance, metric=self.metric, policy=self.policy
        )

    def to_html(self) -> str:
        return self.report().to_html()

    def __str__(self) -> str:
        how = "through the real backend" if self.confirmed else "not confirmed by the real backend"
        lines = [
            f"{self.metric}: {self.error:.2e}, with a tolerance of {self.tolerance:.2e} ({how})",
            f"matrix work: {self.low_share:.0%} lowered, "
            f"an estimated {self.speedup:.2f} times as fast as in float32",
        ]
        if self.stopped:
            lines.append(f"stopped early: {self.stopped}")
        lines += ["", "rules:" if self.policy.rules else "rules: none are needed"]
        for rule in self.policy.rules:
            lines.append(f"  {rule}")
            lines += textwrap.indent(textwrap.fill(rule.reason or "", _WIDTH - 6), " " * 6).split(
                "\n"
            )
        return "\n".join([*lines, "", self.table()])
