"""Linear layers quantized to fp8 or int8: which can run, and the ops that replace them."""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from amp_fx import compat, sources, triton_kernels
from amp_fx.compat import gpu
from amp_fx.custom_ops import fp8_linear, int8_linear
from amp_fx.custom_ops.quantize import quantize_rows
from amp_fx.options import Options
from amp_fx.passes.context import Context
from amp_fx.passes.device import Cost, Kernel
from amp_fx.passes.gpu import low_inputs, match_linears, replacing, triton_ops
from amp_fx.passes.gpu.match_linears import Block
from amp_fx.passes.gpu.reading import Reader
from amp_fx.passes.graph import editing, matmuls, strides
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.frozen import FrozenGraph, Packing
from amp_fx.passes.graph.nodes import NodeInfo, NodeInfos
from amp_fx.passes.plan.decisions import Plan
from amp_fx.policy import ops
from amp_fx.policy.formats import Format, Scaling


def _refusal(info: NodeInfo, format: Format, context: Context) -> str | None:
    found = matmuls.operands(info)
    assert info.device is not None and found is not None
    reason = low_inputs.why_no_cublas(info.device, context)
    if sys.platform == "win32" and format.dtype == fp8_linear.FP8:
        reason = "PyTorch has no row-wise fp8 kernel on Windows"
    if reason:
        context.warn(f"No layer runs in {format}, because {reason}.")
        return reason
    x, sizes = tensor(found.left), list(tensor(found.right).shape)
    if any(size % fp8_linear.MULTIPLE for size in sizes):
        return f"its weight's sizes, {sizes}, are not both multiples of {fp8_linear.MULTIPLE}"
    if format.dtype == torch.int8 and max(sizes) > int8_linear.MAX_K:
        return f"a sum of {max(sizes)} terms could overflow int32"
    if None in map(compat.size_hint, x.shape):
        return "its number of rows depends on data"
    return "it has no rows" if compat.known_equal(x.numel(), 0) else None


def _install(name: str, gm: fx.GraphModule, infos: NodeInfos, plan: Plan, context: Context) -> Plan:
    if not (layers := list(plan.assigned_to(name, infos))):
        return plan
    reader, changes = Reader(gm, infos, plan), dict[str, Any]()
    blocks = list(match_linears.projections(layers, reader))
    while blocks:
        block = blocks.pop(0)
        op, reason = _choose(block, reader, context)
        if op is not int8_linear.OP:
            match_linears.take_gate(block, blocks, reader)
            del blocks[: block.gate is not None]
        if op is fp8_linear.FUSED_OP:
            match_linears.take_norm(block, reader)
        change = {"kernel": op.name().partition("::")[2], "kernel_reason": _describe(block, reason)}
        inside = [*block.layers, *(block.gate.inside if block.gate else ())]
        inside += [*block.norm.inside, block.norm.total] if block.norm else []
        changes |= {node.name: change for node in inside if node in infos}
        _replace(gm, block, op, reader)
    return plan.changed(changes)


def _choose(block: Block, reader: Reader, context: Context) -> tuple[Any, str]:
    """The op for a block, and why. The fused op always has fewer launches, so nothing is timed."""
    first, options = block.projections[0], context.options
    if reader.plan[first].dtype == torch.int8:
        return int8_linear.OP, "cuBLAS multiplies rotated int8 operands, with a scale for each row"
    if reader.plan[first].dtype != fp8_linear.FP8:
        return fp8_linear.OP, "fp8 operands with a scale for each row are multiplied in bfloat16"
    reason = "PyTorch multiplies fp8 operands, with a scale for each row"
    device = tensor(first).device
    by_default = (options.kernels, options.inner, device.type) == ("auto", "inductor", "cuda")
    if not (options.forces_triton or by_default) or triton_ops.why_unavailable(device, context):
        return fp8_linear.OP, reason
    can_launch = device.type == "cuda" or gpu.triton_is_interpreted()
    return fp8_linear.FUSED_OP if can_launch else fp8_linear.OP, reason


def _describe(block: Block, reason: str) -> str:
    fused = [block.norm.op] if block.norm else []
    fused += [f"the {block.gate.activation} gate"] if block.gate else []
    if len(block.projections) > 1:
        reason += f"; {len(block.projections)} layers share one quantized input"
    return reason + (f"; its op fuses {' and '.join(fused)}" if fused else "")


def _replace(gm: fx.GraphModule, block: Block, op: Any, reader: Reader) -> None:
    """A layer whose result is still read stays, as an item of the op's, and the plan names it."""
    anchor, norm, gate = block.anchor, block.norm, block.gate
    if op is fp8_linear.FUSED_OP:
        triton_kernels.ops.module_of("fp8")  # imports Triton now, outside any trace
    for node in match_linears.late_inputs(anchor, block.layers, reader):
        anchor.prepend(node)
        reader.position[node] = reader.position[anchor] - 1
    found = [match_linears.operands(layer, reader) for layer in block.layers]
    x, keywords = found[0].left, dict[str, Any]()
    if norm:
        x, given = norm.arguments["x"], norm.arguments
        keywords |= {"norm": norm.op, "residual": given["residual"], "eps": given["eps"]}
        keywords |= {"norm_weight": given["weight"], "norm_bias": given["bias"]}
    if gate:
        keywords |= {"activation": gate.activation, "half": gate.half}
    if (
        op is fp8_linear.OP
        and (storage := reader.plan[block.projections[0]].dtype) != fp8_linear.FP8
    ):
        keywords["storage"] = storage
    results, total = [gate.last] if gate else block.projections, norm and norm.total
    with editing.inserting(gm, anchor, block.projections[0]) as added:
        weights = [
            added.proxy(each.right) if reader.op(layer) == "linear" else added.proxy(each.right).t()
            for layer, each in zip(block.layers, found, strict=True)
        ]
        biases, dtype = [each.addend for each in found], reader.plan[block.projections[0]].result
        args, kwargs = fx.map_arg(((x, weights, biases, dtype), keywords), added.proxy)
        call = added.call(op, *args, sources.digest(), **kwargs)
        added.known[call.node] = [tensor(node) for node in (*results, total) if node]
        if total:
            summed = strides.restore(call[len(results)], tensor(total)).node
    reader.position |= dict.fromkeys(added.nodes, reader.position[anchor])
    for index, node in enumerate(results):
        node.op, node.target = "call_function", operator.getitem
        node.args, node.kwargs = (call.node, index), {}
    spare = [*gate.inside, *block.projections] if gate else []
    if norm:
        for node in norm.inside:
            for user in [user for user in node.users if reader.op(user) in match_linears.SIZES]:
                user.replace_input_with(node, x)
        spare += [*norm.inside, *norm.absorbed]
    if total:
        editing.erase_export_checks([total])
        total.replace_all_uses_with(summed)
        spare.append(total)
    editing.erase_export_checks(spare)
    replacing.erase_replaced(spare, reader)


def _freeze(graph: FrozenGraph, plan: Plan, options: Options) -> None:
    """Give each op its weights quantized, and their scales."""
    for node in graph.calls(int8_linear.OP, fp8_linear.OP, fp8_linear.FUSED_OP):
        given: Any = node.args[1]
        found = [operand for weight in given if (operand := graph.operand(weight))]
        if len(found) < len(given):
            continue
        storage: Any = node.kwargs.get("storage", fp8_linear.FP8)
        packings = _packings(torch.int8 if node.target is int8_linear.OP else storage)
        values, scales = ([graph.packed(each, packing) for each in found] for packing in packings)
        node.update_arg(1, values)
        node.update_kwarg("weight_scales", scales)
        for weight in given:
            graph.discard(weight)


@functools.cache
def _packings(storage: torch.dtype) -> tuple[Packing, Packing]:
    """The forms of a quantized weight: its values, and its scales."""
    by_rows = functools.partial(quantize_rows, dtype=storage)
    quantize = int8_linear.quantize if storage == torch.int8 else by_rows
    return Packing(lambda w: quantize(w).values), Packing(lambda w: quantize(w).scales)


def _is_int8(format: Format) -> bool:
    scheme = (format.dtype, format.scaling, format.rotation)
    return scheme == (torch.int8, Scaling.ROW, int8_linear.ROTATION)


def _is_fp8(format: Format) -> bool:
    return format.dtype.is_floating_point and (format.scaling, format.rotation) == (Scaling.ROW, 0)


def _is_e4m3(format: Format) -> bool:
    return _is_fp8(format) and format.dtype == fp8_linear.FP8


def _kernel(name: str, accepts: Callable[[Format], bool], cost: Cost) -> Kernel:
    install = functools.partial(_install, name)
    return Kernel(
        name, accepts, install, freeze=_freeze, ops=ops.MATMUL, refusal=_refusal, cost=cost
    )


# The fp8 bytes are fitted to the profile of a Llama training step on an H200. Backward transposes
# both saved operands, and reads the gradient twice to quantize it by rows and by columns.
_FP8 = Cost(("fp8", "fp8_exact", "fp8_float32"), (3, 2), (3, 2), (0, 10), 2e-6, min_gain=0.15)
# The rotation is a pass of its own, and the int32 result is written and read again.
_INT8 = Cost(("int8", "int8", "half"), (7, 6), (7, 9), (6, 7), 4e-6, min_gain=0.15)
_UPCAST_FP8 = Cost(("half", "half", "half"), (7, 6), (7, 6), (6, 16))

KERNELS = (
    _kernel("gpu_int8_linear", _is_int8, _INT8),
    _kernel("fp8_linear", _is_e4m3, _FP8),
    _kernel("upcast_fp8_linear", _is_fp8, _UPCAST_FP8),
)
