"""Linear layers in fp8 and int8: where they can run, and the ops that take their place."""

import operator
from typing import Any

import torch
from torch import fx

from amp_fx import compat, sources
from amp_fx.compat import gpu
from amp_fx.passes.context import Context
from amp_fx.passes.gpu import fp8_linear, int8_linear, kernels, match_layers, replacing, wide_matmul
from amp_fx.passes.gpu.match_layers import Block
from amp_fx.passes.gpu.reading import Reader
from amp_fx.passes.graph import editing, matmuls, strides
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.nodes import NodeInfo, NodeInfos
from amp_fx.passes.plan.decisions import Plan
from amp_fx.policy import Role, formats
from amp_fx.triton_kernels import ops


def why_not(info: NodeInfo, dtype: torch.dtype, context: Context) -> str | None:
    found = matmuls.operands(info)
    assert info.device is not None and found is not None
    if reason := wide_matmul.why_no_op(info.device, context):
        context.warn(f"No layer runs in {formats.FORMATS[dtype].name}, because {reason}.")
        return reason
    x, sizes = tensor(found.left), list(tensor(found.right).shape)
    if any(size % fp8_linear.MULTIPLE for size in sizes):
        return f"its weight's sizes, {sizes}, are not both multiples of {fp8_linear.MULTIPLE}"
    if dtype == torch.int8 and max(sizes) > int8_linear.LONGEST_SUM:
        return f"a sum of {max(sizes)} terms could overflow int32"
    if None in map(compat.size_hint, x.shape):
        return "its number of rows depends on data"
    return "it has no rows" if compat.known_equal(x.numel(), 0) else None


def lower(gm: fx.GraphModule, infos: NodeInfos, plan: Plan, context: Context) -> Plan:
    layers = [
        node
        for (node, info), decision in zip(infos.items(), plan.decisions, strict=True)
        if decision.dtype in formats.QUANTIZED
        and info.device is not None
        and decision.role is Role.LOW
        and context.target(info.device).device == "cuda"
    ]
    if not layers:
        return plan
    reader, changes = Reader(gm, infos, plan), dict[str, Any]()
    blocks = list(match_layers.siblings(layers, reader))
    while blocks:
        block = blocks.pop(0)
        op, reason = _choose(block, reader, context)
        if op is not int8_linear.OP:
            match_layers.take_gate(block, blocks, reader)
            del blocks[: block.gate is not None]
        if op is fp8_linear.FUSED_OP:
            match_layers.take_norm(block, reader)
        change = {"kernel": op.name().partition("::")[2], "kernel_reason": _said(block, reason)}
        inside = [*block.layers, *(block.gate.inside if block.gate else ())]
        inside += [*block.norm.inside, block.norm.total] if block.norm else []
        changes |= {node.name: change for node in inside if node in infos}
        _replace(gm, block, op, reader)
    return plan.changed(changes)


def _choose(block: Block, reader: Reader, context: Context) -> tuple[Any, str]:
    """Nothing is timed: our kernels give the same values with fewer launches and bytes."""
    first, options = block.siblings[0], context.options
    if reader.plan[first].dtype == torch.int8:
        return int8_linear.OP, "cuBLAS multiplies rotated int8 operands, with a scale for each row"
    said, device = (
        "PyTorch multiplies fp8 operands, with a scale for each row",
        tensor(first).device,
    )
    by_default = (options.kernels, options.inner, device.type) == ("auto", "inductor", "cuda")
    if not (options.forces_triton or by_default) or kernels.why_unavailable(device, context):
        return fp8_linear.OP, said
    can_launch = device.type == "cuda" or gpu.triton_is_interpreted()
    return fp8_linear.FUSED_OP if can_launch else fp8_linear.OP, said


def _said(block: Block, reason: str) -> str:
    fused = [block.norm.op] if block.norm else []
    fused += [f"the {block.gate.activation} gate"] if block.gate else []
    if len(block.siblings) > 1:
        reason += f"; {len(block.siblings)} layers share one rounded input"
    return reason + (f"; its op takes in {' and '.join(fused)}" if fused else "")


def _replace(gm: fx.GraphModule, block: Block, op: Any, reader: Reader) -> None:
    """A layer whose result is still read stays, as an item of the op's, and the plan names it."""
    anchor, norm, gate = block.anchor, block.norm, block.gate
    if op is fp8_linear.FUSED_OP:
        ops.home_of("fp8")  # imported here, outside any trace
    for node in match_layers.late_inputs(anchor, block.layers, reader):
        anchor.prepend(node)
        reader.position[node] = reader.position[anchor] - 1
    found = [match_layers.operands(layer, reader) for layer in block.layers]
    x, keywords = found[0].left, dict[str, Any]()
    if norm:
        x, given = norm.arguments["x"], norm.arguments
        keywords |= {"norm": norm.op, "residual": given["residual"], "eps": given["eps"]}
        keywords |= {"norm_weight": given["weight"], "norm_bias": given["bias"]}
    if gate:
        keywords |= {"activation": gate.activation, "half": gate.half}
    results, total = [gate.last] if gate else block.siblings, norm and norm.total
    with editing.inserting(gm, anchor, block.siblings[0]) as added:
        weights = [
            added.proxy(each.right) if reader.op(layer) == "linear" else added.proxy(each.right).t()
            for layer, each in zip(block.layers, found, strict=True)
        ]
        biases, dtype = [each.addend for each in found], reader.plan[block.siblings[0]].result
        args, kwargs = fx.map_arg(((x, weights, biases, dtype), keywords), added.proxy)
        call = added.call(op, *args, sources.digest(), **kwargs)
        added.known[call.node] = [tensor(node) for node in (*results, total) if node]
        if total:
            summed = strides.restore(call[len(results)], tensor(total)).node
    reader.position |= dict.fromkeys(added.nodes, reader.position[anchor])
    for index, node in enumerate(results):
        node.op, node.target = "call_function", operator.getitem
        node.args, node.kwargs = (call.node, index), {}
    spare = [*gate.inside, *block.siblings] if gate else []
    if norm:
        for node in norm.inside:
            for user in [user for user in node.users if reader.op(user) in match_layers.SIZES]:
                user.replace_input_with(node, x)
        spare += [*norm.inside, *norm.absorbed]
    if total:
        replacing.drop_checks(gm.graph, [total], reader)
        total.replace_all_uses_with(summed)
        spare.append(total)
    replacing.drop_checks(gm.graph, spare, reader)
    replacing.erase_unread(gm.graph, spare, reader)
