"""What `compare` returns."""

import dataclasses
import math
import statistics
import textwrap

from amp_fx.report.render.text import WIDTH, quantity


@dataclasses.dataclass(frozen=True)
class Row:
    """One way to run the model. A peer that fails has only a name."""

    name: str
    times: tuple[float, ...] = dataclasses.field(default=(), repr=False)  # seconds, by round
    error: float | None = None  # relative L2 of the outputs or, in training, of the gradients
    peak_bytes: int | None = None  # held at once by one call, beside the weights and the inputs
    compile_seconds: float | None = None
    coverage: float | None = None  # of amp_fx: the share of the matrix work that it lowered

    @property
    def seconds(self) -> float | None:
        return statistics.median(self.times) if self.times else None

    def speedup(self, over: "Row") -> float | None:
        """The median of the ratios within each round."""
        return statistics.median(self.ratios(over)) if self.times and over.times else None

    def ratios(self, over: "Row") -> list[float]:
        return [theirs / ours for theirs, ours in zip(over.times, self.times, strict=True)]


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """Print it, or read its `rows`: float32, autocast + Inductor, amp_fx, and perhaps 8 bits."""

    title: str
    rows: tuple[Row, ...]
    notes: tuple[str, ...] = ()

    def table(self) -> str:
        cells = [["", "time", "speed-up", "error", "peak memory", "compile"]]
        cells += [self._cells(row) for row in self.rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells)
        return "\n".join("  ".join(line).rstrip() for line in lines)

    def _cells(self, row: Row) -> list[str]:
        if row.seconds is None:
            return [row.name, "fails", "", "", "", ""]
        error = "" if row.error is None else f"{row.error:.1e}"
        return [
            row.name,
            f"{row.seconds:.3g} s" if row.seconds >= 0.9995 else f"{row.seconds * 1e3:.3g} ms",
            f"{row.speedup(self.rows[0]):.2f}x",
            error if math.isfinite(row.error or 0) else "not finite",
            "" if row.peak_bytes is None else quantity(row.peak_bytes, "B"),
            "" if row.compile_seconds is None else f"{row.compile_seconds:.0f} s",
        ]

    def _verdicts(self) -> list[str]:
        peer, verdicts = self.rows[1], []
        for row in self.rows[2:] if peer.times else ():
            low, median, high = statistics.quantiles(row.ratios(peer), n=4, method="inclusive")
            verdicts.append(
                f"{row.name} is {median:.2f}x as fast as {peer.name} "
                f"(quartiles {low:.2f} to {high:.2f} over {len(row.times)} rounds)."
            )
        return verdicts

    def __str__(self) -> str:
        notes = (textwrap.fill(note, WIDTH) for note in (*self._verdicts(), *self.notes))
        return "\n".join([self.title, "", self.table(), "", *notes]).rstrip()

    __repr__ = __str__
