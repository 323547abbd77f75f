"""What `tune` returns."""

import dataclasses
import math
import textwrap
from collections.abc import Mapping
from typing import Any

from amp_fx.policy import Policy
from amp_fx.report import Report
from amp_fx.report.data import Tuning
from amp_fx.report.render import text


@dataclasses.dataclass(frozen=True)
class Point:
    """A policy that was measured, as one point of the trade-off curve.

    Attributes:
        error: The error on the worst batch, in an eager run.
        speedup: The cost model's estimate for the matrix work alone, over float32.
        low_share: The share of the matrix FLOPs that has operands of 16 bits or fewer.
        policy: The policy itself.
        label: ``"float32"``, ``"chosen"``, ``"untuned"`` or empty.
    """

    error: float
    speedup: float
    low_share: float
    policy: Policy = dataclasses.field(repr=False)
    label: str = ""


@dataclasses.dataclass(frozen=True)
class TuneResult:
    """The result of `tune`. Printing it shows the rules, their reasons and the trade-off curve.

    Attributes:
        policy: The starting policy, followed by rules by module and op, each with its reason.
        error: The error on the worst batch. With a loss, it is the larger of the metric and the
            gradients' error times ``tolerance / gradient_tolerance``.
        speedup: The cost model's estimate for the matrix work alone, over float32, on hardware that
            is fast in the dtype. Nothing is timed.
        low_share: The share of the matrix FLOPs that has operands of 16 bits or fewer.
        curve: The measured trade-off, from float32 to the most lowered work.
        metric: The name of the metric.
        tolerance: The budget for `error`.
        confirmed: Whether `error` was measured through the real backend.
        stopped: ``"time limit"`` or ``"interrupt"`` if the search was cut short, or else None.
        passes: The number of times that a batch was run.
        seconds: The wall time that tuning took.
        options: The options that were passed, with `policy`, ready for ``torch.compile``.
        dtype: The formats that the search lowered to.
    """

    policy: Policy
    error: float
    speedup: float
    low_share: float
    curve: tuple[Point, ...]
    metric: str
    tolerance: float
    confirmed: bool
    stopped: str | None
    passes: int
    seconds: float
    options: Mapping[str, Any] = dataclasses.field(repr=False)
    dtype: str = ""

    def table(self) -> str:
        """Return the trade-off curve as a text table."""
        rows = [
            (
                f"{point.error:.2e}" if math.isfinite(point.error) else "not finite",
                f"{point.low_share:.0%}",
                f"{point.speedup:.2f}",
                len(point.policy.rules),
                point.label,
            )
            for point in self.curve
        ]
        return text.table([(self.metric, "lowered", "speed-up", "rules", ""), *rows])

    def report(self, base: Report | None = None) -> Report:
        """Make a report whose page plots the trade-off curve.

        Args:
            base: A report from `explain`, so that the page shows the graphs too.

        Returns:
            A copy of `base` with the curve, or a report of the curve alone.
        """
        points = (
            {"error": p.error, "speedup": p.speedup, "share": p.low_share, "label": p.label}
            | {"chosen": p.policy == self.policy}
            for p in self.curve
        )
        report = (Report() if base is None else base).with_curve(
            points, tolerance=self.tolerance, metric=self.metric, policy=self.policy
        )
        tuning = Tuning(self.dtype, self.error, self.confirmed, self.stopped)
        return dataclasses.replace(report, tuning=tuning)

    def to_html(self) -> str:
        """Return the page of `report`, which needs no other file and no network."""
        return self.report().to_html()

    def __str__(self) -> str:
        how = "through the real backend" if self.confirmed else "not confirmed by the real backend"
        lines = [
            f"{self.metric}: {self.error:.2e}, with a tolerance of {self.tolerance:.2e} ({how})",
            f"matrix work: {self.low_share:.0%} lowered{self.dtype and ' to '}{self.dtype}, "
            f"an estimated {self.speedup:.2f} times as fast as in float32",
        ]
        if self.stopped:
            lines.append(f"stopped early: {self.stopped}")
        lines += ["", "rules:" if self.policy.rules else "rules: none are needed"]
        for rule in self.policy.rules:
            lines.append(f"  {rule}")
            lines.append(textwrap.indent(textwrap.fill(rule.reason or "", text.WIDTH - 6), " " * 6))
        return "\n".join([*lines, "", self.table()])
