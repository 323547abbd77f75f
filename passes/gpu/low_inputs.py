"""The `low_inputs` role: 16-bit operands with a float32 result.

`apply` rounds the operands and widens them again, which is right on every device and is plain
ATen. On CUDA this step drops the widening, so that the product runs on tensor cores.
"""

import operator
from typing import Any

from torch import fx

from amp_fx import sources
from amp_fx.passes.context import Context
from amp_fx.passes.gpu import wide_matmul
from amp_fx.passes.graph import matmuls
from amp_fx.passes.graph.nodes import NodeInfo, NodeInfos
from amp_fx.passes.plan import Plan
from amp_fx.policy import Role

KERNEL = "wide_matmul"
_ON_TENSOR_CORES = {
    "kernel": KERNEL,
    "kernel_reason": "cuBLAS multiplies the 16-bit operands and writes float32, through out_dtype",
}


def lower(gm: fx.GraphModule, infos: NodeInfos, plan: Plan, context: Context) -> Plan:
    changes = {}
    for info, decision in zip(infos.values(), plan.decisions, strict=True):
        if decision.role is Role.LOW_INPUTS and wide_matmul.serves(info, decision.dtype, context):
            _use_op(gm.graph, info)
            changes[decision.name] = _ON_TENSOR_CORES
    return plan.changed(changes) if changes else plan


def _use_op(graph: fx.Graph, info: NodeInfo) -> None:
    """The node itself stays, as the last of the new calls, so that the plan still names it."""
    node, found = info.node, matmuls.operands(info)
    assert found is not None
    target: Any = wide_matmul.OP
    args: Any = (found.left.args[0], found.right.args[0], info.op == "linear", sources.digest())
    if found.addend is not None:  # Inductor fuses the sum into whatever reads it
        with graph.inserting_before(node):
            product = graph.create_node("call_function", target, args, name=f"{node.name}_product")
        product.meta.update(node.meta)
        target, args = operator.add, (product, found.addend)
    node.op, node.target, node.args, node.kwargs = "call_function", target, args, {}
    for widened in {found.left, found.right}:
        if not widened.users:
            graph.erase_node(widened)
