"""The choice of kernels on a GPU."""

from collections.abc import Collection

import torch
from torch import fx

from amp_fx.options import Options
from amp_fx.passes.context import Context
from amp_fx.passes.identify import Steps
from amp_fx.passes.plan import Plan
from amp_fx.passes.stages import Additions


def choose(gm: fx.GraphModule, steps: Steps, plan: Plan, context: Context) -> Plan:
    return plan


def additions(plan: Plan, options: Options, devices: Collection[torch.device]) -> Additions:
    return Additions()
