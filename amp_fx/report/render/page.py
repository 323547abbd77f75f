"""A report as one HTML page."""

import base64
import hashlib
import importlib.resources
import json
import linecache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from amp_fx.policy import files
from amp_fx.report import code
from amp_fx.report.render import text
from amp_fx.report.render.document import short_source
from amp_fx.report.summary import why_kept

if TYPE_CHECKING:
    from amp_fx.report.report import Report

_SCRIPTS = ("dagre.min.js", "dom.js", "graph.js", "plots.js", "search.js", "summary.js", "page.js")
_CONTEXT = 2  # source lines shown on each side of a node's own


def _asset(name: str) -> str:
    return (
        importlib.resources.files("amp_fx.report.render")
        .joinpath("assets", name)
        .read_text("utf-8")
    )


def render(report: "Report") -> str:
    content = report.to_dict()
    cards: dict[object, int] = {(k.rule, k.reason): n for n, k in enumerate(report.summary.fp32)}
    for graph, entry in zip(report.graphs, content["graphs"], strict=True):
        before, after = code.shortened(graph.code_before, graph.code_after)
        entry["code"] = {"diff": code.diff(before, after), "before": before, "after": after}
        entry["code"] |= {f"Inductor {phase}": each for phase, each in graph.generated.items()}
        for node, shown in zip(graph.nodes, entry["nodes"], strict=True):
            shown["kept"] = cards.get(why_kept(node))
    content["headline"] = text.headline(report)
    content["unmeasured"] = text.unmeasured(report)
    if report.has_numerics:
        for culprit, shown in zip(report.culprits, content["summary"]["culprits"], strict=True):
            shown["toml"] = files.dumps("", [culprit.rule]).partition("\n\n")[2]
    if report.policy is not None:
        content["policy"] = files.dumps(report.policy.base, report.policy.rules)
    found = (*report.nodes, *report.uncaptured, report.first_nonfinite)
    places = {each.source for each in found if each is not None}
    content["sources"] = {place: _excerpt(place) for place in sorted(places) if place}
    # Without a "<", no name can end the script element. The page's code sets only text.
    data = json.dumps(content, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    lines = "\n".join(map(_asset, _SCRIPTS)).splitlines()
    script = "\n".join(line for line in lines if not line.startswith("//# sourceMappingURL"))
    script = f"/* dagre:\n{_asset('dagre.LICENSE')}*/\n{script}"
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return _asset("page.html").format(
        digest=digest, style=_asset("page.css"), data=data, script=script
    )


def _excerpt(source: str) -> dict[str, Any]:
    file, _, number = source.rpartition(":")
    line = int(number) if number.isdigit() else 0
    first = max(line - _CONTEXT, 1)
    lines = linecache.getlines(file)[first - 1 : line + _CONTEXT]
    return {
        "name": short_source(source, Path.cwd()),
        "first": first,
        "line": line,
        "lines": [each.rstrip()[:400] for each in lines],
    }
