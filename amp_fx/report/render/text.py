"""The phrases and the layout that all text output shares."""

import collections
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tabulate import tabulate

from amp_fx.policy.tables import Authority

if TYPE_CHECKING:
    from amp_fx.report.report import Report

WIDTH = 100


def headline(report: "Report") -> str:
    """Say what share of the matrix work is lowered."""
    totals = report.summary
    if not totals.flops:
        return "no matrix work ran" if report.graphs else "no graph of amp_fx ran"
    work = f"of {quantity(totals.flops, 'FLOP')} of matrix work"
    if not totals.eight_bit_flops:
        return f"{percent(totals.coverage)} {work} is 16-bit"
    flops: collections.Counter[str] = collections.Counter()
    for graph in report.graphs:
        for node in graph.nodes:
            if node.format:
                flops[node.format] += node.flops * graph.calls
    flops["16 bits"] = totals.low_flops - totals.eight_bit_flops
    shares = ", ".join(f"{percent(n / totals.flops)} to {name}" for name, n in flops.items())
    return f"{percent(totals.coverage)} {work} is lowered: {shares}"


def saved(report: "Report") -> str:
    """Say how much the graphs keep for backward in each format, or return "" if nothing."""
    sizes = report.summary.saved_bytes
    parts = ", ".join(f"{quantity(size, 'B')} in {name}" for name, size in sizes.items())
    return parts and f"Backward keeps {parts}"


def why(rule: str, reason: str) -> str:
    return reason if rule == Authority.TABLE else f"{reason} [{rule}]"


def table(rows: Sequence[Sequence[object]], *, align: str = "right") -> str:
    """Lay out rows in columns. The first column is aligned left, and the others by `align`.

    Cells are printed as they are: a name such as ``1e3`` is not read as a number.
    """
    return tabulate(
        rows,
        tablefmt="plain",
        disable_numparse=True,
        preserve_whitespace=True,
        stralign=align,
        colalign=["left"],
    )


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else " " for each in text)


def wrap(text: str, lead: str = "") -> list[str]:
    """Wrap a paragraph to `WIDTH`, with `lead` before its first line and a hanging indent."""
    return textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=lead,
        subsequent_indent=" " * (len(lead) or 2),
        break_on_hyphens=False,
    )


def some(names: Sequence[str], most: int) -> str:
    """List the first names, and count the rest."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(name or "the top module" for name in names[:most]) + more


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def percent(share: float) -> str:
    """Format a share. Only exactly 0 and 1 are shown as 0% and 100%."""
    return f"{min(max(share, 0.001), 0.999) if 0 < share < 1 else share:.1%}"


def quantity(amount: float, unit: str) -> str:
    """Format an amount with an SI prefix, such as ``1.28 kFLOP``."""
    for prefix in ("", "k", "M", "G", "T"):
        if amount < 999.5:
            return f"{amount:.3g} {prefix}{unit}"
        amount /= 1000
    return f"{amount:.3g} P{unit}"
