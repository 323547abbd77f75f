"""The ops that make a run's error, each with a rule that repairs it.

Blame names a suspect from one run. A run with its rule then measures what that repairs, and brings
out the next suspect, which the first may have hidden.
"""

import collections
import dataclasses
import glob
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import torch

from amp_fx.observe.blame import BACKWARD, Step
from amp_fx.observe.trial import Trial
from amp_fx.passes.graph import stack
from amp_fx.passes.plan import Decision
from amp_fx.policy import Role, Rule, formats
from amp_fx.policy.tables import LOW_ROLES
from amp_fx.report.data import Culprit

MOST_TRIALS = 4
_MOST_LISTED = 8
_ORDINARY = 1e-2  # the error of a few layers in bfloat16, which calls for no further run
_STANDS_OUT, _WORTH_LISTING = 0.2, 0.02  # shares of the squared error
_LITTLE = 1 / 3  # of the matrix work, which a rule may reach beside its culprits


@dataclasses.dataclass(frozen=True)
class _Suspect:
    decision: Decision  # with the module's name in this call
    lowered_by: Decision  # the same, unless it only follows the dtype of that node
    owner: Any
    path: str
    phase: str
    cause: str
    share: float
    error: float
    is_shared: bool

    @property
    def identity(self) -> tuple[object, ...]:
        return self.decision.module, self.decision.op, self.decision.source


@dataclasses.dataclass
class _Group:
    """Suspects that one rule repairs."""

    members: list[_Suspect]
    rule: Rule
    before: float
    after: float | None = None  # measured with this rule and those before it

    @property
    def has_helped(self) -> bool:
        return self.after is not None and self.after < self.before / 2


def find(
    planned: Trial, run: Callable[[Sequence[Rule]], Trial], graph_names: Mapping[Any, str]
) -> tuple[Culprit, ...]:
    """`run` runs the model again, with more rules."""
    rules = _Rules(planned)
    groups: list[_Group] = []
    trial, suspects = planned, _suspects(planned)
    for _ in range(MOST_TRIALS):
        known = {member.identity for group in groups for member in group.members}
        suspects = [suspect for suspect in suspects if suspect.identity not in known]
        if not suspects:
            break
        top, last = suspects[0], groups[-1] if groups else None
        if last and (trial.error < _ORDINARY or top.share < _STANDS_OUT):
            break
        is_joint = last and (not last.has_helped or _in_one_module([*last.members, top]))
        if last and is_joint and (rule := rules.covering([*last.members, top])):
            last.members.append(top)
            last.rule = rule
        else:
            groups.append(last := _Group([top], rules.narrowest(top), trial.error))
        trial = run([group.rule for group in groups])
        last.after, suspects = trial.error, _suspects(trial)
    groups += [
        _Group([suspect], rules.narrowest(suspect), trial.error)
        for suspect in suspects
        if suspect.share >= _WORTH_LISTING
        and all(suspect.identity != member.identity for g in groups for member in g.members)
    ]
    # A rule that left a finite error as it was had the wrong op, if a later one removed that error.
    if any(group.has_helped for group in groups):
        groups.sort(key=lambda g: not g.has_helped and math.isfinite(g.before))
    found = (_culprit(s, group, graph_names) for group in groups for s in group.members)
    return tuple(found)[:_MOST_LISTED]


def _culprit(suspect: _Suspect, group: _Group, graph_names: Mapping[Any, str]) -> Culprit:
    decision = suspect.decision
    return Culprit(
        module=decision.module,
        source=decision.source,
        rule=group.rule,
        op=decision.op or "",
        graph=graph_names.get(suspect.owner, "") + suspect.path,
        node=decision.name,
        phase=suspect.phase,
        cause=suspect.cause,
        error=suspect.error,
        remaining=group.after,
    )


def _suspects(trial: Trial) -> list[_Suspect]:
    """One for each op of a line of a module, however often it ran. The worst is first."""
    found: dict[object, list[_Suspect]] = collections.defaultdict(list)
    for (step, phase), share in trial.shares().items():
        assert step.place is not None
        decision, cause = _maker(step, phase)
        owner, path, _ = step.place.key
        is_shared = len(trial.probes.stats.get((step.place.key, phase), ())) > 1
        decision, lowered_by = (_named(trial, step, d) for d in (decision, step.place.lowered_by))
        suspect = _Suspect(decision, lowered_by, owner, path, phase, cause, share, 0.0, is_shared)
        found[suspect.identity].append(suspect)
    merged = []
    for parts in found.values():
        share, first = sum(part.share for part in parts), max(parts, key=lambda part: part.share)
        if share:
            error = math.sqrt(share) * trial.error
            merged.append(dataclasses.replace(first, share=share, error=error))
    return sorted(merged, key=lambda suspect: -suspect.share)


def _named(trial: Trial, step: Step, decision: Decision) -> Decision:
    return dataclasses.replace(decision, module=trial.module_of(step, decision.module))


def _maker(step: Step, phase: str) -> tuple[Decision, str]:
    """The node whose rule keeps a value in float32, and what happens to that value now."""
    at, error = step.place, step.errors[phase]
    assert at is not None
    is_lost = error.rounding > 4 * torch.finfo(torch.float16).eps and formats.has_fp16_range(
        error.dtype
    )
    subject = "an input" if at.is_cast else "its result"
    subject = "a gradient" if phase == BACKWARD else subject
    name = formats.name_of(error.dtype)
    if error.is_broken or is_lost:
        cause = f"{subject} {'overflows' if error.is_broken else 'underflows'} in {name}"
        return at.lowered_by if phase == BACKWARD else at.blamed, cause
    is_quantized = at.lowered_by.dtype in formats.QUANTIZED
    return (
        at.lowered_by,
        f"rounding to {formats.name_of(at.lowered_by.dtype) if is_quantized else name}",
    )


def _in_one_module(members: Sequence[_Suspect]) -> bool:
    return len({member.decision.module for member in members}) == 1


class _Rules:
    """Writes rules that reach given nodes, and few other lowered ones."""

    def __init__(self, trial: Trial) -> None:
        self._lowered = [
            _named(trial, step, at.blamed)
            for step in trial.probes.steps
            if (at := step.place) and at.key[2] == at.blamed.name and at.blamed.role in LOW_ROLES
        ]
        self._files = {_file(decision) for decision in self._lowered}

    def narrowest(self, suspect: _Suspect) -> Rule:
        return min(self._candidates([suspect]), key=lambda rule: self._beside(rule, [suspect]))

    def covering(self, members: Sequence[_Suspect]) -> Rule | None:
        """One rule for all. It is the first that reaches little else, since more may follow."""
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

    def _beside(self, rule: Rule, members: Sequence[_Suspect]) -> int:
        own = {member.identity for member in members}
        return sum(d.flops for d in self._reached(rule) if (d.module, d.op, d.source) not in own)

    def _candidates(self, members: Sequence[_Suspect]) -> Iterator[Rule]:
        """Those that outlive an edit of the file come first."""
        decisions = [member.decision for member in members]
        op = _common([decision.op for decision in decisions])
        line = self._place(_common([decision.source for decision in decisions]))
        file = self._place(_common([_file(decision) for decision in decisions]))
        names = [decision.module for decision in decisions]
        is_shared = any(member.is_shared for member in members)
        module = _for_all_blocks(names) if is_shared else _glob(names)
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
        reason = f"{members[0].cause}, which explain found to harm the results"
        for fields in matchers:
            yield Rule(Role.FP32, reason=reason, **fields)

    def _place(self, source: str | None) -> str | None:
        """The shortest end of a path that no other file has. Torch's own lines mean nothing."""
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
    """``layers.[25].up`` for names of one length, or else their closest common ancestor."""
    if len(set(map(len, names))) == 1:
        columns = ["".join(sorted(set(column))) for column in zip(*names, strict=True)]
        if all(len(column) == 1 or column.isalnum() for column in columns):
            return "".join(f"[{c}]" if len(c) > 1 else glob.escape(c) for c in columns) or None
    levels = zip(*(name.split(".") for name in names), strict=False)
    return glob.escape(".".join(itertools.takewhile(bool, map(_common, levels)))) or None


def _for_all_blocks(names: Sequence[str]) -> str | None:
    """A rule must hold for every module that shares a graph."""
    wide = [".".join("*" if p.isdigit() else glob.escape(p) for p in n.split(".")) for n in names]
    return _common(wide) if "*" in wide[0] else None
