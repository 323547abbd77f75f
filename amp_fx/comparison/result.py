"""What `compare` returns."""

import dataclasses
import math
import statistics
import textwrap

from amp_fx import timing
from amp_fx.report.render.text import WIDTH, quantity, table


@dataclasses.dataclass(frozen=True)
class Row:
    """The measurements of one setup. If autocast fails on the model, its row has only a name.

    Attributes:
        name: The setup, such as ``"autocast + Inductor"``.
        times: The seconds of one pass over the batches, in each round. Every round times every row,
            in an order that reverses, and every call starts from the same state.
        error: The L2 error of the worst output over its spread in float32 or, in training, the
            relative L2 error of all gradients together. It is the worst batch's, and None for
            float32 itself.
        peak_bytes: The most that one call holds in tensors at once, on a CPU or CUDA. It leaves out
            the inputs and `weight_bytes`.
        compile_seconds: What the first calls of all batches took beyond later ones.
        coverage: For amp_fx, the share of the matrix FLOPs that it lowered.
        weight_bytes: What the setup holds between calls: the parameters and buffers, and the packed
            or frozen copies of them. Memory that several tensors share counts once.
        graphs: The number of graphs that Dynamo compiled for all batches. Each recompile counts,
            and each piece between graph breaks. It is None for eager mode.
    """

    name: str
    times: tuple[float, ...] = dataclasses.field(default=(), repr=False)
    error: float | None = None
    peak_bytes: int | None = None
    compile_seconds: float | None = None
    coverage: float | None = None
    weight_bytes: int | None = None
    graphs: int | None = None

    @property
    def seconds(self) -> float | None:
        """The median of `times`."""
        return statistics.median(self.times) if self.times else None

    def speedup(self, over: "Row") -> float | None:
        """Say how many times as fast this row is as another.

        Args:
            over: Another row of the same comparison.

        Returns:
            The median of the ratios within each round, or None if either row failed.
        """
        if not (self.times and over.times):
            return None
        return timing.speedup(self.times, over=over.times).median


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. Printing it shows the table, the speed-ups and the notes.

    Attributes:
        title: What was measured, and on which device.
        rows: Eager mode, autocast + Inductor, amp_fx in 16 bits, and then amp_fx in a quantized
            format and with `loss_only` or `save_dtype`, if those were asked for.
        notes: Remarks, such as that amp_fx lowered less than 90% of the matrix FLOPs.
    """

    title: str
    rows: tuple[Row, ...]
    notes: tuple[str, ...] = ()

    def table(self) -> str:
        """Return the rows as a text table, with each speed-up over eager mode."""
        headers = ("", "time", "speed-up", "error", "peak memory", "weights", "compile", "graphs")
        return table([headers, *map(self._cells, self.rows)])

    def _cells(self, row: Row) -> list[str]:
        if row.seconds is None:
            return [row.name, "fails", *[""] * 6]
        error = "" if row.error is None else f"{row.error:.1e}"
        return [
            row.name,
            f"{row.seconds:.3g} s" if row.seconds >= 0.9995 else f"{row.seconds * 1e3:.3g} ms",
            f"{row.speedup(self.rows[0]):.2f}x",
            error if math.isfinite(row.error or 0) else "not finite",
            "" if row.peak_bytes is None else quantity(row.peak_bytes, "B"),
            "" if row.weight_bytes is None else quantity(row.weight_bytes, "B"),
            "" if row.compile_seconds is None else f"{row.compile_seconds:.0f} s",
            "" if row.graphs is None else str(row.graphs),
        ]

    def _verdicts(self) -> list[str]:
        autocast, verdicts = self.rows[1], []
        for row in self.rows[2:] if autocast.times else ():
            median, low, high = timing.speedup(row.times, over=autocast.times)
            verdicts.append(
                f"{row.name} is {median:.2f}x as fast as {autocast.name} "
                f"(quartiles {low:.2f} to {high:.2f} over {len(row.times)} rounds)."
            )
            if row.peak_bytes and autocast.peak_bytes:
                verdicts[-1] += f" Its peak memory is {row.peak_bytes / autocast.peak_bytes:.2f}x."
        return verdicts

    def __str__(self) -> str:
        notes = (textwrap.fill(note, WIDTH) for note in (*self._verdicts(), *self.notes))
        return "\n".join([self.title, "", self.table(), "", *notes]).rstrip()

    __repr__ = __str__
