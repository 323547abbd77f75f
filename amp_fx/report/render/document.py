"""A report as JSON data, format version 1."""

import dataclasses
import math
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from amp_fx.policy import Rule
from amp_fx.report import uncaptured

if TYPE_CHECKING:
    from amp_fx.report.report import Report

VERSION = 1
_INSTALLED = re.compile(r"^.*[\\/](?:site|dist)-packages[\\/]")
_OMITTED_IF_NONE = ("numerics", "gradient", "kernels", "format", "check")


def of(report: "Report", relative_to: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    summary = {
        "coverage": report.coverage,
        **vars(report.summary),
        "unmatched_rules": [str(rule) for rule in report.unmatched_rules],
        "idle_rules": [{**vars(idle), "rule": str(idle.rule)} for idle in report.idle_rules],
        "uncaptured": report.uncaptured,
        "warnings": report.warnings,
        "checked_policy": report.checked_policy,
    }
    if report.has_numerics:
        summary["first_nonfinite"] = report.first_nonfinite
        summary |= {"error": report.error, "gradient_error": report.gradient_error}
        summary |= {"error_limit": report.error_limit, "is_too_far": report.is_too_far}
        summary |= {"culprits": report.culprits, "repair": report.repair}
    graphs = [
        {
            "name": graph.name,
            "function": uncaptured.function_name(graph.function),
            "calls": graph.calls,
            "served": graph.served,
            "nodes": graph.nodes,
            "casts": graph.casts,
            "kernels": graph.kernels or None,
            "check": graph.check,
        }
        for graph in report.graphs
    ]
    content = {"version": VERSION, "summary": summary, "graphs": graphs}
    if report.curve:
        curve = {"points": report.curve, "tolerance": report.tolerance, "metric": report.metric}
        content["curve"] = curve | (vars(report.tuning) if report.tuning else {})
    return _plain(content, None if relative_to is None else Path(relative_to).resolve())


def _plain(value: Any, root: Path | None) -> Any:
    if isinstance(value, float):  # JSON has no NaN, and more digits would only be noise in a diff
        return float(f"{value:.6g}") if math.isfinite(value) else str(value)
    if isinstance(value, str):  # an enum too
        return str(value)
    if isinstance(value, int | None):
        return value
    if isinstance(value, Rule):  # its `source` is a pattern, which must stay as it is
        return value.fields()
    if isinstance(value, list | tuple):
        return [_plain(item, root) for item in value]
    fields = vars(value) if dataclasses.is_dataclass(value) else value
    return {
        key: short_source(item, root) if key == "source" and root else _plain(item, root)
        for key, item in fields.items()
        if (item is not None or key not in _OMITTED_IF_NONE) and (item or key != "saved")
    }


def short_source(source: str, root: Path) -> str:
    """Make ``file:line`` relative to site-packages for an installed file, or else to `root`."""
    return _INSTALLED.sub("", source).removeprefix(f"{root}{os.sep}").replace(os.sep, "/")
