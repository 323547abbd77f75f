"""The `low_inputs` role: 16-bit operands with a float32 result."""

from torch import fx

from amp_fx.passes.context import Context
from amp_fx.passes.identify import Steps
from amp_fx.passes.plan import Plan


def lower(gm: fx.GraphModule, steps: Steps, plan: Plan, context: Context) -> Plan:
    return plan
