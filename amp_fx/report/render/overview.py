"""The summary of a report, as text."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from amp_fx.report.render import findings, text
from amp_fx.report.render.document import short_source
from amp_fx.report.render.text import percent, plural, some
from amp_fx.report.summary import Kept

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
        *text.wrap(text.saved(report)),
    ]
    rules = [(idle.matched, f"[{idle.rule}] {idle.note}") for idle in report.idle_rules]
    sections = {
        "Tuning": map(_said, findings.tuning(report)),
        "Numerics": _numerics(report),
        "Culprits": map(_described, report.culprits[:_MOST_CULPRITS]),
        "The first call's check": _checks(report),
        "Not captured by Dynamo": _uncaptured(report),
        "Rules that matched nothing": [note for matched, note in rules if not matched],
        "Rules that were overridden": [note for matched, note in rules if matched],
        "Stays in 16 bits": _kept(totals.unquantized, totals.flops),
        "Stays in float32": _kept(totals.fp32, totals.flops),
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


def _said(finding: findings.Finding) -> str:
    at = f" at {short_source(finding.source, Path.cwd())}" if finding.source else ""
    return " ".join([f"{finding.title}{at}.", *finding.lines])


def _numerics(report: "Report") -> Iterator[str]:
    yield from map(_said, findings.numerics(report))
    measured = [(n.numerics, n) for n in report.nodes if n.numerics and n.kind == "compute"]
    if found := report.first_nonfinite:
        yield f"First value that is not finite: {_described(found)}"
    elif measured:
        stats, node = max(measured, key=lambda pair: pair[0].error or 0)
        where = f"{node.name} in {node.module}" if node.module else node.name
        yield f"The largest error against float32 is {stats.error or 0:.1e}, at {where}."


def _checks(report: "Report") -> Iterator[str]:
    yield from map(_said, findings.checks(report))
    if any(graph.check and graph.check.raised for graph in report.graphs):
        policy = "report.checked_policy" if report.checked_policy else "each graph's policy"
        yield f"To get this plan in later runs, pass these rules ({policy}) with check=False."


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


def _kept(groups: Sequence[Kept], flops: int) -> Iterator[str]:
    for kept in groups[:_MOST_LISTED]:
        item = f"{plural(kept.nodes, 'node')} ({some(kept.ops, 6)})"
        if kept.flops:
            item += f" in {some(kept.modules, 3)}" if kept.modules else ""
            item += f", {percent(kept.flops / flops)} of the matrix work"
        yield f"{item}: {text.why(kept.rule, kept.reason)}"
    if rest := groups[_MOST_LISTED:]:
        yield f"{plural(sum(kept.nodes for kept in rest), 'node')} for other reasons"


def _described(finding: Any) -> str:
    return str(dataclasses.replace(finding, source=short_source(finding.source, Path.cwd())))
