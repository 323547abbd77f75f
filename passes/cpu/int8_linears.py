"""Linear layers quantized to int8. The plan chose the format, so nothing is autotuned."""

import torch
from torch import Tensor, fx

from amp_fx.cpu_kernels import int8, library
from amp_fx.options import Options
from amp_fx.passes.context import Context
from amp_fx.passes.cpu import activations
from amp_fx.passes.device import AtenPass, AtenPassContext, Cost, Kernel
from amp_fx.passes.graph import aten_graph as g
from amp_fx.passes.graph import editing, matmuls
from amp_fx.passes.graph.aten_graph import aten, value
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.frozen import FrozenGraph, Packing
from amp_fx.passes.graph.nodes import NodeInfo, NodeInfos
from amp_fx.passes.plan.decisions import Plan
from amp_fx.policy import ops
from amp_fx.policy.formats import Format, Scaling

_REASON = "it rotates and quantizes each row as it reads, and sums exactly"


def _accepts(format: Format) -> bool:
    return (format.dtype, format.scaling, format.rotation) == (torch.int8, Scaling.ROW, 64)


def _refusal(info: NodeInfo, format: Format, context: Context) -> str | None:
    found = matmuls.operands(info)
    assert found is not None
    if info.differentiable:
        context.warn(
            "int8 on a CPU is for inference, so this training graph keeps its other types. "
            "Call it under torch.no_grad()."
        )
        return "it needs a gradient, and int8 on a CPU is for inference"
    if tensor(found.left).shape[-1] > int8.MAX_K:
        return "its sums could overflow 32 bits"
    if not (tensor(info.node).is_cpu and library.available(full=False)):
        context.warn(
            "int8 needs amp_fx's CPU kernels, which need Linux, oneDNN and a C++ compiler."
        )
        return "amp_fx's CPU kernels cannot run here"
    return None


def _install(gm: fx.GraphModule, infos: NodeInfos, plan: Plan, context: Context) -> Plan:
    assigned = plan.assigned_to(KERNEL.name, infos)
    for node, decision in assigned.items():
        _use_kernel(gm, infos[node], decision.result)
    change = {"kernel": KERNEL.name, "kernel_reason": _REASON}
    return plan.changed({node.name: change for node in assigned})


def _use_kernel(gm: fx.GraphModule, info: NodeInfo, result: torch.dtype | None) -> None:
    found = matmuls.operands(info)
    assert found is not None
    columns, k = tensor(found.right).shape[:: 1 if info.op == "linear" else -1]
    with editing.inserting(gm, info.node) as new:
        x, weight, bias = (new.proxy(node).detach() if node else new.proxy(None) for node in found)
        x, weight, bias = (
            each.float() if node and tensor(node).dtype not in library.DTYPES else each
            for node, each in zip(found, (x, weight, bias), strict=True)
        )
        written = result if result in library.DTYPES else torch.float32
        packed = new.call(int8.pack, weight if info.op == "linear" else weight.t())
        out = new.call(int8.matmul, x.reshape(-1, k), packed, bias, written, "none", columns)
        out = out.view(*(x.size(dim) for dim in range(tensor(found.left).dim() - 1)), columns)
        out = out if written == result else out.to(result)
    editing.become(info.node, out.node)


def _pack(weight: Tensor) -> Tensor:
    return int8.pack(weight if weight.dtype in library.DTYPES else weight.float())


def _freeze(graph: FrozenGraph, plan: Plan, options: Options) -> None:
    for node in graph.calls(int8.pack):
        if operand := graph.operand(node.args[0]):
            node.replace_all_uses_with(graph.packed(operand, Packing(_pack)))
            graph.discard(node)


def fuse_int8_activations(graph: fx.Graph, _: AtenPassContext) -> None:
    for node in graph.find_nodes(op="call_function", target=int8.matmul):
        tail = activations.after(node)
        if tail.last is not node and value(tail.last).dtype in library.DTYPES:
            given = (*node.args[:3], value(tail.last).dtype, tail.activation, node.args[5])
            new = g.call(tail.last, int8.matmul, *given)
            if tail.reshape is not None:
                new = g.call(tail.last, aten.view.default, new, *tail.reshape.args[1:])
            g.replace(tail.last, new)


def _key(context: AtenPassContext) -> str | None:
    return "" if any(d.assigned == KERNEL.name for d in context.decisions.values()) else None


KERNEL = Kernel(
    "cpu_int8_matmul",
    accepts=_accepts,
    install=_install,
    freeze=_freeze,
    ops=ops.MATMUL,
    refusal=_refusal,
    cost=Cost(("int8", "half", "half")),
)
FUSE_ACTIVATIONS = AtenPass(fuse_int8_activations, _key)
