"""Write float32 rules that reach given suspects, and as little other lowered work as possible."""

import dataclasses
import glob
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

from amp_fx.observe.suspects import Suspect, in_one_module, named
from amp_fx.observe.trial import Trial
from amp_fx.passes.graph import stack
from amp_fx.passes.plan import Decision
from amp_fx.policy import Role, Rule
from amp_fx.policy.tables import LOW_ROLES

_LITTLE = 1 / 3  # the share of the lowered FLOPs that a rule may reach beside its suspects


class RuleWriter:
    """Writes rules for the suspects of one run."""

    def __init__(self, trial: Trial) -> None:
        self._lowered = [
            named(trial, step, at.blamed)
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
        is_shared = any(member.is_shared for member in members)
        module = _for_all_blocks(names) if is_shared else _glob(names)
        is_low = all(decision.role in LOW_ROLES for decision in decisions)
        matchers: list[dict[str, Any]] = []
        if op and line and not in_one_module(members):  # one line of a repeated block
            matchers.append({"op": op, "source": line})
        if module and is_low:
            matchers.append({"module": module})
        if module or in_one_module(members):
            for place in filter(None, (line, file)):
                matchers += [{"module": module, "op": each, "source": place} for each in (op, None)]
            matchers.append({"module": module, "op": op})
        reason = f"{members[0].cause}, which explain found to harm the results"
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


def _for_all_blocks(names: Sequence[str]) -> str | None:
    """Return a glob for every block, since a rule must match all the users of a shared graph."""
    globs = [".".join("*" if p.isdigit() else glob.escape(p) for p in n.split(".")) for n in names]
    return _common(globs) if "*" in globs[0] else None
