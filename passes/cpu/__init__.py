"""The choice of kernels on a CPU.

Attention with dropout is chosen in Dynamo's graph, where it is still one node. All else is chosen
in Inductor's joint graph, where every spelling of a product, forward or backward, is one ATen op.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from amp_fx.options import Options
from amp_fx.passes.context import Context
from amp_fx.passes.cpu import dropout, machine
from amp_fx.passes.identify import Step, Steps
from amp_fx.passes.plan import Plan
from amp_fx.passes.stages import JOINT, Additions, Stage
from amp_fx.policy import ops


def choose(gm: fx.GraphModule, steps: Steps, plan: Plan, context: Context) -> Plan:
    options = context.options.planned
    has_work = any(
        step.op in ops.MATRIX and step.device is not None and context.runs_on_cpu(step.device)
        for step in steps.values()
    )
    forced = options.kernels == machine.OURS and has_work
    if forced and not (machine.chooses_kernels(options) and machine.Setup.now().has_kernels):
        context.warn(
            "kernels='amp_fx' has no effect on this CPU graph. Our CPU kernels need AVX512-BF16, "
            "oneDNN, and Inductor without cpp_wrapper."
        )
    changes = dropout.choose(gm, steps, plan, context)
    return plan.changed(changes) if changes else plan


def serves_low_inputs(step: Step, dtype: torch.dtype | None, context: Context) -> bool:
    """Whether a 16-bit product with a float32 result has a kernel at full speed."""
    is_product = step.op in ops.MATRIX - ops.CONVOLUTION - ops.ATTENTION
    if not (is_product and dtype == torch.bfloat16 and machine.has_kernels(step, context)):
        return False
    from amp_fx.compat import lowering

    return lowering.KEEPS_ROUNDINGS


def rounds_weights(step: Step, context: Context) -> bool:
    """Whether a kernel can round this node's weight in registers, with no cast of its own."""
    is_ours = step.op in ("linear", "matmul", "mm", "addmm", "bmm", "conv1d", "conv2d")
    return is_ours and machine.has_kernels(step, context, context.options.planned)


def additions(plan: Plan, options: Options, inputs: Sequence[Any]) -> Additions:
    has_work = any(decision.op in ops.MATRIX for decision in plan.walk())
    devices = {t.device.type for t in inputs if isinstance(t, torch.Tensor)}
    on_cpu = not devices or "cpu" in devices
    if not (has_work and on_cpu and machine.chooses_kernels(options)):
        return Additions()
    from amp_fx.passes.cpu import joint

    setup = machine.Setup.now(forced=options.kernels == machine.OURS)
    parameters = tuple(i for i, t in enumerate(inputs) if isinstance(t, torch.nn.Parameter))
    rewrite = functools.partial(joint.rewrite, setup=setup, parameters=parameters)
    return Additions((Stage(JOINT, rewrite, f"{setup} {parameters}"),))
