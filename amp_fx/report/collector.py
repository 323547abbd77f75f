"""Reports of real ``torch.compile`` calls."""

import contextlib
import numbers
from collections.abc import Iterator

from amp_fx.errors import OptionError
from amp_fx.observe import record
from amp_fx.report.report import Report
from amp_fx.report.watch import Watch


class Collector:
    """What `collect` gives."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    @property
    def report(self) -> Report:
        """One report over all that has run in the block so far."""
        return self._watch.report()


@contextlib.contextmanager
def collect(*, min_coverage: float | None = None) -> Iterator[Collector]:
    """Collect the graphs of amp_fx that run in the block, whenever they were compiled.

    With `min_coverage` the block is strict: it raises `CoverageError` at its end if a smaller share
    of the matrix FLOPs in its compiled calls ran in 16 bits.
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
