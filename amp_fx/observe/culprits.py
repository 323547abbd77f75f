"""Find the ops that cause a run's error, and the float32 rules that repair them.

One run names a suspect. A run with its rule then measures what that repairs, and shows the next
suspect, which the first may have hidden.
"""

import collections
import dataclasses
import glob
import itertools
import math
import os
from collections.abc import Hashable, Iterator, Sequence
from pathlib import PurePath
from typing import Any

import torch

from amp_fx.observe.blame import BACKWARD, Step
from amp_fx.observe.trial import Trial, Trials
from amp_fx.passes.graph import stack
from amp_fx.passes.plan import Decision
from amp_fx.policy import Role, Rule, formats
from amp_fx.policy.tables import LOW_ROLES

MOST_TRIALS = 4
_ORDINARY = 1e-2  # the error of a few layers in bfloat16, which calls for no further run
_STANDS_OUT, _WORTH_LISTING = 0.2, 0.02  # shares of the squared error
_LITTLE = 1 / 3  # the share of the lowered FLOPs that a rule may reach beside its suspects


@dataclasses.dataclass(frozen=True)
class Suspect:
    """One op on one line of one module, however often it ran."""

    decision: Decision  # with the module's name in this call
    lowered_by: Decision  # the same, unless it only follows the dtype of that node
    graph: Hashable
    path: str  # of a subgraph in that graph
    phase: str
    cause: str
    share: float  # of the run's squared error
    error: float  # an estimate of what it alone adds
    is_shared: bool  # several modules run its graph

    @property
    def identity(self) -> tuple[object, ...]:
        return self.decision.module, self.decision.op, self.decision.source


def suspects_of(trial: Trial) -> list[Suspect]:
    """Return the suspects of a run, the worst first."""
    found: dict[object, list[Suspect]] = collections.defaultdict(list)
    for (step, phase), share in trial.shares().items():
        assert step.place is not None
        decision, cause = _cause(step, phase)
        owner, path, _ = step.place.key
        is_shared = len(trial.probes.stats.get((step.place.key, phase), ())) > 1
        decision, lowered_by = (_named(trial, step, d) for d in (decision, step.place.lowered_by))
        suspect = Suspect(decision, lowered_by, owner, path, phase, cause, share, 0.0, is_shared)
        found[suspect.identity].append(suspect)
    merged = []
    for parts in found.values():
        share, first = sum(part.share for part in parts), max(parts, key=lambda part: part.share)
        if share:
            error = math.sqrt(share) * trial.error
            merged.append(dataclasses.replace(first, share=share, error=error))
    return sorted(merged, key=lambda suspect: -suspect.share)


def _named(trial: Trial, step: Step, decision: Decision) -> Decision:
    """Return the decision under the name that its module has in `step`."""
    return dataclasses.replace(decision, module=trial.module_of(step, decision.module))


def _cause(step: Step, phase: str) -> tuple[Decision, str]:
    """Return the node whose rule would keep a value in float32, and what happens to it now."""
    at, error = step.place, step.errors[phase]
    assert at is not None
    is_lost = formats.has_fp16_range(error.dtype)
    is_lost = is_lost and error.rounding > 4 * torch.finfo(torch.float16).eps
    subject = "an input" if at.is_cast else "its result"
    subject = "a gradient" if phase == BACKWARD else subject
    is_inside = at.casts_inside and error.dtype not in formats.HALF
    name = formats.name_of(at.blamed.dtype if is_inside else error.dtype)
    if error.is_broken or is_lost:
        cause = f"{subject} {'overflows' if error.is_broken else 'underflows'} in {name}"
        return at.lowered_by if phase == BACKWARD else at.blamed, cause
    return at.lowered_by, f"rounding to {at.lowered_by.format or name}"


def _in_one_module(suspects: Sequence[Suspect]) -> bool:
    return len({suspect.decision.module for suspect in suspects}) == 1


@dataclasses.dataclass
class Repair:
    """A float32 rule, and the culprits that it reaches."""

    members: list[Suspect]
    rule: Rule
    before: float  # the error with the rules that were tried before it
    after: float | None = None  # the error with this rule too, if it was tried
    needs: tuple[Rule, ...] = ()  # the other rules of the run that gave `after`

    @property
    def has_helped(self) -> bool:
        return self.after is not None and self.after < self.before / 2


def find(trials: Trials, planned: Trial) -> list[Repair]:
    """Return the repairs for `planned`, a run of `trials` with no extra rule, the best first."""
    rules = RuleWriter(planned)
    repairs: list[Repair] = []
    trial, suspects = planned, suspects_of(planned)
    for _ in range(MOST_TRIALS):
        known = {member.identity for repair in repairs for member in repair.members}
        suspects = [suspect for suspect in suspects if suspect.identity not in known]
        if not suspects:
            break
        top, last = suspects[0], repairs[-1] if repairs else None
        if last and (trial.error < _ORDINARY or top.share < _STANDS_OUT):
            break
        is_joint = last and (not last.has_helped or _in_one_module([*last.members, top]))
        if last and is_joint and (rule := rules.covering([*last.members, top])):
            last.members.append(top)
            last.rule = rule
        else:
            repairs.append(last := Repair([top], rules.most_specific(top), trial.error))
        trial = trials.run([repair.rule for repair in repairs])
        last.after, suspects = trial.error, suspects_of(trial)
        last.needs = tuple(repair.rule for repair in repairs[:-1])
    repairs += [
        Repair([suspect], rules.most_specific(suspect), trial.error)
        for suspect in suspects
        if suspect.share >= _WORTH_LISTING
        and all(suspect.identity != member.identity for g in repairs for member in g.members)
    ]
    # A rule that left a finite error as it was had the wrong op, if a later one removed that error.
    if any(repair.has_helped for repair in repairs):
        repairs.sort(key=lambda g: not g.has_helped and math.isfinite(g.before))
    return repairs


class RuleWriter:
    """Writes float32 rules that reach given suspects, and little other lowered work."""

    def __init__(self, trial: Trial, finder: str = "explain") -> None:
        self._finder = finder
        self._lowered = [
            _named(trial, step, at.blamed)
            for step in trial.probes.steps
            if (at := step.place) and at.key[2] == at.blamed.name and at.blamed.role in LOW_ROLES
        ]
        self._files = {_file(decision) for decision in self._lowered}

    def most_specific(self, suspect: Suspect) -> Rule:
        return min(self._candidates([suspect]), key=lambda rule: self._beside(rule, [suspect]))

    def covering(self, members: Sequence[Suspect]) -> Rule | None:
        """Return the first rule that reaches all of `members` and little else, if there is one."""
        members = [dataclasses.replace(each, decision=each.lowered_by) for each in members]
        little = _LITTLE * sum(decision.flops for decision in self._lowered)
        modules = {member.decision.module for member in members}
        lines = {member.decision.source for member in members}
        for rule in self._candidates(members):
            others = [d for d in self._reached(rule) if d.module not in modules]
            if not others or (
                {d.source for d in others} == lines and self._beside(rule, members) <= little
            ):
                return rule
        return None

    def _reached(self, rule: Rule) -> list[Decision]:
        return [
            d
            for d in self._lowered
            if rule.op in (None, d.op)
            and rule.matches_name(d.module)
            and rule.matches_source(d.source)
        ]

    def _beside(self, rule: Rule, members: Sequence[Suspect]) -> int:
        own = {member.identity for member in members}
        return sum(d.flops for d in self._reached(rule) if (d.module, d.op, d.source) not in own)

    def _candidates(self, members: Sequence[Suspect]) -> Iterator[Rule]:
        """Yield rules that reach all of `members`. Those that survive an edit come first."""
        decisions = [member.decision for member in members]
        op = _common([decision.op for decision in decisions])
        line = self._place(_common([decision.source for decision in decisions]))
        file = self._place(_common([_file(decision) for decision in decisions]))
        names = [decision.module for decision in decisions]
        module = _glob(names)
        if any(member.is_shared for member in members):  # a rule must match all of a graph's users
            globs = [for_all_blocks(glob.escape(name)) for name in names]
            module = _common(globs) if "*" in globs[0] else None
        is_low = all(decision.role in LOW_ROLES for decision in decisions)
        matchers: list[dict[str, Any]] = []
        if op and line and not _in_one_module(members):  # one line of a repeated block
            matchers.append({"op": op, "source": line})
        if module and is_low:
            matchers.append({"module": module})
        if module or _in_one_module(members):
            for place in filter(None, (line, file)):
                matchers += [{"module": module, "op": each, "source": place} for each in (op, None)]
            matchers.append({"module": module, "op": op})
        reason = f"{members[0].cause}, which {self._finder} found to harm the results"
        for fields in matchers:
            yield Rule(Role.FP32, reason=reason, **fields)

    def _place(self, source: str | None) -> str | None:
        """Return the shortest unambiguous suffix of a source path, or None inside torch."""
        if not source or not stack.is_users(source):
            return None
        parts = PurePath(source).parts
        ends = ("/".join(parts[-count:]) for count in range(1, len(parts)))
        files = [file.replace(os.sep, "/") for file in self._files]
        is_clear = lambda end: sum(f.endswith(f"/{end.partition(':')[0]}") for f in files) < 2  # noqa: E731
        return next(filter(is_clear, ends), source.replace(os.sep, "/"))


def _file(decision: Decision) -> str:
    return decision.source.rpartition(":")[0]


def _common(values: Sequence[Any]) -> Any:
    return values[0] if len(set(values)) == 1 else None


def _glob(names: Sequence[str]) -> str | None:
    """Return ``layers.[25].up`` for names of one length, or else their closest common ancestor."""
    if len(set(map(len, names))) == 1:
        columns = ["".join(sorted(set(column))) for column in zip(*names, strict=True)]
        if all(len(column) == 1 or column.isalnum() for column in columns):
            return "".join(f"[{c}]" if len(c) > 1 else glob.escape(c) for c in columns) or None
    levels = zip(*(name.split(".") for name in names), strict=False)
    return glob.escape(".".join(itertools.takewhile(bool, map(_common, levels)))) or None


def for_all_blocks(module: str) -> str:
    """Return the glob for the same layer of every block."""
    return ".".join("*" if part.isdigit() else part for part in module.split("."))
