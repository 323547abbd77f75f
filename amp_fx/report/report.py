"""The report that `explain` and `collect` give."""

import dataclasses
import functools
import html
import json
import numbers
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from amp_fx import atomic
from amp_fx.errors import CoverageError, OptionError
from amp_fx.policy import Policy, Rule
from amp_fx.report.data import Culprit, Graph, Node, NonFinite, Uncaptured
from amp_fx.report.render import document, page, text
from amp_fx.report.rules import IdleRule
from amp_fx.report.summary import Summary

SUFFIXES = (".html", ".json", ".txt")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """Every decision in every graph of a run. Print it, or see `to_json` and `to_html`."""

    graphs: tuple[Graph, ...] = ()  # each followed by its subgraphs
    uncaptured: tuple[Uncaptured, ...] = ()
    idle_rules: tuple[IdleRule, ...] = ()
    warnings: tuple[str, ...] = ()
    has_numerics: bool = False
    first_nonfinite: NonFinite | None = None
    curve: tuple[Mapping[str, Any], ...] = ()
    tolerance: float | None = None
    error: float | None = None  # relative L2 against float32, of the worst output
    gradient_error: float | None = None  # the same, of the worst gradient
    culprits: tuple[Culprit, ...] = ()  # the worst first
    metric: str = "error"  # of the curve
    policy: Policy | None = None  # the curve's chosen one

    @functools.cached_property
    def summary(self) -> Summary:
        return Summary.of(self.graphs, self.uncaptured)

    @property
    def coverage(self) -> float:
        """The share of the forward matrix FLOPs that has operands of 16 bits or fewer."""
        return self.summary.coverage

    @property
    def nodes(self) -> list[Node]:
        return [node for graph in self.graphs for node in graph.nodes]

    @property
    def is_measured(self) -> bool:
        """Whether numerics were asked for, and any graph ran on real values."""
        return any(node.numerics for node in self.nodes)

    @property
    def unmatched_rules(self) -> tuple[Rule, ...]:
        return tuple(idle.rule for idle in self.idle_rules if not idle.matched)

    def require(self, coverage: float) -> None:
        """Raise `CoverageError`, with the largest causes, if the coverage is below this share."""
        has_no_work = bool(self.graphs) and not self.summary.flops
        if self.coverage < coverage and not has_no_work:
            raise CoverageError(text.shortfall(self, coverage), self)

    def with_curve(
        self,
        points: Iterable[Mapping[str, Any]],
        *,
        tolerance: float | None = None,
        metric: str = "error",
        policy: Policy | None = None,
    ) -> "Report":
        """A copy whose page also plots speed against error.

        Each point has an "error" and an estimated "speedup", and may have a "share" of lowered
        work, a "label", and "chosen". `tolerance` is drawn as a line, `metric` names the error, and
        `policy` is shown as a file to copy.
        """
        curve = tuple(map(_point, points))
        return dataclasses.replace(
            self, curve=curve, tolerance=tolerance, metric=metric, policy=policy
        )

    def to_text(self, *, table: bool = True, fold: bool = True, plumbing: bool = False) -> str:
        """The summary and the table, in 100 columns. `plumbing` adds views and integer work."""
        return text.render(self, fold=fold, plumbing=plumbing) if table else text.summary(self)

    def to_dict(self, *, relative_to: str | os.PathLike[str] | None = None) -> dict[str, Any]:
        """What `to_json` writes, as dicts and lists."""
        return document.of(self, relative_to)

    def to_json(self, *, relative_to: str | os.PathLike[str] | None = None) -> str:
        """JSON text in a stable order. `relative_to` takes this machine's folders out of paths."""
        content = self.to_dict(relative_to=relative_to)
        return json.dumps(content, indent=1, allow_nan=False) + "\n"

    def to_html(self) -> str:
        """One page that needs no other file and no network."""
        return page.render(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write HTML, JSON or text, by the file's suffix."""
        suffix = Path(path).suffix.lower()
        if suffix not in SUFFIXES:
            raise OptionError(f"{path}: A report's name ends in one of {', '.join(SUFFIXES)}.")
        render = {".html": self.to_html, ".json": self.to_json, ".txt": self.to_text}[suffix]
        atomic.write(Path(path), render(), OptionError)  # type: ignore[operator]

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        return f"<amp_fx.Report: {text.headline(self)}>"

    def _repr_html_(self) -> str:
        """A frame keeps the page's script and styles apart from the notebook's."""
        style = "width:100%;height:760px;border:1px solid #8884"
        source = html.escape(self.to_html())
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{source}"></iframe>'


def _point(given: Mapping[str, Any]) -> dict[str, Any]:
    point = {"error": None, "speedup": None, "share": None, "label": "", "chosen": False, **given}
    for key in ("error", "speedup"):
        if not isinstance(point[key], numbers.Real):
            raise OptionError(f"A point of the curve needs a number as its {key!r}: {given!r}.")
    return {
        "error": float(point["error"]),
        "speedup": float(point["speedup"]),
        "share": None if point["share"] is None else float(point["share"]),
        "label": str(point["label"]),
        "chosen": bool(point["chosen"]),
    }
