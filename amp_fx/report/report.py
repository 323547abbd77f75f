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
from amp_fx.report import rules
from amp_fx.report.data import Culprit, Graph, Node, NonFinite, Tuning, Uncaptured
from amp_fx.report.render import document, node_tables, overview, page, text
from amp_fx.report.rules import IdleRule
from amp_fx.report.summary import Summary, summarize

SUFFIXES = (".html", ".json", ".txt")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The precision of every node in every graph of a run, with the reason for each.

    `explain` and `collect` make one. Print it, `save` it, or show it in a notebook.

    Attributes:
        graphs: The graphs in the order of their first call, each followed by its subgraphs.
        uncaptured: The graph breaks, and the code that ran eagerly.
        idle_rules: The rules that matched no node or were overridden, each with a note.
        warnings: The warnings that a real compile would give.
        has_numerics: Whether numerics were asked for.
        first_nonfinite: With numerics, the place where a NaN or an infinity first appeared, or
            None. Infinities that the program writes into a mask do not count.
        curve: The points that `with_curve` was given.
        tolerance: The tolerance that `with_curve` was given.
        error: With numerics, the relative L2 error of the worst output against float32. Of an
            output with ``logits`` only they count, less each row's mean.
        gradient_error: With numerics, that of the worst gradient. Gradients of fewer than two
            dimensions count only if there is no other.
        culprits: With numerics, the ops that harm the results most. Those whose rules helped
            come first.
        metric: The name of the error in `curve`.
        policy: The policy of the chosen point of `curve`.
        tuning: How the search ended, in a report of `tune`.
        repair: With numerics, the culprit whose tried rules are the fewest to meet `error_limit`,
            or else left the least error. It is None if none halved the error.
        error_limit: With numerics, the `tolerance` option or the check's default for the format.
        is_too_far: Whether `error`, or a quarter of `gradient_error`, is above `error_limit`.
    """

    graphs: tuple[Graph, ...] = ()
    uncaptured: tuple[Uncaptured, ...] = ()
    idle_rules: tuple[IdleRule, ...] = ()
    warnings: tuple[str, ...] = ()
    has_numerics: bool = False
    first_nonfinite: NonFinite | None = None
    curve: tuple[Mapping[str, Any], ...] = ()
    tolerance: float | None = None
    error: float | None = None
    gradient_error: float | None = None
    culprits: tuple[Culprit, ...] = ()
    metric: str = "error"
    policy: Policy | None = None
    tuning: Tuning | None = None
    repair: Culprit | None = None
    error_limit: float | None = None
    is_too_far: bool = False

    @functools.cached_property
    def summary(self) -> Summary:
        """The totals: FLOPs, casts, and what stayed in float32."""
        return summarize(self.graphs, self.uncaptured)

    @property
    def coverage(self) -> float:
        """The share of all forward matrix FLOPs, captured or not, that ran in 16 bits or fewer."""
        return self.summary.coverage

    @property
    def nodes(self) -> list[Node]:
        """The nodes of all graphs."""
        return [node for graph in self.graphs for node in graph.nodes]

    @property
    def is_measured(self) -> bool:
        """Whether numerics were asked for, and any graph ran on real values."""
        return any(node.numerics for node in self.nodes)

    @property
    def checked_policy(self) -> Policy | None:
        """Your policy with the rules that the first call's check added, for ``check=False``.

        It is None if no graph ran, or if the graphs were compiled with different policies. Each
        graph then has its own ``policy``.
        """
        merged = rules.checked_policies(self.graphs)
        return merged[0] if len(merged) == 1 else None

    @property
    def unmatched_rules(self) -> tuple[Rule, ...]:
        """The rules that matched no node."""
        return tuple(idle.rule for idle in self.idle_rules if not idle.matched)

    def require(self, coverage: float) -> None:
        """Check that enough of the matrix work was lowered. Graphs with no matrix op pass.

        Args:
            coverage: The smallest share to accept, from 0 to 1.

        Raises:
            CoverageError: The coverage is lower. The message names the largest causes.
        """
        has_no_work = bool(self.graphs) and not self.summary.flops
        if self.coverage < coverage and not has_no_work:
            raise CoverageError(overview.shortfall(self, coverage), self)

    def with_curve(
        self,
        points: Iterable[Mapping[str, Any]],
        *,
        tolerance: float | None = None,
        metric: str = "error",
        policy: Policy | None = None,
    ) -> "Report":
        """Make a copy whose page also plots estimated speed against error, as `tune` gives them.

        Args:
            points: Mappings with an ``"error"`` and an estimated ``"speedup"``. Each may also have
                a ``"share"`` of lowered work, a ``"label"``, and ``"chosen"``.
            tolerance: An error to draw as a line.
            metric: The name of the error.
            policy: A policy to show as a file to copy.

        Returns:
            The new report.

        Raises:
            OptionError: A point has no number for its error or its speed-up.
        """
        curve = tuple(map(_point, points))
        return dataclasses.replace(
            self, curve=curve, tolerance=tolerance, metric=metric, policy=policy
        )

    def to_text(self, *, table: bool = True, fold: bool = True, plumbing: bool = False) -> str:
        """Render the report as `print` shows it.

        Args:
            table: Whether a table of each graph's nodes follows the summary.
            fold: Whether blocks that were decided alike share rows, such as ``blocks.{0..11}``.
                A shared row shows their worst numerics.
            plumbing: Whether the tables include views and integer ops.

        Returns:
            Text of at most 100 columns.
        """
        tables = node_tables.render(self, fold=fold, plumbing=plumbing) if table else ""
        return f"{overview.render(self)}\n\n{tables}".rstrip()

    def to_dict(self, *, relative_to: str | os.PathLike[str] | None = None) -> dict[str, Any]:
        """Convert the report to plain data.

        Args:
            relative_to: A folder to which source paths are made relative.

        Returns:
            What `to_json` writes, as dicts and lists.
        """
        return document.of(self, relative_to)

    def to_json(self, *, relative_to: str | os.PathLike[str] | None = None) -> str:
        """Render the report as JSON, in a stable order that CI can diff.

        Args:
            relative_to: A folder to which source paths are made relative.

        Returns:
            JSON of format version 1. NaN and infinity are the strings ``"nan"`` and ``"inf"``.
        """
        content = self.to_dict(relative_to=relative_to)
        return json.dumps(content, indent=1, allow_nan=False) + "\n"

    def to_html(self) -> str:
        """Render the report as an interactive page.

        Returns:
            HTML that needs no other file and no network. It quotes each node's line of source.
        """
        return page.render(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report to a file, which is replaced atomically.

        Args:
            path: A name that ends in ``.html``, ``.json`` or ``.txt``, which selects the format.

        Raises:
            OptionError: The name has another suffix, or the file cannot be written.
        """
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
        """An iframe keeps the page's script and styles apart from the notebook's."""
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
