"""The stages of `tune`: the reference, the ranges, the search and the confirmation."""

import contextlib
import math
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.backend import Backend
from amp_fx.errors import AmpFxWarning, TuneError
from amp_fx.observe import dropout, emulate
from amp_fx.observe.replay import Variant
from amp_fx.options import Options
from amp_fx.policy import Policy, Role, formats
from amp_fx.tuning import rules, units
from amp_fx.tuning.graphs import Graphs
from amp_fx.tuning.ranges import Ranges
from amp_fx.tuning.result import Point, TuneResult
from amp_fx.tuning.search import Search, Trial, trial_of
from amp_fx.tuning.units import Level, Roles, Unit
from amp_fx.tuning.workload import Program, Score, Workload

_MOST_CONFIRMATIONS = 3  # then float32 is tried


def _warn(message: str) -> None:
    warnings.warn(f"amp_fx: {message}", AmpFxWarning, stacklevel=4)


class _OutOfTime(Exception):
    pass


class Clock:
    def __init__(self, limit: float) -> None:
        self._start, self._limit = time.monotonic(), limit
        self.share = math.inf  # the share of the limit at which the present stage must stop

    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def check(self) -> None:
        if self.share < math.inf and self.elapsed() >= self.share * self._limit:
            raise _OutOfTime


class Session:
    def __init__(
        self,
        model: Any,
        work: Workload,
        graphs: Graphs,
        given: Mapping[str, Any],
        options: Options,
        bar: Any,
        clock: Clock,
    ) -> None:
        self._model, self._work, self._graphs = model, work, graphs
        self._metric = work.objective.metric
        self._given, self._options, self._bar, self._clock = given, options, bar, clock
        self._everything = range(len(work.batches))
        self._overflows: dict[Unit, tuple[float, str]] = {}
        self._confirmed: tuple[Trial, float] | None = None
        self._stopped: str | None = None

    def begin(self, tolerance: float, headroom: float) -> None:
        """Run the reference, then the all-float32 policy, which is the answer of last resort."""
        self._tolerance = tolerance
        self._announce("reference", len(self._everything))
        for index in self._everything:
            self._work.reference(index, lambda graph: self._graphs.calls.update([graph]))
            self._bar.update()
        self._units = units.find(self._graphs, self._options)
        low = [unit for unit in self._units if unit.is_low]
        if not low:
            _warn("there is nothing to tune: the policy lowers no op that Dynamo captures here.")
        for rule in units.unused_rules(self._graphs):
            _warn(f"the rule [{rule}] decides no node of this model.")
        used = {dtype for unit in low if (dtype := unit.half or unit.dtype) is not None}
        self._work.slow_dtypes = emulate.slow_dtypes(
            self._work.devices or [torch.device("cpu")], used
        )
        self._writer = rules.Writer(self._options.policy, self._units)

        least = {unit: unit.role for unit in self._units}
        exact, ranges = least | dict.fromkeys(low, Role.FP32), Ranges(self._graphs, low)
        variant = self._graphs.under(self._writer.policy(exact), ranges.observe)
        self._zeros: list[Score] = []
        try:
            for index in self._everything:
                self._zeros += self._scores(variant, [index], "ranges")
        except KeyboardInterrupt:
            self._stopped = "interrupt"
        floor = trial_of(exact, self._zeros or [Score(math.nan, math.nan)])
        if floor.error > tolerance:
            raise self._unreachable(floor.error)
        for unit, role, largest, reason in ranges.overflows(headroom):
            least[unit], self._overflows[unit] = role, (largest, reason)
        self._search = Search(floor, least, tolerance, self._measure)

    def finish(self, confirm: bool) -> None:
        try:
            if not self._stopped:
                self._search_and_confirm(confirm)
        except KeyboardInterrupt:
            self._stopped = "interrupt"
        self._bar.total = self._bar.n
        self._bar.set_description_str(self._stopped or "done")
        if self._stopped:
            _warn(f"tune was stopped early ({self._stopped}), and gives the best policy so far.")

    def _search_and_confirm(self, confirm: bool) -> None:
        with self._within(0.5 if confirm else 1.0):
            self._run_search()
            self._search.fill_curve()
        if confirm:
            with self._within(1.0):
                self._confirm()

    @contextlib.contextmanager
    def _within(self, share: float) -> Iterator[None]:
        self._clock.share = share
        try:
            yield
        except _OutOfTime:
            self._stopped = "time limit"

    def _run_search(self) -> None:
        self._search.run(self._zeros, has_proxy=self._metric.smooth is not None)

    def _unreachable(self, error: float, how: str = "") -> TuneError:
        return TuneError(
            f"Even float32 misses the budget{how}: its {self._metric.name} is {error:.3g}, and the "
            f"tolerance is {self._tolerance:.3g}. Raise the tolerance, or check that the metric is "
            "0 for equal outputs and that the model gives the same outputs twice."
        )

    # ------------------------------------------------------------ running

    def _announce(self, stage: str, passes: int) -> None:
        self._bar.total = max(self._bar.total, self._bar.n + passes + len(self._everything))
        self._bar.set_description_str(stage)

    def _scores(
        self, candidate: Variant | Program, indices: Sequence[int], stage: str
    ) -> list[Score]:
        self._announce(stage, len(indices))
        scores = []
        for index in indices:
            self._clock.check()
            scores.append(self._work.score(index, candidate))
            self._bar.update()
        return scores

    def _measure(self, roles: Roles, indices: Sequence[int] | None, stage: str) -> list[Score]:
        best = self._search.best
        text = f"best: {units.low_share(best.roles):.0%} lowered at {best.error:.1e}"
        self._bar.set_postfix_str(text, refresh=False)
        variant = self._graphs.under(self._writer.policy(roles))
        return self._scores(variant, indices or self._everything, stage)

    def _confirm(self) -> None:
        """Run the real backend. If its error is too high, search again with a smaller budget."""
        search = self._search
        for attempt in range(_MOST_CONFIRMATIONS + 1):
            best = search.best
            with compat.isolated(self._real_backend(best.roles)) as compile_:
                error = max(self._scores(compile_(self._model), self._everything, "confirm")).error
            if error <= self._tolerance:
                self._confirmed = best, error
                return
            if best is search.trials[0]:
                raise self._unreachable(error, " through the real backend")
            search.tolerance = 0.9 * best.error * self._tolerance / error
            if attempt + 1 == _MOST_CONFIRMATIONS or not search.tolerance:
                search.tolerance = -math.inf
            else:
                self._run_search()

    def _real_backend(self, roles: Roles) -> Callable[..., Any]:
        options = {**self._given, "policy": self._writer.policy(roles)}
        if self._work.replay.is_random and self._options.inner == "inductor":
            options["fallback_random"] = True  # draw the numbers that the reference drew
        real = Backend()

        def backend(gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            dropout.disable(gm)
            return real(gm, inputs, options=options)

        return backend

    # ------------------------------------------------------------ the result

    def result(self) -> TuneResult:
        best, error = self._confirmed or (self._search.best, self._search.best.error)
        policy = self._policy(best)
        return TuneResult(
            policy=policy,
            error=error,
            speedup=units.speedup(best.roles),
            low_share=units.low_share(best.roles),
            curve=self._curve(best),
            metric=self._metric.name,
            tolerance=self._tolerance,
            confirmed=self._confirmed is not None,
            stopped=self._stopped,
            passes=self._work.passes,
            seconds=self._clock.elapsed(),
            options={**self._given, "policy": policy},
        )

    def _policy(self, trial: Trial) -> Policy:
        return self._writer.policy(trial.roles, self._reason)

    def _curve(self, best: Trial) -> tuple[Point, ...]:
        """Return the trials on the Pareto front of cost and error."""
        trials = sorted(self._search.trials, key=lambda trial: (trial.cost, trial.error))
        points, least = [], None
        for trial in trials:
            if least is None or trial.error < least or trial in (best, self._search.trials[0]):
                least = trial.error if least is None else min(least, trial.error)
                label = "float32" if trial is self._search.trials[0] else ""
                label = "chosen" if trial is best else label or ("" if trial.cost else "untuned")
                speed = units.speedup(trial.roles), units.low_share(trial.roles)
                points.append(Point(trial.error, *speed, self._policy(trial), label))
        return tuple(reversed(points))

    def _reason(self, changed: list[Unit], role: Level) -> str:
        reasons = []
        if overflows := [self._overflows[unit] for unit in changed if unit in self._overflows]:
            reasons.append(max(overflows)[1])
        if others := [unit for unit in changed if unit not in self._overflows]:
            error = self._search.error_alone(others)
            name = others[0].format or formats.name_of(others[0].dtype)
            metric = self._metric.smooth if self._search.uses_proxy else self._metric
            assert metric is not None
            if error is None:
                reasons.append("no faster policy was shown to meet the tolerance")
            elif error == math.inf:
                reasons.append(f"in {name} it makes the outputs or gradients not finite")
            else:
                reasons.append(
                    f"lowering it alone to {name} adds about {error:.1e} of {metric.name}"
                )
        if role is Role.LOW_INPUTS and not overflows:
            reasons.append("a float32 result removes part of that")
        return ", and ".join(reasons)
