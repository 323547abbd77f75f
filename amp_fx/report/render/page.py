"""A report as one HTML page."""

import base64
import hashlib
import json
import linecache
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from amp_fx.policy import Policy, files, formats
from amp_fx.report import code, rules
from amp_fx.report.data import Culprit
from amp_fx.report.render import findings, text
from amp_fx.report.render.document import short_source
from amp_fx.report.summary import why_kept, why_unquantized

if TYPE_CHECKING:
    from amp_fx.report.report import Report

_SCRIPTS = ("dagre.min.js", "dom.js", "graph.js", "plots.js", "search.js", "summary.js", "page.js")
_FOLDERS = re.compile(r"(?<![\w./<*~)\]])/(?:[\w.@+-]+/)+")


def _asset(name: str) -> str:
    return (Path(__file__).with_name("assets") / name).read_text("utf-8")


def render(report: "Report") -> str:
    content = report.to_dict()
    for graph, entry in zip(report.graphs, content["graphs"], strict=True):
        before, after = code.shortened(graph.code_before, graph.code_after)
        entry["code"] = {"diff": code.diff(before, after), "before": before, "after": after}
        entry["code"] |= {f"Inductor {phase}": each for phase, each in graph.generated.items()}
        for node, shown in zip(graph.nodes, entry["nodes"], strict=True):
            shown["kept"] = why_kept(node) or why_unquantized(node, graph)
    content["formats"] = _formats(report)
    content["headline"] = text.headline(report)
    content["saved"] = text.saved(report)
    kinds = {"numerics": findings.numerics, "checks": findings.checks, "tuning": findings.tuning}
    content["findings"] = {name: [*map(vars, kind(report))] for name, kind in kinds.items()}
    for culprit, shown in zip(report.culprits, content["summary"].get("culprits", ()), strict=True):
        shown |= {"advice": culprit.advice, "tried": _tried(culprit)}
    content["repair"] = report.repair and _tried(report.repair)
    content["policy"] = report.policy and _file(report.policy)
    repaired = [graph for graph in report.graphs if graph.check and graph.check.raised]
    content["checked"] = [*map(_file, rules.checked_policies(repaired))]
    raised = findings.checks(report)
    found = (*report.nodes, *report.uncaptured, *raised, report.first_nonfinite)
    places = {each.source for each in found if each is not None}
    content["sources"] = {place: _excerpt(place) for place in sorted(places) if place}
    content = _without_folders(content)
    # Without a "<", no name can end the script element. The page's code sets only text.
    data = json.dumps(content, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    lines = "\n".join(map(_asset, _SCRIPTS)).splitlines()
    script = "\n".join(line for line in lines if not line.startswith("//# sourceMappingURL"))
    script = f"/* dagre:\n{_asset('dagre.LICENSE')}*/\n{script}"
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return _asset("page.html").format(
        digest=digest, style=_asset("page.css"), data=data, script=script
    )


def _file(policy: Policy) -> str:
    return files.dumps(policy.base, policy.rules)


def _tried(culprit: Culprit) -> dict[str, str] | None:
    """Give the rules that were tried as text to append to a policy file, and as a whole file."""
    if culprit.policy is None:
        return None
    tables = files.dumps("", [*culprit.needs, culprit.rule]).partition("\n\n")[2]
    note = f'# For a policy file that has extends = "{culprit.policy.base}"\n'
    return {"rules": note + tables, "file": _file(culprit.policy)}


def _formats(report: "Report") -> dict[str, Any]:
    """Give the page's script what it needs to name and colour dtypes and formats."""
    dtypes = {d for n in report.nodes for d in (n.dtype, *n.dtypes_in, *n.dtypes_out) if d}
    dtypes |= {d for g in report.graphs for c in g.casts for d in (c.dtype_in, c.dtype_out)}
    return {
        "short": {dtype: formats.short_name(dtype) for dtype in sorted(dtypes)},
        "names": {name: row.name for row in formats.FORMATS.values() for name in row.spellings},
        "half": [formats.name_of(dtype) for dtype in formats.HALF],
        "scaling": {each.name: each.scaling for each in formats.low()},
    }


def _excerpt(source: str) -> dict[str, Any]:
    """A page is made to be shared, so it quotes only the line of the op itself."""
    file, _, number = source.rpartition(":")
    line = int(number) if number.isdigit() else 0
    name = short_source(source, Path.cwd())
    return {
        "name": os.path.basename(name) if os.path.isabs(name) else name,
        "line": line,
        "text": linecache.getline(file, line).strip()[:400],
    }


def _without_folders(content: dict[str, Any]) -> dict[str, Any]:
    """Hide this machine's folders: number the source locations, and cut other paths to a name."""
    keys = {place: f"place {number}" for number, place in enumerate(content["sources"])}
    known = {os.path.dirname(place) for place in keys} | {str(Path.cwd()), str(Path.home())}
    folders = sorted((f for f in known if os.path.isabs(f) and len(f) > 1), key=len, reverse=True)

    def visit(value: Any) -> Any:
        if isinstance(value, dict):
            return {keys.get(key, key): visit(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(visit, value))
        if not isinstance(value, str) or os.sep not in value or value in keys:
            return keys.get(value, value) if isinstance(value, str) else value
        for folder in folders:
            value = value.replace(folder + os.sep, "")
        return _FOLDERS.sub("", value)

    return visit(content)
