"""The `low_inputs` role on CUDA: a matmul with 16-bit operands and a float32 result.

`apply` casts the operands down and up again, which is plain ATen and right on every device. This
pass drops the upcasts, so that the matmul runs on tensor cores.
"""

import operator
from typing import Any

import torch
from torch import fx

from amp_fx import compat, sources
from amp_fx.custom_ops import float32_matmul
from amp_fx.passes.context import Context
from amp_fx.passes.device import Feature, Kernel
from amp_fx.passes.graph import examples, matmuls, strides
from amp_fx.passes.graph.nodes import NodeInfo, NodeInfos
from amp_fx.passes.plan import Plan
from amp_fx.policy import Role, formats

_REASON = "cuBLAS multiplies the 16-bit operands and writes float32, through out_dtype"


def why_no_cublas(device: torch.device, context: Context) -> str | None:
    """Why our ops that call cuBLAS cannot run here. CPU tensors may stand in for a GPU's."""
    target, inner = context.target(device), context.options.inner
    if target.device != "cuda" or not (target.arch or "sm").startswith("sm"):
        return f"its kernels need an NVIDIA GPU, and the target is {target}"
    if device.type not in ("cuda", "cpu"):
        return f"its kernels do not take {device.type} tensors"
    if not context.options.runs_custom_ops:
        return f"the inner backend {inner} cannot run amp_fx's ops"
    return None


def _applies(info: NodeInfo, context: Context) -> bool:
    found = matmuls.operands(info)
    if found is None or info.device is None or not info.results:
        return False
    values = [examples.value_of(node) for node in found if node is not None]
    if why_no_cublas(info.device, context) or not all(map(compat.is_plain, values + info.results)):
        return False
    left, right, result = *values[:2], info.results[0]
    same_batch = left.dim() == right.dim() > 2 and all(
        map(compat.known_equal, left.shape[:-2], right.shape[:-2])
    )
    if info.op == "matmul" and examples.OURS in info.node.meta:
        same_batch = False  # a symbolic_trace graph may yet be called with sizes that broadcast
    is_contiguous = strides.dense_order(result) == list(range(result.dim()))
    return is_contiguous and (right.dim() == 2 or same_batch)


def _install(gm: fx.GraphModule, infos: NodeInfos, plan: Plan, context: Context) -> Plan:
    changes = {}
    for info, decision in zip(infos.values(), plan.decisions, strict=True):
        if decision.role is not Role.LOW_INPUTS or info.device is None:
            continue
        if decision.dtype in context.target(info.device).fast_dtypes() and _applies(info, context):
            _replace(gm.graph, info)
            changes[decision.name] = {"kernel": KERNEL.name, "kernel_reason": _REASON}
    return plan.changed(changes)


def _replace(graph: fx.Graph, info: NodeInfo) -> None:
    """The node itself stays, as the last of the new calls, so that the plan still names it."""
    node, found = info.node, matmuls.operands(info)
    assert found is not None
    target: Any = float32_matmul.OP
    args: Any = (found.left.args[0], found.right.args[0], info.op == "linear", sources.digest())
    if found.addend is not None:  # Inductor fuses the sum into whatever reads it
        with graph.inserting_before(node):
            matmul = graph.create_node("call_function", target, args, name=f"{node.name}_matmul")
        matmul.meta.update(node.meta)
        target, args = operator.add, (matmul, found.addend)
    node.op, node.target, node.args, node.kwargs = "call_function", target, args, {}
    for upcast in {found.left, found.right}:
        if not upcast.users:
            graph.erase_node(upcast)


KERNEL = Kernel(
    "wide_matmul",
    accepts=lambda format: format.dtype in formats.HALF,
    install=_install,
    features={Feature.FLOAT32_RESULT: _applies},
)
