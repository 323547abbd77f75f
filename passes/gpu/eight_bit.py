"""Linear layers in fp8 and int8."""

import torch
from torch import fx

from amp_fx.passes.context import Context
from amp_fx.passes.graph.nodes import NodeInfo, NodeInfos
from amp_fx.passes.plan.decisions import Plan


def why_not(info: NodeInfo, dtype: torch.dtype, context: Context) -> str | None:
    return "amp_fx has no kernel for that on this device"


def lower(gm: fx.GraphModule, infos: NodeInfos, plan: Plan, context: Context) -> Plan:
    return plan
