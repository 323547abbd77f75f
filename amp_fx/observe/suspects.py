"""The ops to which one run attributes its error, with what happens to their values."""

import collections
import dataclasses
import math
from collections.abc import Hashable, Sequence

import torch

from amp_fx.observe.blame import BACKWARD, Step
from amp_fx.observe.trial import Trial
from amp_fx.passes.plan import Decision
from amp_fx.policy import formats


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
        decision, lowered_by = (named(trial, step, d) for d in (decision, step.place.lowered_by))
        suspect = Suspect(decision, lowered_by, owner, path, phase, cause, share, 0.0, is_shared)
        found[suspect.identity].append(suspect)
    merged = []
    for parts in found.values():
        share, first = sum(part.share for part in parts), max(parts, key=lambda part: part.share)
        if share:
            error = math.sqrt(share) * trial.error
            merged.append(dataclasses.replace(first, share=share, error=error))
    return sorted(merged, key=lambda suspect: -suspect.share)


def named(trial: Trial, step: Step, decision: Decision) -> Decision:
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


def in_one_module(suspects: Sequence[Suspect]) -> bool:
    return len({suspect.decision.module for suspect in suspects}) == 1
