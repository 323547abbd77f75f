"""The summary of a report, as text."""

import collections
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from amp_fx.report.render import text
from amp_fx.report.render.document import short_source
from amp_fx.report.render.text import percent, plural, some

if TYPE_CHECKING:
    from amp_fx.report.report import Report

_MOST_LISTED, _MOST_CULPRITS = 8, 3


def render(report: "Report") -> str:
    totals = report.summary
    count = sum("/" not in graph.name for graph in report.graphs)
    lines = [
        f"amp_fx: {text.headline(report)}",
        f"{plural(count, 'graph')}, with {plural(totals.casts, 'cast')} that read and write "
        f"{text.quantity(totals.cast_bytes, 'B')} before fusion",
    ]
    rules = [(idle.matched, f"[{idle.rule}] {idle.note}") for idle in report.idle_rules]
    sections = {
        "Numerics": _numerics(report),
        "Culprits, the worst first": map(_described, report.culprits[:_MOST_CULPRITS]),
        "Not captured by Dynamo": _uncaptured(report),
        "Rules that matched nothing": [note for matched, note in rules if not matched],
        "Rules that were overridden": [note for matched, note in rules if matched],
        "Stays in float32": _kept(report),
        "Warnings": report.warnings,
    }
    for title, found in sections.items():
        if items := list(found):
            lines += ["", title, *(line for item in items for line in text.wrap(item, "  - "))]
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
    return f"Coverage is below {percent(required)}: {text.headline(report)}.{details}"


def _numerics(report: "Report") -> Iterator[str]:
    if not report.has_numerics:
        return
    if warning := text.unmeasured(report):
        yield warning
    if found := report.first_nonfinite:
        yield f"First value that is not finite: {_described(found)}"
    if found or warning:
        return
    has_backward = any(node.gradient for node in report.nodes)
    yield f"No NaN and no overflow {'forward or backward' if has_backward else 'in forward'}."
    measured = [(n.numerics, n) for n in report.nodes if n.numerics and n.kind == "compute"]
    if measured:
        stats, node = max(measured, key=lambda pair: pair[0].error or 0)
        where = f"{node.name} in {node.module}" if node.module else node.name
        yield f"The largest error against float32 is {stats.error or 0:.1e}, at {where}."
    if report.error is not None:
        gradient = f", and the worst gradient's {report.gradient_error or 0:.1e}" * has_backward
        yield f"The worst output's error is {report.error:.1e}{gradient}."


def _uncaptured(report: "Report") -> Iterator[str]:
    """Yield one item for each place in the source, however many modules run it."""
    places = collections.defaultdict(list)
    for place in report.uncaptured:
        places[place.kind, place.source, place.cause, place.advice].append(place)
    advised = set()
    for (kind, source, cause, advice), found in places.items():
        modules = some([place.module for place in found if place.module], 3)
        item = kind.capitalize() + (f" in {modules}" if modules else "")
        item += f"{f' at {short_source(source, Path.cwd())}' if source else ''}: {cause}."
        flops, low = sum(place.flops for place in found), sum(place.low_flops for place in found)
        if flops:
            dtype = "16 bits" if low == flops else "float32"
            share = percent(((flops - low) or flops) / report.summary.flops)
            item += f" {share} of the matrix work runs there in {dtype}."
        if advice not in advised and not (flops and low == flops):
            advised.add(advice)
            item += f" {advice}"
        yield item


def _kept(report: "Report") -> Iterator[str]:
    totals = report.summary
    for kept in totals.fp32[:_MOST_LISTED]:
        item = f"{plural(kept.nodes, 'node')} ({some(kept.ops, 6)})"
        if kept.flops:
            item += f" in {some(kept.modules, 3)}" if kept.modules else ""
            item += f", {percent(kept.flops / totals.flops)} of the matrix work"
        yield f"{item}: {text.why(kept.rule, kept.reason)}"
    if rest := totals.fp32[_MOST_LISTED:]:
        yield f"{plural(sum(kept.nodes for kept in rest), 'node')} for other reasons"


def _described(finding: Any) -> str:
    return str(dataclasses.replace(finding, source=short_source(finding.source, Path.cwd())))
