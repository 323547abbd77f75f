"""Put ``amp_fx::experts`` in the place of transformers' grouped matmul, on any device."""

import torch
from torch import fx

from amp_fx import compat, sources
from amp_fx.autotune import OURS
from amp_fx.compat import grouped_mm
from amp_fx.custom_ops import experts
from amp_fx.passes.context import Context
from amp_fx.passes.device import Feature, Kernel
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.nodes import NodeInfo, NodeInfos
from amp_fx.passes.plan import Plan
from amp_fx.policy import formats, ops
from amp_fx.policy.formats import Format

_ARGUMENTS = ("input", "weight", "offs")
_GROUPED = "one grouped kernel multiplies all experts"
_ONE_BY_ONE = "it casts only the experts that are read"


def _refusal(info: NodeInfo, format: Format, context: Context) -> str | None:
    if any(tensor(arg).dtype != torch.float32 for arg in info.floats):
        return "its operands are not float32"
    if not context.caller.is_dynamo_frame:
        return "an exported or traced graph must run without amp_fx's ops"
    return None


def _uses_cpu_kernel(info: NodeInfo, context: Context) -> bool:
    """Whether each expert's matmul may run on our CPU kernel, which casts in registers."""
    if info.op not in ops.GROUPED_MATMUL or info.device is None:
        return False
    options, target = context.options.planned, context.target(info.device)
    return (
        (options.times_kernels or options.kernels == OURS)
        and context.runs_on_cpu(info.device)
        and torch.bfloat16 in target.fast_dtypes()
        and not (target.arch or "").startswith("arm")
    )


def _is_grouped(info: NodeInfo, weight: torch.Tensor, context: Context) -> bool:
    """Whether the GPU multiplies all experts in one kernel, which takes fewer than 1,024."""
    assert info.device is not None
    count, k, n = weight.shape
    fits = all(
        compat.known_true(each) for each in (count < 1024, k % 8 == 0, n % 8 == 0, k * n > 0)
    )
    return fits and grouped_mm.is_fused(context.target(info.device).generation)


def _install(gm: fx.GraphModule, infos: NodeInfos, plan: Plan, context: Context) -> Plan:
    changes = {}
    for node, decision in plan.assigned_to(KERNEL.name, infos).items():
        given = [infos[node].argument(*where) for where in enumerate(_ARGUMENTS)]
        is_bf16 = decision.dtype == torch.bfloat16
        on_cpu_kernel = is_bf16 and _uses_cpu_kernel(infos[node], context)
        is_grouped = is_bf16 and _is_grouped(infos[node], tensor(given[1]), context)
        node.target, node.kwargs = experts.OP, {}
        node.args = (*given, decision.dtype, on_cpu_kernel, sources.digest(), is_grouped)
        reason = _GROUPED if is_grouped else _ONE_BY_ONE
        changes[node.name] = {"kernel": KERNEL.name, "kernel_reason": reason}
    return plan.changed(changes)


KERNEL = Kernel(
    "experts",
    accepts=lambda format: format.dtype in formats.HALF,
    install=_install,
    ops=ops.GROUPED_MATMUL,
    refusal=_refusal,
    features={Feature.DOWNCASTS_WEIGHTS: _uses_cpu_kernel},
)
