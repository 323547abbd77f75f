"""Reports of real ``torch.compile`` calls."""

import contextlib
import numbers
from collections.abc import Iterator

from amp_fx.errors import OptionError
from amp_fx.observe import record
from amp_fx.report.report import Report
from amp_fx.report.watch import Watch


class Collector:
    """The value of a ``with amp_fx.collect()`` block. It can still be read after the block."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    @property
    def report(self) -> Report:
        """The report on everything that has run in the block so far."""
        return self._watch.report()


@contextlib.contextmanager
def collect(*, min_coverage: float | None = None) -> Iterator[Collector]:
    """Collect the graphs of amp_fx that run in the block, whenever they were compiled.

    It causes no recompile. Eager matrix work counts only inside a call that was compiled with
    amp_fx, on the same thread. Every eager op in the block passes through Python, so use it for a
    few steps, and not for a timed run.

    Args:
        min_coverage: The smallest share of the matrix FLOPs, from 0 to 1, that must run in 16 bits
            or fewer. It is checked at the end of the block.

    Returns:
        A context manager that gives a `Collector`.

    Raises:
        CoverageError: The coverage is below `min_coverage`, as it is if no graph ran.
        OptionError: `min_coverage` is not a number from 0 to 1.
    """
    if min_coverage is not None:
        check_share(min_coverage)
    watch = Watch()
    collector = Collector(watch)
    try:
        with record.observed_by(watch.graph_runs), watch:
            yield collector
    finally:
        watch.finish()
    if min_coverage is not None:
        collector.report.require(min_coverage)


def check_share(share: object) -> None:
    is_number = isinstance(share, numbers.Real) and not isinstance(share, bool)
    if not is_number or not 0 <= share <= 1:  # type: ignore[operator]
        raise OptionError(f"The least coverage is a share from 0 to 1, such as 0.9, not {share!r}.")
