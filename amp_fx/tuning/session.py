"""`tune`: check the arguments, then reference, ranges, search and confirmation."""

import contextlib
import math
import numbers
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from tqdm.auto import tqdm

from amp_fx import compat
from amp_fx.backend import Backend
from amp_fx.errors import AmpFxWarning, TuneError
from amp_fx.observe import dropout, emulate
from amp_fx.options import Options
from amp_fx.policy import Policy, Role, formats
from amp_fx.tuning import metrics, rules, units, workload
from amp_fx.tuning.graphs import Graphs, compiled
from amp_fx.tuning.ranges import Ranges
from amp_fx.tuning.result import Point, TuneResult
from amp_fx.tuning.search import Search, Trial, trial_of
from amp_fx.tuning.state import State
from amp_fx.tuning.units import Level, Roles, Unit
from amp_fx.tuning.workload import Objective, Program, Score, Workload

_MOST_CONFIRMATIONS = 3  # then float32 is tried
_BAR = "amp_fx.tune: {desc} {bar} {n}/{total} passes [{elapsed}{postfix}]"


def tune(
    model: Callable[..., Any],
    batches: Iterable[Any],
    tolerance: float = 1e-2,
    metric: str | metrics.Distance | None = None,
    *,
    loss: Callable[..., torch.Tensor] | None = None,
    gradient_tolerance: float | None = None,
    inputs: Callable[[Any], Any] | None = None,
    headroom: float = 4.0,
    max_batches: int = 32,
    time_limit: float | None = None,
    confirm: bool = True,
    progress: bool = True,
    **options: Any,
) -> TuneResult:
    """Find the fastest policy whose error against float32 is within `tolerance` on every batch.

    A batch is a tensor, a tuple of arguments or a dict of keyword arguments, or `inputs(batch)`
    gives one of those. `metric` is "l2" (the default), "kl", "top1" or ``metric(got, want)``.
    With ``loss(output)`` or ``loss(output, batch)``, the relative L2 error of the gradients must be
    within `gradient_tolerance`, which defaults to `tolerance`. A float16 value must stay a factor
    of `headroom` below overflow. `time_limit` is in seconds. `options` are those of the backend,
    and their policy is where the search starts. The model is left as it was.
    """
    parsed = Options.parse(options)
    if not callable(model):
        raise TuneError(f"model must be a module or a function, not {type(model).__name__}.")
    for name, function in (("loss", loss), ("inputs", inputs)):
        if function is not None and not callable(function):
            raise TuneError(f"{name} must be a function, not {function!r}.")
    tolerance, weight = _number("tolerance", tolerance), 1.0
    if gradient_tolerance is not None:
        if loss is None:
            raise TuneError("gradient_tolerance needs loss=, the function to differentiate.")
        if not (_number("gradient_tolerance", gradient_tolerance) and tolerance):
            raise TuneError("With gradient_tolerance, both tolerances must be above 0.")
        weight = tolerance / gradient_tolerance
    headroom, most = _number("headroom", headroom, 1), int(_number("max_batches", max_batches, 1))
    limit = math.inf if time_limit in (None, math.inf) else _number("time_limit", time_limit)
    if compat.autocast_depth() or any(map(torch.is_autocast_enabled, compat.autocast_devices())):
        raise TuneError(
            "tune is called inside torch.autocast, so there is no float32 reference. Call it "
            "outside, and pass dtype= for the 16-bit type."
        )
    objective = Objective(metrics.parse(metric), loss, weight, inputs)
    clock = _Clock(limit)

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.callback(State().restore)  # a DataLoader draws random numbers too
        taken = workload.take(batches, most)
        state = State(compat.uncompiled(model), taken)
        stack.callback(state.restore)
        work, graphs = Workload(taken, objective, state), Graphs(model, parsed, state)
        stack.enter_context(graphs.open())
        bar = stack.enter_context(tqdm(total=1, bar_format=_BAR, disable=not progress))
        session = _Session(model, work, graphs, objective.metric, options, parsed, bar, clock)
        session.begin(tolerance, headroom)
        session.finish(confirm)
        return session.result()


def _number(name: str, value: Any, least: float = 0) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TuneError(f"{name} must be a number, not {value!r}.")
    if not least <= float(value) < math.inf:
        raise TuneError(f"{name} must be finite and at least {least}, not {value!r}.")
    return float(value)


def _warn(message: str) -> None:
    warnings.warn(f"amp_fx: {message}", AmpFxWarning, stacklevel=4)


class _OutOfTime(Exception):
    pass


class _Clock:
    def __init__(self, limit: float) -> None:
        self._start, self._limit = time.monotonic(), limit
        self.share = math.inf  # of the limit, what the present stage may reach

    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def check(self) -> None:
        if self.share < math.inf and self.elapsed() >= self.share * self._limit:
            raise _OutOfTime


class _Session:
    def __init__(
        self,
        model: Any,
        work: Workload,
        graphs: Graphs,
        metric: metrics.Metric,
        given: Mapping[str, Any],
        options: Options,
        bar: Any,
        clock: _Clock,
    ) -> None:
        self._model, self._work, self._graphs, self._metric = model, work, graphs, metric
        self._given, self._options, self._bar, self._clock = given, options, bar, clock
        self._everything = range(len(work.batches))
        self._overflows: dict[Unit, tuple[float, str]] = {}
        self._confirmed: tuple[Trial, float] | None = None
        self._stopped: str | None = None

    def begin(self, tolerance: float, headroom: float) -> None:
        """The reference, then float32 through the rewrite, which is the answer of last resort."""
        self._tolerance, self._traced = tolerance, self._graphs.as_traced()
        self._announce("reference", len(self._everything))
        for index in self._everything:
            self._work.reference(self._traced, index)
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
        exact, ranges = least | dict.fromkeys(low, Role.FP32), Ranges(low)
        program = self._graphs.under(self._writer.policy(exact), ranges.observe)
        self._zeros: list[Score] = []
        try:
            for index in self._everything:
                self._zeros += self._scores(program, [index], "ranges")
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
        self._search.run(self._zeros, has_stand_in=self._metric.smooth is not None)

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

    def _scores(self, program: Program, indices: Sequence[int], stage: str) -> list[Score]:
        self._announce(stage, len(indices))
        scores = []
        for index in indices:
            self._clock.check()
            want = self._work.reference(self._traced, index)
            scores.append(self._work.score(program, index, want))
            self._bar.update()
        return scores

    def _measure(self, roles: Roles, indices: Sequence[int] | None, stage: str) -> list[Score]:
        best = self._search.best
        text = f"best: {units.low_share(best.roles):.0%} lowered at {best.error:.1e}"
        self._bar.set_postfix_str(text, refresh=False)
        program = self._graphs.under(self._writer.policy(roles))
        return self._scores(program, indices or self._everything, stage)

    def _confirm(self) -> None:
        """Where the real backend errs more than the search saw, search for that much less."""
        search = self._search
        for attempt in range(_MOST_CONFIRMATIONS + 1):
            best = search.best
            with compiled(self._model, self._real_backend(best.roles)) as program:
                error = max(self._scores(program, self._everything, "confirm")).error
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
        if self._work.state.is_random and self._options.inner == "inductor":
            options["fallback_random"] = True  # draw the numbers that the reference drew
        real = Backend()

        def backend(gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            dropout.disarm(gm)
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
        """The trials that no other beats in both cost and error."""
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
            error, name = self._search.error_alone(others), formats.name_of(others[0].dtype)
            metric = self._metric.smooth if self._search.uses_stand_in else self._metric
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
