"""The verdicts on accuracy. The text prints them and the page shows them as cards."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

from amp_fx.observe.verdict import Check, Verdict
from amp_fx.report.data import Graph, figure, keywords
from amp_fx.report.render.text import some

if TYPE_CHECKING:
    from amp_fx.report.report import Report

_UNCHANGED = {
    Verdict.OFF: "Not checked",
    Verdict.SKIPPED: "Skipped",
    Verdict.PENDING: "Not checked yet",
    Verdict.PASSED: "Passed",
}


@dataclasses.dataclass(frozen=True)
class Finding:
    """A title and its sentences. `tone` is the page's CSS class: bad, fp32, low or other."""

    tone: str
    title: str
    lines: tuple[str, ...] = ()
    source: str = ""


def numerics(report: "Report") -> Iterator[Finding]:
    """Judge the measured errors. The first NaN has a card of its own."""
    if not report.has_numerics:
        return
    if not report.is_measured:
        cause = "the graphs ran without values" if report.graphs else "Dynamo captured no graph"
        yield Finding("bad", f"Warning: no node was measured, because {cause}")
    if report.first_nonfinite or not report.is_measured:
        return
    errors = {"output": report.error, "gradient": report.gradient_error}
    lines = [f"The worst {k}'s error is {figure(e)}." for k, e in errors.items() if e is not None]
    if report.is_too_far:
        if report.gradient_error is not None:
            lines.append("A gradient's error counts a quarter.")
        lines.append(report.repair.advice if report.repair else "No rule that was tried helps.")
        yield Finding(
            "bad", f"The error is above the tolerance of {report.error_limit:g}", tuple(lines)
        )
    else:
        phases = "in forward" if report.gradient_error is None else "forward or backward"
        yield Finding("low", f"No NaN and no overflow {phases}", tuple(lines))


def checks(report: "Report") -> Iterator[Finding]:
    """Say what the first call's check did. Graphs with the same outcome share a finding."""
    unchanged: dict[tuple[Verdict, str], list[tuple[Graph, Check]]] = {}
    for graph in report.graphs:
        if (check := graph.check) and check.verdict in _UNCHANGED:
            unchanged.setdefault((check.verdict, check.reason), []).append((graph, check))
        elif check:
            yield from _failed(graph, check)
    for (verdict, reason), members in unchanged.items():
        lines = [_sentence(reason)] if reason else []
        worst = max((check for _, check in members), key=lambda check: check.before or 0)
        if worst.before is not None:
            lines.append(f"On its first inputs, the error was {_against(worst.before, worst)}.")
        title = f"{_UNCHANGED[verdict]}: {some([graph.name for graph, _ in members], 4)}"
        yield Finding("low" if verdict is Verdict.PASSED else "other", title, tuple(lines))


def _failed(graph: Graph, check: Check) -> Iterator[Finding]:
    lines = [f"On its first inputs, the error was {_against(check.before, check)}."]
    if check.raised:
        lines.append(f"With all that was raised to float32, it is {figure(check.after)}.")
    if check.reason:
        lines.append(_sentence(check.reason))
    tone, title = (
        ("low", "Repaired") if check.verdict is Verdict.REPAIRED else ("bad", "Not repaired")
    )
    yield Finding(tone, f"{title}: {graph.name}", tuple(lines))
    for raised in check.raised:
        title = f"Raised {raised.op or 'every op'}{raised.module and ' in '}{raised.module}"
        said = (f"Cause: {raised.cause}.", f"Its rule is {keywords(raised.rule)}.")
        yield Finding("fp32", title, said, raised.source)


def tuning(report: "Report") -> Iterator[Finding]:
    """Say what `tune` searched, and how far its answer can be trusted."""
    if (tuned := report.tuning) is None:
        return
    error = f"{report.metric} is {figure(tuned.error)}"
    error += f", with a tolerance of {figure(report.tolerance)}."
    title = (
        f"Tuned for {tuned.dtype}" if tuned.dtype else "Nothing was lowered, so nothing was tuned"
    )
    if tuned.confirmed:
        yield Finding("low", title, (f"Confirmed through the real backend: its {error}",))
    else:
        yield Finding(
            "fp32", title, (f"Not confirmed by the real backend. Run eagerly, its {error}",)
        )
    if tuned.stopped:
        lines = ("This is the best policy so far. A faster one may meet the tolerance.",)
        yield Finding("fp32", f"The search stopped early ({tuned.stopped})", lines)


def _against(error: float | None, check: Check) -> str:
    return f"{figure(error)}, with a tolerance of {check.tolerance:g}"


def _sentence(clause: str) -> str:
    """Start with a capital, unless the first word is code such as ``check=False``."""
    return f"{clause[:1].upper()}{clause[1:]}." if clause.split()[0].isalpha() else f"{clause}."
