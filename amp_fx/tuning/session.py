"""The stages of `tune`: the reference, the ranges, the search and the confirmation."""

import collections
import contextlib
import dataclasses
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
from amp_fx.observe.replay import Edit, TracedGraph, Variant
from amp_fx.options import Options
from amp_fx.policy import Role, formats
from amp_fx.tuning import rules, units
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


@dataclasses.dataclass
class Session:
    model: Any
    work: Workload
    given: Mapping[str, Any]  # the options as the user passed them
    options: Options
    bar: Any
    tolerance: float
    started: float
    time_limit: float
    _deadline: float = math.inf  # of the present stage
    _confirmed: tuple[Trial, float] | None = None
    _stopped: str | None = None

    def begin(self, headroom: float) -> None:
        """Run the reference, then the all-float32 policy, which is the answer of last resort."""
        self._everything = range(len(self.work.batches))
        self._announce("reference", len(self._everything))
        calls: collections.Counter[TracedGraph] = collections.Counter()
        for index in self._everything:
            self.work.reference(index, lambda graph: calls.update([graph]))
            self.bar.update()
        found = units.find(calls, self.options)
        low = [unit for unit in found if unit.is_low]
        if not low:
            _warn("there is nothing to tune: the policy lowers no op that Dynamo captures here.")
        if own_rules := self.options.policy.rules:
            plans = (graph.rewritten(units.without_vetoes(self.options))[1] for graph in calls)
            deciders = {decision.decider for plan in plans for decision in plan.walk()}
            for rule in (rule for rule in own_rules if rule not in deciders):
                _warn(f"the rule [{rule}] decides no node of this model.")
        used = {dtype for unit in low if (dtype := unit.half or unit.dtype) is not None}
        devices = {tensor.device for tensor in self.work.replay.saved.tensors}
        self.work.slow_dtypes = emulate.slow_dtypes(devices or [torch.device("cpu")], used)
        self._writer = rules.Writer(self.options.policy, found)

        least = {unit: unit.role for unit in found}
        exact, ranges = least | dict.fromkeys(low, Role.FP32), Ranges(low)
        variant = self._variant(exact, ranges.observe)
        self._zeros: list[Score] = []
        try:
            for index in self._everything:
                self._zeros += self._scores(variant, [index], "ranges")
        except KeyboardInterrupt:
            self._stopped = "interrupt"
        floor = trial_of(exact, self._zeros or [Score(math.nan, math.nan)])
        if floor.error > self.tolerance:
            raise self._unreachable(floor.error)
        self._overflows: dict[Unit, tuple[float, str]] = {}
        for unit, role, largest, reason in ranges.overflows(headroom):
            least[unit], self._overflows[unit] = role, (largest, reason)
        self._search = Search(floor, least, self.tolerance, self._measure)

    def finish(self, confirm: bool) -> None:
        try:
            if not self._stopped:
                with self._within(0.5 if confirm else 1.0):
                    self._run_search()
                    self._search.fill_curve()
                if confirm:
                    with self._within(1.0):
                        self._confirm()
        except KeyboardInterrupt:
            self._stopped = "interrupt"
        self.bar.total = self.bar.n
        self.bar.set_description_str(self._stopped or "done")
        if self._stopped:
            _warn(f"tune was stopped early ({self._stopped}), and gives the best policy so far.")

    @contextlib.contextmanager
    def _within(self, share: float) -> Iterator[None]:
        self._deadline = self.started + share * self.time_limit
        try:
            yield
        except _OutOfTime:
            self._stopped = "time limit"

    def _run_search(self) -> None:
        self._search.run(self._zeros, has_proxy=self.work.metric.smooth is not None)

    def _unreachable(self, error: float, how: str = "") -> TuneError:
        return TuneError(
            f"Even float32 misses the budget{how}: its {self.work.metric.name} is {error:.3g}, "
            f"and the tolerance is {self.tolerance:.3g}. Raise the tolerance, or check that the "
            "metric is 0 for equal outputs and that the model gives the same outputs twice."
        )

    # ------------------------------------------------------------ running

    def _announce(self, stage: str, passes: int) -> None:
        self.bar.total = max(self.bar.total, self.bar.n + passes + len(self._everything))
        self.bar.set_description_str(stage)

    def _scores(
        self, candidate: Variant | Program, indices: Sequence[int], stage: str
    ) -> list[Score]:
        self._announce(stage, len(indices))
        scores = []
        for index in indices:
            if time.monotonic() >= self._deadline:
                raise _OutOfTime
            scores.append(self.work.score(index, candidate))
            self.bar.update()
        return scores

    def _measure(self, roles: Roles, indices: Sequence[int] | None, stage: str) -> list[Score]:
        best = self._search.best
        text = f"best: {units.low_share(best.roles):.0%} lowered at {best.error:.1e}"
        self.bar.set_postfix_str(text, refresh=False)
        return self._scores(self._variant(roles), indices or self._everything, stage)

    def _variant(self, roles: Roles, edit: Edit | None = None) -> Variant:
        options = dataclasses.replace(self.options, policy=self._writer.policy(roles))
        return Variant.planned(units.without_vetoes(options), edit)

    def _confirm(self) -> None:
        """Run the real backend. If its error is too high, search again with a smaller budget."""
        search = self._search
        for attempt in range(_MOST_CONFIRMATIONS + 1):
            best = search.best
            with compat.isolated(self._real_backend(best.roles)) as compile_:
                error = max(self._scores(compile_(self.model), self._everything, "confirm")).error
            if error <= self.tolerance:
                self._confirmed = best, error
                return
            if best is search.trials[0]:
                raise self._unreachable(error, " through the real backend")
            search.tolerance = 0.9 * best.error * self.tolerance / error
            if attempt + 1 == _MOST_CONFIRMATIONS or not search.tolerance:
                search.tolerance = -math.inf
            else:
                self._run_search()

    def _real_backend(self, roles: Roles) -> Callable[..., Any]:
        options = {**self.given, "policy": self._writer.policy(roles), "check": False}
        if self.work.replay.is_random and self.options.inner == "inductor":
            options["fallback_random"] = True  # draw the numbers that the reference drew
        real = Backend()

        def backend(gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            dropout.disable(gm)
            return real(gm, inputs, options=options)

        return backend

    # ------------------------------------------------------------ the result

    def result(self) -> TuneResult:
        best, error = self._confirmed or (self._search.best, self._search.best.error)
        policy = self._writer.policy(best.roles, self._reason)
        lowered_to = {str(u.format or formats.name_of(u.dtype)) for u in best.roles if u.is_low}
        return TuneResult(
            policy=policy,
            error=error,
            speedup=units.speedup(best.roles),
            low_share=units.low_share(best.roles),
            curve=self._curve(best),
            metric=self.work.metric.name,
            tolerance=self.tolerance,
            confirmed=self._confirmed is not None,
            stopped=self._stopped,
            passes=self.work.passes,
            seconds=time.monotonic() - self.started,
            options={**self.given, "policy": policy, "check": False},
            dtype=", ".join(sorted(lowered_to)),
        )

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
                policy = self._writer.policy(trial.roles, self._reason)
                points.append(Point(trial.error, *speed, policy, label))
        return tuple(reversed(points))

    def _reason(self, changed: list[Unit], role: Level) -> str:
        reasons = []
        if overflows := [self._overflows[unit] for unit in changed if unit in self._overflows]:
            reasons.append(max(overflows)[1])
        if others := [unit for unit in changed if unit not in self._overflows]:
            error = self._search.error_alone(others)
            name = others[0].format or formats.name_of(others[0].dtype)
            metric = self.work.metric.smooth if self._search.uses_proxy else self.work.metric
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
