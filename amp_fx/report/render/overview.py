"""The summary of a report, as text."""

import collections
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from amp_fx.report.data import Node
from amp_fx.report.render.document import short_source
from amp_fx.report.render.text import (
    headline,
    percent,
    plural,
    quantity,
    some,
    unmeasured,
    why,
    wrap,
)

if TYPE_CHECKING:
    from amp_fx.report.report import Report

_MOST_LISTED, _MOST_CULPRITS = 8, 3


def render(report: "Report") -> str:
    totals = report.summary
    count = sum("/" not in graph.name for graph in report.graphs)
    lines = [
        f"amp_fx: {headline(report)}",
        f"{plural(count, 'graph')}, with {plural(totals.casts, 'cast')} that read and write "
        f"{quantity(totals.cast_bytes, 'B')} before fusion",
    ]
    sections = {
        "Numerics": _numerics(report),
        "Culprits, the worst first": _culprits(report),
        "Not captured by Dynamo": _uncaptured(report),
        "Rules that matched nothing": _rules(report, matched=False),
        "Rules that were overridden": _rules(report, matched=True),
        "Stays in float32": _kept(report),
        "Warnings": report.warnings,
    }
    for title, found in sections.items():
        if items := list(found):
            lines += ["", title, *(line for item in items for line in wrap(item, "  - "))]
    return "\n".join(lines)


def shortfall(report: "Report", required: float) -> str:
    """Say in one line why the coverage is too low."""
    totals = report.summary
    causes = [(kept.flops, kept.reason, kept.modules) for kept in totals.fp32]
    causes += [(g.flops - g.low_flops, g.cause, (g.module or g.source,)) for g in report.uncaptured]
    largest = sorted((cause for cause in causes if cause[0]), reverse=True)[:3]
    details = "".join(
        f" {percent(flops / totals.flops)} in {some(places, 2) or 'the top module'}: {reason}."
        for flops, reason, places in largest
    )
    return f"Coverage is below {percent(required)}: {headline(report)}.{details}"


def _numerics(report: "Report") -> Iterator[str]:
    if not report.has_numerics:
        return
    if warning := unmeasured(report):
        yield warning
    if found := report.first_nonfinite:
        shown = dataclasses.replace(found, source=_at(found.source))
        yield f"First value that is not finite: {shown}"
    if found or warning:
        return
    has_backward = any(node.gradient for node in report.nodes)
    yield f"No NaN and no overflow {'forward or backward' if has_backward else 'in forward'}."
    measured = [(n.numerics, n) for n in report.nodes if n.numerics and n.kind == "compute"]
    if measured:
        stats, node = max(measured, key=lambda pair: pair[0].error or 0)
        yield f"The largest error against float32 is {stats.error or 0:.1e}, at {_named(node)}."
    if report.error is not None:
        gradient = f", and the worst gradient's {report.gradient_error or 0:.1e}" * has_backward
        yield f"The worst output's error is {report.error:.1e}{gradient}."


def _culprits(report: "Report") -> Iterator[str]:
    for culprit in report.culprits[:_MOST_CULPRITS]:
        yield str(dataclasses.replace(culprit, source=_at(culprit.source)))


def _uncaptured(report: "Report") -> Iterator[str]:
    """Yield one item for each place in the source, however many modules run it."""
    places = collections.defaultdict(list)
    for place in report.uncaptured:
        places[place.kind, place.source, place.cause, place.advice].append(place)
    advised = set()
    for (kind, source, cause, advice), found in places.items():
        modules = some([place.module for place in found if place.module], 3)
        item = kind.capitalize() + (f" in {modules}" if modules else "")
        item += f"{f' at {_at(source)}' if source else ''}: {cause}."
        flops, low = sum(place.flops for place in found), sum(place.low_flops for place in found)
        if flops:
            dtype = "16 bits" if low == flops else "float32"
            share = percent(((flops - low) or flops) / report.summary.flops)
            item += f" {share} of the matrix work runs there in {dtype}."
        if advice not in advised and not (flops and low == flops):
            advised.add(advice)
            item += f" {advice}"
        yield item


def _rules(report: "Report", *, matched: bool) -> Iterator[str]:
    return (f"[{idle.rule}] {idle.note}" for idle in report.idle_rules if idle.matched == matched)


def _kept(report: "Report") -> Iterator[str]:
    totals = report.summary
    for kept in totals.fp32[:_MOST_LISTED]:
        item = f"{plural(kept.nodes, 'node')} ({some(kept.ops, 6)})"
        if kept.flops:
            item += f" in {some(kept.modules, 3)}" if kept.modules else ""
            item += f", {percent(kept.flops / totals.flops)} of the matrix work"
        yield f"{item}: {why(kept.rule, kept.reason)}"
    if rest := totals.fp32[_MOST_LISTED:]:
        yield f"{plural(sum(kept.nodes for kept in rest), 'node')} for other reasons"


def _named(node: Node) -> str:
    return f"{node.name} in {node.module}" if node.module else node.name


def _at(source: str) -> str:
    return short_source(source, Path.cwd())
