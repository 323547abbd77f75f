"""Attribute the error of a run's results to the nodes whose rounding caused it.

Rounding errors are independent, so their squares add. A step keeps the part of its error that its
own rounding explains. The rest goes to its inputs, however much the step magnified it.
"""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from amp_fx.observe.places import Place
from amp_fx.observe.samples import Error
from amp_fx.policy import ops

FORWARD, BACKWARD = "forward", "backward"
_HARMED = 0.1  # a smaller error owes nothing to an infinite input, which was only a mask


@dataclasses.dataclass(eq=False)
class Step:
    """One call of one node or, if it has no place, of an op outside the graphs."""

    place: Place | None
    sources: list["Step"]
    caller: str = ""  # the module that ran its graph
    call: int = 0
    errors: dict[str, Error] = dataclasses.field(default_factory=dict)  # by phase, if measured

    def add(self, phase: str, error: Error) -> None:
        """Record an error. Of several backward passes, the worst one counts."""
        self.errors[phase] = max(error, self.errors.get(phase, error), key=lambda e: e.size)


Value = tuple[Step, str]  # a step's result or its gradient


def shares(steps: Sequence[Step], ends: Iterable[tuple[Value, float]]) -> dict[Value, float]:
    """Split the weights of `ends` among the values that caused them. `steps` are in run order."""
    readers = collections.defaultdict(list)
    for step in steps:
        for source in step.sources:
            readers[source].append(step)
    causes = {(step, FORWARD): [(s, FORWARD) for s in step.sources] for step in steps}
    for step in reversed(steps):
        causes[step, BACKWARD] = [v for reader in readers[step] for v in _behind(step, reader)]
    errors: dict[Value, Error] = {}
    for (step, phase), given in causes.items():
        inherited = max((errors[v] for v in given), key=lambda e: e.size, default=Error())
        passed_on = dataclasses.replace(inherited, rounding=0.0, overflows=False)
        errors[step, phase] = step.errors.get(phase, passed_on)

    owed: dict[Value, float] = collections.defaultdict(float)
    for value, weight in ends:
        owed[value] += weight
    made: dict[Value, float] = {}
    unexplained = 0.0  # as after a write through a view: it goes to the last value with an error
    for value in reversed(causes):
        if errors[value].size:
            owed[value], unexplained = owed[value] + unexplained, 0.0
        if not owed[value]:
            continue
        weights = _weights(value, causes[value], errors)
        own = _own_share(value, errors[value], [errors[cause] for cause in weights])
        if own:
            made[value] = owed[value] * own
        total = sum(weights.values())
        for cause, weight in weights.items():
            owed[cause] += owed[value] * (1 - own) * weight / total
        unexplained += 0.0 if weights else owed[value] * (1 - own)
    return made


def _behind(step: Step, reader: Step) -> Iterator[Value]:
    """Yield the values from which `reader` computes the gradient that it passes to `step`."""
    yield reader, BACKWARD
    at = reader.place
    if at is None or not (at.is_sum or at.is_cast or at.is_input or at.op in ops.ANY_VIEW):
        is_matmul = at is not None and at.op in ops.MATRIX - ops.ATTENTION
        yield from ((s, FORWARD) for s in reader.sources if s is not step or not is_matmul)


def _weights(value: Value, causes: list[Value], errors: dict[Value, Error]) -> dict[Value, float]:
    step, phase = value
    broken = [cause for cause in causes if errors[cause].is_broken]
    if broken and errors[value].size > _HARMED:
        return {min(broken, key=lambda cause: cause[1] == BACKWARD): 1.0}
    is_sum = phase == FORWARD and step.place is not None and step.place.is_sum
    sizes = {c: errors[c].absolute if is_sum else errors[c].relative for c in causes}
    return {cause: size * size for cause, size in sizes.items() if size * size}


def _own_share(value: Value, error: Error, given: list[Error]) -> float:
    at, phase = value[0].place, value[1]
    if at is None or at.is_input or (at.is_exact and phase == FORWARD):
        return 0.0
    if error.size > _HARMED and any(each.is_broken for each in given):
        return 0.0
    if error.is_broken or not error.relative:
        is_own = not given or (at.casts_inside and phase == FORWARD)
        return float(error.overflows or (error.is_broken and is_own))
    own = (error.rounding / error.relative) ** 2
    if at.casts_inside:
        inherited = max((each.relative for each in given), default=0.0)
        own = max(own, 1 - (inherited / error.relative) ** 2)
    return min(own, 1.0) if given else float(own > 0)
