"""Measure one graph's error, and search for the float32 rules that bring it within a tolerance."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from amp_fx.observe import culprits
from amp_fx.observe.blame import FORWARD, Step
from amp_fx.observe.culprits import RuleWriter, Suspect
from amp_fx.observe.forward import Forward, NodeKey, Run, by_key
from amp_fx.observe.probes import End, Probes
from amp_fx.observe.reference import in_float32
from amp_fx.observe.replay import Variant
from amp_fx.observe.samples import Error
from amp_fx.observe.trial import Trial
from amp_fx.observe.verdict import Check, Raised, Verdict
from amp_fx.options import Options
from amp_fx.passes.plan import Plan
from amp_fx.policy import Role, Rule, formats

Errors = dict[int | str, float]  # by output

_HEADROOM = 8  # a float16 value within this factor of overflow counts as overflowing
_MARGIN = 0.98  # a repair aims a little under the tolerance, since it measures a sample
_MAX_ROUNDS = 8
_MAX_RULES_PRUNED = 8
_SHARE_OF_A_ROUND = 0.9  # of the squared error. Smaller shares are too rough an estimate.
_FEW_SUSPECTS, _SHARE_TO_HALVE = 3, 0.75
_MIN_JUMP, _MAX_JUMP = 3, 6


def default_tolerance(plan: Plan) -> float:
    """Return the tolerance of the plan's coarsest format: 16 bits, int8 or fp8."""
    storage = {decision.format.dtype for decision in plan.walk() if decision.format}
    return max((0.4 if dtype.is_floating_point else 0.2 for dtype in storage), default=0.05)


def errors(got: Run, want: Run, is_strict: bool) -> Errors:
    """Return the error of each output, unless its reference is all zeros or holds a NaN."""
    found = {}
    for name, sample in got.outputs.items():
        reference = want.outputs.get(name)
        if reference and reference.shape == sample.shape and not reference.has_nan:
            error, scale = Error.between(sample, reference), want.scales.get(name)
            if error.is_broken or reference.largest:
                is_scaled = scale and not (is_strict or error.is_broken)
                found[name] = min(error.size, error.absolute / scale) if is_scaled else error.size  # type: ignore[operator]
    return found


def near_overflow(run: Run, plan: Plan) -> Iterator[tuple[NodeKey, str]]:
    """Yield the matmuls whose float16 values leave too little room for other inputs, and why."""
    decisions = dict(by_key(plan)) if run.largest else {}
    for (key, kind), size in run.largest.items():
        if decision := decisions.get(key):
            dtype = decision.result if kind == "its result" else decision.dtype
            if (
                dtype
                and formats.has_fp16_range(dtype)
                and size * _HEADROOM > torch.finfo(dtype).max
            ):
                how = "overflows" if size > torch.finfo(dtype).max else "nearly overflows"
                yield key, f"{kind} {how} in {formats.name_of(dtype)}"


@dataclasses.dataclass
class _Attempt:
    """One run with probes, under the rules of `raised`."""

    raised: list[Raised]
    plan: Plan
    errors: Errors
    probes: Probes
    ends: dict[int | str, End]


class Search:
    """Finds the rules for a graph whose first measurement failed.

    With the default tolerance, an error that grows from no op in particular is left alone.
    """

    def __init__(self, forward: Forward, options: Options, plan: Plan) -> None:
        self._forward, self._options, self._graph = forward, options, forward.graph
        self._is_strict = options.tolerance is not None
        self._tolerance = options.tolerance or default_tolerance(plan)
        self._ordinary = default_tolerance(plan) / 10  # the error of a healthy layer
        self._floor: Errors = {}
        self._has_floor = False
        self._probes = Probes(None, lambda tensor: "")
        gm, _ = Variant.planned(in_float32(options), self._probes.insert).graph_for(self._graph)
        self._reference = forward.run(gm, None, self._probes)
        self._probes.remove()
        self._first = self._attempt([])
        self._writer = RuleWriter(Trial(self._first.probes), "the first call's check")

    def run(self) -> Check:
        first = best = self._first
        if overflows := self._raise(self._overflows(), []):
            best = self._attempt(overflows)
        if _worst(best.errors) > self._tolerance:
            best = self._rounds(best)
        raised, after = best.raised, best.errors
        if _worst(after) > self._tolerance and self._insists(best) and self._failing(after):
            everything = Raised(Rule(Role.FP32), "", "", "", "no narrower rule is enough")
            raised, after = [everything], self._floor
        elif not self._failing(after):
            raised, after = self._pruned(raised, after, overflows)
        has_halved = any(
            error > self._tolerance and after.get(name, error) < error / 2
            for name, error in first.errors.items()
        )
        if not (self._is_strict or overflows or has_halved):
            raised, after = [], first.errors
        verdict, reason = Verdict.REPAIRED if raised else Verdict.PASSED, ""
        if _worst(after) > self._tolerance:
            verdict, reason = Verdict.UNREPAIRED, self._why_unrepaired()
        figures = self._tolerance, _worst(first.errors), _worst(after)
        return Check(verdict, reason, *figures, tuple(raised))

    def _why_unrepaired(self) -> str:
        if (floor := _worst(self._floor)) <= self._tolerance:
            return "the error comes from no op in particular"
        left = f"{floor:.2g}" if floor < math.inf else "not finite"
        return (
            f"with every op that amp_fx may change in float32, the error is still {left}, from "
            "16-bit outputs, the program's own casts or the policy's own rules"
        )

    # ------------------------------------------------------------ measuring

    def _variant(self, raised: Sequence[Raised], probes: Probes | None = None) -> Variant:
        options = self._options.with_first(dict.fromkeys(each.rule for each in raised))
        return Variant.planned(options, probes.insert if probes else None)

    def _errors(self, raised: Sequence[Raised]) -> Errors:
        gm, _ = self._variant(raised).graph_for(self._graph)
        return errors(self._forward.run(gm, self._reference), self._reference, self._is_strict)

    def _attempt(self, raised: list[Raised]) -> _Attempt:
        probes = Probes(self._probes, lambda tensor: "")
        gm, plan = self._variant(raised, probes).graph_for(self._graph)
        run = self._forward.run(gm, self._reference, probes)
        probes.remove()
        found, want = errors(run, self._reference, self._is_strict), self._reference.outputs
        ends = {
            name: End(self._forward.steps[name], FORWARD, got, Error.between(got, want[name]))
            for name, got in run.outputs.items()
            if name in found
        }
        return _Attempt(raised, plan, found, probes, ends)

    def _goal(self, name: int | str) -> float:
        floor = self._floor.get(name, 0.0)
        return max(_MARGIN * self._tolerance, floor if floor <= self._tolerance else 1.25 * floor)

    def _failing(self, found: Errors) -> Errors:
        """Return the errors that are too large, and that float32 rules can lower."""
        return {name: error for name, error in found.items() if error > self._goal(name)}

    # ------------------------------------------------------------ searching

    def _rounds(self, best: _Attempt) -> _Attempt:
        for _ in range(_MAX_ROUNDS):
            insists = self._insists(best)
            if not (failing := self._failing(best.errors)):
                break
            best.probes.ends = [best.ends[name] for name in failing]
            suspects = culprits.suspects_of(Trial(best.probes))
            goal = self._goal(max(failing, key=failing.__getitem__))
            wanted = min(1 - (goal / _worst(failing)) ** 2, _SHARE_OF_A_ROUND)
            chosen = _leading(suspects, wanted if insists else _SHARE_TO_HALVE)
            if not insists and (len(chosen) > _FEW_SUSPECTS or _share(chosen) < _SHARE_TO_HALVE):
                break
            if not (
                new := self._raise(chosen, best.raised) or self._raise(suspects[:8], best.raised)
            ):
                break
            attempt = self._attempt([*best.raised, *new])
            left = max(attempt.errors.get(name, math.inf) for name in failing)
            if not insists and left >= _worst(failing) / 2:
                break
            best = attempt
        return best

    def _insists(self, attempt: _Attempt) -> bool:
        """Whether the error must go, however many rules that takes. If so, measure the floor."""
        ends = (attempt.ends[name] for name in self._failing(attempt.errors))
        if not (self._is_strict or any(map(self._is_ruined, ends))):
            return False
        if not self._has_floor:
            self._floor = self._errors([Raised(Rule(Role.FP32), "", "", "", "")])
            self._has_floor = True
        return True

    def _is_ruined(self, end: End) -> bool:
        """Whether an output is not finite, or one op has magnified much of its error.

        A cancellation does that. In a network that is merely deep, each layer adds a little.
        """
        growth = math.sqrt(end.error.size / self._ordinary)
        jump = min(max(growth, _MIN_JUMP), _MAX_JUMP)
        sizes = [end.error.size, end.error.relative, *_lineage(end.step)]
        sizes = [*itertools.takewhile(lambda size: size > self._ordinary, sizes), self._ordinary]
        pairs = itertools.pairwise(sizes)
        return end.error.is_broken or any(later >= jump * earlier for later, earlier in pairs)

    def _pruned(
        self, raised: list[Raised], after: Errors, needed: Sequence[Raised]
    ) -> tuple[list[Raised], Errors]:
        """Drop each rule that the tolerance does not need, and that does not halve the error."""
        rules = [*dict.fromkeys(each.rule for each in raised if each not in needed)]
        for rule in reversed(rules) if 1 < len(rules) <= _MAX_RULES_PRUNED else ():
            if fewer := [each for each in raised if each.rule != rule]:
                without = self._errors(fewer)
                is_minor = self._is_strict or _worst(without) < 2 * _worst(after)
                if is_minor and not self._failing(without):
                    raised, after = fewer, without
        return raised, after

    def _overflows(self) -> list[Suspect]:
        decisions = dict(by_key(self._first.plan))
        found = dict(near_overflow(self._reference, self._first.plan))
        return [
            Suspect(
                decisions[key], decisions[key], self._graph, key[0], FORWARD, cause, 0, 0, False
            )
            for key, cause in found.items()
        ]

    def _raise(self, suspects: Sequence[Suspect], known: Sequence[Raised]) -> list[Raised]:
        """Give each suspect a new rule, a wider one if it has had one, unless a user's decides."""
        tried, raised = {each.rule for each in known}, {}
        for suspect in suspects:
            decision = suspect.decision
            if decision.decider in self._options.policy.rules or not decision.op:
                continue
            anywhere = dataclasses.replace(decision, module="")
            rules = (
                self._writer.most_specific(dataclasses.replace(suspect, **change))  # type: ignore[arg-type]
                for change in ({}, {"is_shared": True}, {"decision": anywhere})
            )
            holds = self._graph.caller.modules.matches_all
            if rule := next(
                (r for r in rules if r not in tried and holds(r, decision.module)), None
            ):
                where = decision.module, decision.op, decision.source
                raised[suspect.identity] = Raised(rule, *where, suspect.cause)
        return list(raised.values())


def _worst(found: Errors) -> float:
    return max(found.values(), default=0.0)


def _share(suspects: Sequence[Suspect]) -> float:
    return sum(suspect.share for suspect in suspects)


def _leading(suspects: Sequence[Suspect], share: float) -> list[Suspect]:
    """Return the fewest suspects that together cause `share` of the squared error."""
    totals = itertools.accumulate((suspect.share for suspect in suspects), initial=0.0)
    return [suspect for suspect, total in zip(suspects, totals, strict=False) if total < share]


def _lineage(step: Step | None) -> Iterator[float]:
    """Yield the relative errors of the values that lead to a step, each by its worst input."""
    while step is not None and step.sources:
        is_sum = step.place is not None and step.place.is_sum
        measured = {s: s.errors[FORWARD] for s in step.sources if FORWARD in s.errors}
        sizes = {s: e.absolute if is_sum else e.relative for s, e in measured.items()}
        unmeasured = [s for s in step.sources if s not in measured and s.sources]
        if unmeasured and not any(sizes.values()):
            step = unmeasured[0]
        elif step := max(sizes, key=sizes.__getitem__, default=None):
            yield measured[step].relative
