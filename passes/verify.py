"""Check a rewritten graph against its plan, before anything compiles it."""

import torch
from torch import fx

from amp_fx.errors import AmpFxError
from amp_fx.passes.identify import Steps
from amp_fx.passes.plan import Plan
from amp_fx.policy import Role, ops


def verify(gm: fx.GraphModule, steps: Steps, plan: Plan, dtype: dict[fx.Node, torch.dtype]) -> None:
    gm.graph.lint()
    decisions = dict(zip(steps, plan.decisions, strict=True))
    for node in gm.graph.nodes:
        found = {dtype[arg] for arg in node.all_input_nodes if arg in dtype}
        if node not in steps:
            if node.target == "to" and found == {node.args[1]}:
                _fail(node, "casts a value to the dtype that it has")
        elif node.op == "output":
            traced = {steps[arg].dtype for arg in steps[node].floats} - {None}
            if found != traced:
                _fail(node, f"returns {found} where the traced graph returns {traced}")
        elif decisions[node].role is Role.LOW and steps[node].op not in ops.ATTENTION | ops.NORM:
            planned = decisions[node].dtype
            if found != {planned}:
                _fail(node, f"is planned in {planned} but gets {found}")
        elif decisions[node].role is Role.LOW_INPUTS and found - {torch.float32}:
            _fail(node, f"is planned with a float32 result but gets {found}")


def _fail(node: fx.Node, fault: str) -> None:
    raise AmpFxError(f"A bug in amp_fx: after the rewrite, node {node.name} {fault}.")
