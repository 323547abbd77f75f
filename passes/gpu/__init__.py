"""The choice of kernels on a GPU, and the Inductor passes that remove cast kernels."""

import functools
from collections.abc import Collection

import torch
from torch import fx

from amp_fx import dtypes
from amp_fx.options import Options
from amp_fx.passes.context import Context
from amp_fx.passes.gpu import kernels, weight_casts, weight_gradients
from amp_fx.passes.identify import Steps
from amp_fx.passes.plan import Plan
from amp_fx.passes.stages import POST_GRAD, Additions, Stage
from amp_fx.policy import Role
from amp_fx.policy.hardware import Target

_FLOAT32_PRODUCTS_SINCE = 80  # the compute capability that cuBLAS needs for them


def choose(gm: fx.GraphModule, steps: Steps, plan: Plan, context: Context) -> Plan:
    options = context.options
    on_gpu = torch.cuda.is_available() and any(
        step.device is not None and step.device.type == "cuda" for step in steps.values()
    )
    may_time = options.times_kernels and on_gpu and not options.policy.mimics_autocast
    for_gpu = any(s.device and context.target(s.device).device == "cuda" for s in steps.values())
    if options.kernels == "triton" or (options.forces_triton and for_gpu) or may_time:
        return kernels.choose(gm, steps, plan, context)
    return plan


def additions(plan: Plan, options: Options, devices: Collection[torch.device]) -> Additions:
    targets = [options.target or Target.of(device) for device in devices]
    targets = [target for target in targets if target.device == "cuda"]
    if not targets or not any(d.role in (Role.LOW, Role.LOW_INPUTS) for d in plan.walk()):
        return Additions()
    stages = [Stage(POST_GRAD, weight_casts.batch, "batched casts")]
    oldest = min(kernels.nvidia_generation(target) or 0 for target in targets)
    if oldest >= _FLOAT32_PRODUCTS_SINCE and not options.policy.mimics_autocast:
        # cuBLAS refuses to both sum in float16 and write float32.
        sums_in_fp16 = torch.backends.cuda.matmul.allow_fp16_accumulation
        half_types = [torch.bfloat16] if sums_in_fp16 else list(dtypes.HALF)
        widen = functools.partial(weight_gradients.widen, half_types=frozenset(half_types))
        stages.insert(0, Stage(POST_GRAD, widen, f"float32 gradients of {half_types}"))
    return Additions(tuple(stages))
