"""A report as text, in 100 columns."""

import collections
import dataclasses
import itertools
import os
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from amp_fx.observe.probes import Stats
from amp_fx.policy import formats
from amp_fx.policy.tables import Authority
from amp_fx.report import uncaptured
from amp_fx.report.data import Graph, Node
from amp_fx.report.render import folding
from amp_fx.report.render.document import short_source
from amp_fx.report.render.folding import Row

if TYPE_CHECKING:
    from amp_fx.report.report import Report

WIDTH = 100
_MOST_LISTED, _MOST_CULPRITS = 8, 3
_OPS = {"scaled_dot_product_attention": "attention", "tag_activation_checkpoint": "checkpoint"}
_SHORT = {formats.name_of(d): row.name for d, row in formats.FORMATS.items()} | {"float64": "fp64"}


def render(report: "Report", *, fold: bool = True, plumbing: bool = False) -> str:
    notes: dict[str, int] = {}
    parts = [summary(report)]
    for graph in report.graphs:
        kinds = ("compute", "plumbing") if plumbing else ("compute",)
        nodes = [node for node in graph.nodes if node.kind in kinds]
        rows = folding.fold(nodes) if fold else [Row(node.module, (node,)) for node in nodes]
        lines = [*_wrap(_title(graph)), *_table(rows, notes, report.has_numerics)]
        parts += ["\n".join(lines), "\n".join(_kernels(graph))]
    reasons = (line for note, number in notes.items() for line in _wrap(note, f"{number:>4}  "))
    parts.append("\n".join(["Why", *reasons]) if notes else "")
    return "\n\n".join(filter(None, parts))


def headline(report: "Report") -> str:
    totals = report.summary
    if not totals.flops:
        return "no matrix work ran" if report.graphs else "no graph of amp_fx ran"
    work = f"of {quantity(totals.flops, 'FLOP')} of matrix work"
    if not totals.eight_bit_flops:
        return f"{percent(totals.coverage)} {work} is 16-bit"
    eight = percent(totals.eight_bit_flops / totals.flops)
    sixteen = percent((totals.low_flops - totals.eight_bit_flops) / totals.flops)
    return f"{percent(totals.coverage)} {work} is lowered: {eight} to 8 bits, {sixteen} to 16"


def unmeasured(report: "Report") -> str:
    """Why the numerics say less than they seem to, or ""."""
    if not report.has_numerics or report.is_measured:
        return ""
    cause = "the graphs ran without values" if report.graphs else "Dynamo captured no graph"
    return f"Warning: no node was measured, because {cause}."


def summary(report: "Report") -> str:
    totals = report.summary
    count = sum("/" not in graph.name for graph in report.graphs)
    lines = [
        f"amp_fx: {headline(report)}",
        f"{_plural(count, 'graph')}, with {_plural(totals.casts, 'cast')} that read and write "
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
            lines += ["", title, *(line for item in items for line in _wrap(item, "  - "))]
    return "\n".join(lines)


def shortfall(report: "Report", required: float) -> str:
    """One line on why the coverage is too low."""
    totals = report.summary
    causes = [(kept.flops, kept.reason, kept.modules) for kept in totals.fp32]
    causes += [(g.flops - g.low_flops, g.cause, (g.module or g.source,)) for g in report.uncaptured]
    largest = sorted((cause for cause in causes if cause[0]), reverse=True)[:3]
    details = "".join(
        f" {percent(flops / totals.flops)} in {_some(places, 2) or 'the top module'}: {reason}."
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
    """One item for each place in the source, however many modules run it."""
    places = collections.defaultdict(list)
    for place in report.uncaptured:
        places[place.kind, place.source, place.cause, place.advice].append(place)
    advised = set()
    for (kind, source, cause, advice), found in places.items():
        modules = _some([place.module for place in found if place.module], 3)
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
        item = f"{_plural(kept.nodes, 'node')} ({_some(kept.ops, 6)})"
        if kept.flops:
            item += f" in {_some(kept.modules, 3)}" if kept.modules else ""
            item += f", {percent(kept.flops / totals.flops)} of the matrix work"
        yield f"{item}: {_why(kept.rule, kept.reason)}"
    if rest := totals.fp32[_MOST_LISTED:]:
        yield f"{_plural(sum(kept.nodes for kept in rest), 'node')} for other reasons"


def _why(rule: str, reason: str) -> str:
    return reason if rule == Authority.TABLE else f"{reason} [{rule}]"


def _title(graph: Graph) -> str:
    title = (
        f"{graph.name}: {_plural(len(graph.nodes), 'node')}, {_plural(len(graph.casts), 'cast')}"
    )
    if graph.calls > 1:
        title += f", run {graph.calls} times"
    return title + (
        f" by {_some(graph.served, 4)}"
        if len(graph.served) > 1
        else f", from {uncaptured.function_name(graph.function)}" * bool(graph.function)
    )


def _table(rows: Sequence[Row], notes: dict[str, int], has_numerics: bool) -> Iterator[str]:
    if not rows:
        return
    last = ["error", "largest", "uflow"] if has_numerics else ["source"]
    cells = [["module", "op", "in->out", "role", "why", *last]]
    headings: dict[int, str] = {}
    for (block, count), members in itertools.groupby(rows, _block):
        if count > 1:
            headings[len(cells)] = f"{block}, {count} times".removeprefix(", ")
        for row in members:
            node = row.nodes[0]
            note = _why(node.rule, node.reason) + _kernel_note(node)
            inner = "  " + (row.module[len(block) :] or ".")
            cells.append(
                [
                    inner if count > 1 else row.module or ".",
                    _OPS.get(node.op, node.op),
                    f"{_dtypes(_operands(node))}->{_dtypes(node.dtypes_out)}",
                    node.role,
                    str(notes.setdefault(note, len(notes) + 1)),
                    *(_measured(row) if has_numerics else [os.path.basename(node.source)]),
                ]
            )
    widths = [min(max(map(len, column)), 24) for column in zip(*cells, strict=True)]
    widths[1] = min(widths[1], 19)
    room = WIDTH - sum(widths[1:]) - 2 * len(widths)
    widths[0] = min(max(len(row[0]) for row in cells), room)
    for number, line in enumerate(cells):
        if number in headings:
            yield from _wrap(headings[number], "  ")
        if len(line[0]) > widths[0]:  # a name is never cut, because rules are written from it
            yield from _wrap(line[0].strip(), "    " if line[0].startswith(" ") else "  ")
            line[0] = ""
        yield "  " + "  ".join(map(_fit, line, widths)).rstrip()


def _operands(node: Node) -> Sequence[str]:
    """An 8-bit op rounds its inputs itself, where a 16-bit one has casts before it."""
    return [node.dtype or ""] if node.is_8_bit else node.dtypes_in


def _block(row: Row) -> tuple[str, int]:
    """The folded part of a row's name, and how many blocks the row stands for."""
    end = row.module.rfind("}") + 1 or len(row.module)
    return (row.module[:end], len(row.nodes)) if len(row.nodes) > 1 else ("", 1)


def _kernel_note(node: Node) -> str:
    if not node.kernel and not node.kernel_reason:
        return ""
    return f"; kernel {node.kernel or 'stock'}" + f": {node.kernel_reason}" * bool(
        node.kernel_reason
    )


def _measured(row: Row) -> list[str]:
    found: list[Stats] = [node.numerics for node in row.nodes if node.numerics]
    if not found:
        return ["", "", ""]
    errors = [stats.error for stats in found if stats.error is not None]
    return [
        f"{max(errors):.1e}" if errors else "",
        f"{max(stats.largest for stats in found):.1e}",
        f"{max(stats.underflow for stats in found):.0%}",
    ]


def _kernels(graph: Graph) -> Iterator[str]:
    if not graph.kernels:
        return
    yield from _wrap(f"Kernels of {graph.name}, and the casts that they absorb")
    launches = collections.defaultdict(list)
    for kernel in graph.kernels:
        launches[kernel.phase, kernel.name].append(kernel)
    for (phase, name), found in launches.items():
        casts = list(dict.fromkeys(_cast_name(cast) for kernel in found for cast in kernel.casts))
        times = f", {len(found)} launches" if len(found) > 1 else ""
        yield from _wrap(f"{name} ({phase}{times}){': ' * bool(casts)}{_some(casts, 6)}", "  - ")
    if gone := [_cast_name(cast.name) for cast in graph.casts if not cast.kernels]:
        yield from _wrap(f"merged or removed: {_some(gone, 6)}", "  - ")


def _cast_name(name: str) -> str:
    """Dynamo names a weight for its whole path, as in ``l_self_modules_head_parameters_bias_``."""
    path, is_weight, rest = name.rpartition("_parameters_")
    parts = [*path.split("_modules_")[1:], rest.partition("__")[0]]
    return ".".join(parts) if is_weight else name


def _dtypes(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    floats = [_SHORT[name] for name in distinct if name in _SHORT]
    return ",".join(floats or distinct[:1])


def _named(node: Node) -> str:
    return f"{node.name} in {node.module}" if node.module else node.name


def _at(source: str) -> str:
    return short_source(source, Path.cwd())


def _fit(cell: str, width: int) -> str:
    return cell.ljust(width) if len(cell) <= width else ".." + cell[2 - width :]


def _wrap(item: str, lead: str = "") -> list[str]:
    printable = "".join(c if c.isprintable() else " " for c in item)
    indents = {"initial_indent": lead, "subsequent_indent": " " * (len(lead) or 2)}
    return textwrap.wrap(printable, WIDTH, break_on_hyphens=False, **indents)  # type: ignore[arg-type]


def _some(names: Sequence[str], most: int) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(name or "the top module" for name in names[:most]) + more


def _plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def percent(share: float) -> str:
    """Never rounded to 0% or to 100%."""
    return f"{min(max(share, 0.001), 0.999) if 0 < share < 1 else share:.1%}"


def quantity(amount: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if amount < 999.5:
            return f"{amount:.3g} {prefix}{unit}"
        amount /= 1000
    return f"{amount:.3g} P{unit}"
