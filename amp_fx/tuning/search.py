"""Find the cheapest roles that meet the tolerance.

A block of units is probed by lowering it alone. Rounding errors are nearly independent, so the
blocks' errors, raised to a power, add up. That predicts the error of any choice of roles, and
trials of the most promising choices correct the prediction. Blocks start as the same layer of every
repeated module, and are halved where that could gain the most.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from amp_fx.observe.culprits import for_all_blocks
from amp_fx.policy import Role
from amp_fx.tuning import units
from amp_fx.tuning.units import Level, Roles, Unit
from amp_fx.tuning.workload import Score

_MOST_GROUPS = 24
_FEW_UNITS = 8  # up to this many are probed one by one
_SPLITS_IN_A_ROUND = 3
_MOST_ROUNDS = 5
_MOST_ROUNDS_WITHOUT_GAIN = 2
_MOST_TRIALS_IN_A_ROW = 6
_MARGIN = 0.95  # aim this far under the tolerance, because a prediction is rough
_WORTH_A_SPLIT = 0.02  # as a share of the cost of float32
_WORTH_A_TRIAL = 0.005

# The scores of these roles on these batches or, given None, on all. The text names the stage.
Measure = Callable[[Roles, Sequence[int] | None, str], list[Score]]


@dataclasses.dataclass(frozen=True)
class Trial:
    roles: Roles
    error: float  # on the worst batch
    batch: int
    cost: float


@dataclasses.dataclass(eq=False)
class _Block:
    units: list[Unit]
    alone: Score  # with only this block lowered
    kept: float | None = None  # the share of that error that is left at the middle level


class _Choice(NamedTuple):
    cost: float
    predicted: float
    levels: tuple[Role, ...]  # for each block


class Search:
    def __init__(self, exact: Trial, least: Roles, tolerance: float, measure: Measure) -> None:
        """`exact` is the trial of float32, and `least` has the cheapest role of each unit."""
        self.trials = [exact]
        self.tolerance = tolerance
        self._exact, self._least, self._measure = exact, least, measure
        self._span = exact.cost - units.cost(least)
        self._blocks: list[_Block] = []
        self._rounds = 0
        self._batch, self._zero = 0, Score(0.0, 0.0)  # what probes run on, and float32's score
        self.uses_proxy = False  # the metric moves in steps, so a smooth one ranks the blocks
        self._power = 2.0
        self._scale = 1.0  # a trial's error over the predicted one

    @property
    def best(self) -> Trial:
        passing = [trial for trial in self.trials if trial.error <= self.tolerance]
        return min(passing, key=lambda trial: (trial.cost, trial.error), default=self._exact)

    def run(self, zeros: Sequence[Score], has_proxy: bool) -> None:
        """`zeros` are float32's scores. After `tolerance` is lowered, another call goes on."""
        start = self._try(self._least, "default")
        if start.error <= self.tolerance or not self._span:
            return
        if not self._blocks:
            self._batch, self._zero = start.batch, zeros[start.batch]
            self._blocks = [self._probed(group, "groups") for group in self._groups()]
            self._calibrate(start, has_proxy)
        self._probe_middle_level()
        self._settle("groups")
        without_gain = 0
        while self._rounds < _MOST_ROUNDS and without_gain < _MOST_ROUNDS_WITHOUT_GAIN:
            best, self._rounds = self.best, self._rounds + 1
            splits = sum(self._split() for _ in range(_SPLITS_IN_A_ROUND))
            if not splits:
                break
            self._settle("nodes")
            without_gain = without_gain + 1 if self.best is best else 0

    def fill_curve(self) -> None:
        """Try a few choices where the trials so far leave a large gap."""
        front = self._frontier() if self._blocks else []
        for share in (0.25, 0.5, 0.75) if front else ():
            choice = min(front, key=lambda choice: abs(choice.cost - share * self._span))
            roles = self._roles(choice)
            if all(abs(t.cost - units.cost(roles)) > self._span / 8 for t in self.trials):
                self._try(roles, "curve")

    def error_alone(self, chosen: Sequence[Unit]) -> float | None:
        """Estimate the error that these units give when nothing else is lowered."""
        shares = [
            (self._weight(block), sum(unit in chosen for unit in block.units) / len(block.units))
            for block in self._blocks
        ]
        total = sum(weight * share for weight, share in shares if share)
        return total ** (1 / self._power) if shares else None

    # ------------------------------------------------------------ measuring

    def _try(self, roles: Roles, stage: str) -> Trial:
        if known := next((trial for trial in self.trials if trial.roles == roles), None):
            return known
        self.trials.append(trial := trial_of(roles, self._measure(roles, None, stage)))
        return trial

    def _alone(self, group: list[Unit], level: Role, stage: str) -> Score:
        roles = {**self._exact.roles, **{unit: self._role(unit, level) for unit in group}}
        (score,) = self._measure(roles, [self._batch], stage)
        return Score(*(max(a - b, 0.0) for a, b in zip(score, self._zero, strict=True)))

    def _probed(self, group: list[Unit], stage: str, kept: float | None = None) -> _Block:
        return _Block(group, self._alone(group, Role.LOW, stage), kept)

    def _probe_middle_level(self) -> None:
        for block in self._blocks:
            offered = any(
                self._role(unit, Role.LOW_INPUTS) is not Role.FP32 for unit in block.units
            )
            matters = self._weight(block) * self._scale > self._goal() / (2 * len(self._blocks))
            if block.kept is None and offered and matters and self._cost(block, Role.LOW_INPUTS):
                middle = _Block(block.units, self._alone(block.units, Role.LOW_INPUTS, "groups"))
                weight = self._weight(block)
                block.kept = min(self._weight(middle) / weight, 1.0) if weight < math.inf else 1.0

    def _groups(self) -> list[list[Unit]]:
        free = [unit for unit, role in self._least.items() if unit.is_low and role is not Role.FP32]
        if len(free) <= _FEW_UNITS:
            return [[unit] for unit in free]
        alike: dict[tuple[str, str], list[Unit]] = defaultdict(list)
        for unit in free:
            alike[for_all_blocks(unit.module), unit.op].append(unit)
        groups = list(alike.values())
        while len(groups) > _MOST_GROUPS:  # join the cheapest neighbours
            costs = [sum(unit.cost[Role.FP32] for unit in group) for group in groups]
            at = min(range(len(groups) - 1), key=lambda n: costs[n] + costs[n + 1])
            groups[at : at + 2] = [groups[at] + groups[at + 1]]
        return groups

    # ------------------------------------------------------------ predicting

    def _role(self, unit: Unit, level: Role) -> Level:
        if level is Role.LOW or self._least[unit] is Role.FP32:
            return self._least[unit]
        wanted = unit.middle if level is Role.LOW_INPUTS else level
        return wanted if wanted in unit.cost else Role.FP32

    def _roles(self, choice: _Choice) -> Roles:
        pairs = zip(self._blocks, choice.levels, strict=True)
        return {**self._least, **{u: self._role(u, level) for b, level in pairs for u in b.units}}

    def _cost(self, block: _Block, level: Role) -> float:
        return sum(u.cost[self._role(u, level)] - u.cost[self._least[u]] for u in block.units)

    def _weight(self, block: _Block) -> float:
        return self._raised(block.alone.smooth if self.uses_proxy else block.alone.error)

    def _raised(self, error: float) -> float:
        return max(error, 0.0) ** self._power if error < 1e100 else math.inf

    def _goal(self) -> float:
        return self._raised(_MARGIN * (self.tolerance - self._exact.error))

    def _calibrate(self, start: Trial, has_proxy: bool) -> None:
        """Choose the power in which errors add: 2 for a metric such as L2, 1 for one such as KL."""
        unmoved = sum(block.alone.error == 0 for block in self._blocks)
        self.uses_proxy = has_proxy and unmoved > 0
        misfits = {}
        for power in (2.0, 1.0):
            self._power = power
            self._rescale(start, sum(map(self._weight, self._blocks)))
            misfits[power] = abs(math.log(self._scale)) / power
        self._power = 2.0 if self.uses_proxy else min(misfits, key=misfits.__getitem__)
        self._rescale(start, sum(map(self._weight, self._blocks)))

    def _rescale(self, trial: Trial, predicted: float) -> None:
        measured = self._raised(trial.error - self._exact.error)
        if 0 < predicted < math.inf and 0 < measured < math.inf:
            self._scale = measured / predicted

    def _frontier(self) -> list[_Choice]:
        """Return the Pareto front of cost and predicted error, the cheapest choice first."""
        front, grain = [_Choice(0.0, 0.0, ())], self._span / 1000
        for block in self._blocks:
            weight = self._weight(block)
            left = {Role.LOW: weight, Role.FP32: 0.0}
            if block.kept is not None:
                left[Role.LOW_INPUTS] = weight * block.kept
            options = [(lv, self._cost(block, lv), e) for lv, e in left.items() if e < math.inf]
            grown = sorted(
                _Choice(c.cost + cost, c.predicted + error, (*c.levels, level))
                for c in front
                for level, cost, error in options
            )
            front = grown[:1]
            for choice in grown[1:]:
                if choice.predicted < front[-1].predicted:
                    if len(front) > 1 and choice.cost - front[-2].cost < grain:
                        front.pop()
                    front.append(choice)
        return front

    def _settle(self, stage: str) -> None:
        """Try the cheapest choice that is predicted to pass, until the trials agree."""
        front, low, aim = self._frontier(), 0, 1.0
        for _ in range(_MOST_TRIALS_IN_A_ROW):
            highest_cost = self.best.cost - units.cost(self._least) - _WORTH_A_TRIAL * self._span
            open_ = [n for n in range(low, len(front)) if front[n].cost < highest_cost]
            goal = self._goal() * aim / self._scale
            index = next((n for n in open_ if front[n].predicted <= goal), None)
            if open_ and self.uses_proxy:  # the proxy metric gives an order, but no prediction
                index = open_[len(open_) // 2]
            if index is None:
                return
            trial = self._try(self._roles(front[index]), stage)
            self._rescale(trial, front[index].predicted)
            if trial.error > self.tolerance:
                low, aim = index + 1, aim * _MARGIN
            if trial.error == math.inf and goal:  # no probe foresaw it, so take a long step
                aim *= min(front[index].predicted / goal, 1.0) / 4

    def _split(self) -> bool:
        """Halve the block that promises the most, if any promises enough."""
        weights = {block: self._weight(block) for block in self._blocks}
        costs = {block: self._cost(block, Role.FP32) for block in self._blocks}
        # The price of error, in cost, is that of the first block for which the budget has no room.
        room, price = self._goal() / self._scale, 0.0
        for block in sorted(self._blocks, key=lambda block: weights[block] / costs[block]):
            room -= weights[block]
            if room < 0:
                price = costs[block] / weights[block]
                break

        def promise(block: _Block) -> float:
            if len(block.units) == 1:
                return 0.0
            if weights[block] == math.inf:
                return costs[block]
            # The further a block is from the margin, the less likely is a half of it to cross it.
            ratio = weights[block] * price / costs[block]
            return costs[block] * (ratio if ratio < 1 else ratio**-0.25)

        block = max(self._blocks, key=promise)
        hopeless = min(weights.values()) * self._scale > 1e4 * self._goal()
        if promise(block) < _WORTH_A_SPLIT * self._span or (hopeless and not self.uses_proxy):
            return False
        middle, at = len(block.units) // 2, self._blocks.index(block)
        halves = (block.units[:middle], block.units[middle:])
        kept = block.kept if weights[block] < math.inf else None
        self._blocks[at : at + 1] = [self._probed(half, "nodes", kept) for half in halves]
        self._probe_middle_level()
        return True


def trial_of(roles: Roles, scores: Sequence[Score]) -> Trial:
    worst = max(range(len(scores)), key=scores.__getitem__)
    return Trial(roles, scores[worst].error, worst, units.cost(roles))
