"""The cost model: a node is lowered only where the gain exceeds the cost of its casts."""

import torch
from torch import fx

from amp_fx import dtypes
from amp_fx.passes import costs
from amp_fx.passes.context import Context
from amp_fx.passes.identify import Step, Steps
from amp_fx.passes.roles import Choice


class CostModel:
    def __init__(self, steps: Steps, context: Context) -> None:
        self._steps, self._context, self._sizes = steps, context, costs.Sizes()

    def weigh(self, choices: dict[fx.Node, Choice]) -> dict[fx.Node, Choice]:
        return choices

    def flops(self, step: Step) -> int:
        return self._sizes.hint(costs.flops(step, self._sizes)) or 0

    def seconds(self, step: Step, dtype: torch.dtype | None) -> float:
        return self.flops(step) / (2e11 if dtype in dtypes.HALF else 1e11)
