"""Find the ops that cause a run's error, and the float32 rules that repair them.

One run names a suspect. A run with its rule then measures what that repairs, and shows the next
suspect, which the first may have hidden.
"""

import dataclasses
import math

from amp_fx.observe.repair_rules import RuleWriter
from amp_fx.observe.suspects import Suspect, in_one_module, suspects_of
from amp_fx.observe.trial import Trial, Trials
from amp_fx.policy import Rule

MOST_TRIALS = 4
_ORDINARY = 1e-2  # the error of a few layers in bfloat16, which calls for no further run
_STANDS_OUT, _WORTH_LISTING = 0.2, 0.02  # shares of the squared error


@dataclasses.dataclass
class Repair:
    """A float32 rule, and the culprits that it reaches."""

    members: list[Suspect]
    rule: Rule
    before: float  # the error with the rules that were tried before it
    after: float | None = None  # the error with this rule too, if it was tried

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
        is_joint = last and (not last.has_helped or in_one_module([*last.members, top]))
        if last and is_joint and (rule := rules.covering([*last.members, top])):
            last.members.append(top)
            last.rule = rule
        else:
            repairs.append(last := Repair([top], rules.most_specific(top), trial.error))
        trial = trials.run([repair.rule for repair in repairs])
        last.after, suspects = trial.error, suspects_of(trial)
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
