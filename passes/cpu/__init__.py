"""The CPU: our C++ kernels, and the rewrites that Inductor's C++ gains from."""

import torch
from torch import fx

from amp_fx import compat
from amp_fx.autotune import OURS
from amp_fx.cpu_kernels import library
from amp_fx.passes.context import Context
from amp_fx.passes.cpu import (
    attention,
    byte_masks,
    concatenations,
    convolutions,
    dropout,
    eight_bit,
    layouts,
    machine,
    matmuls,
    operands,
    pooling,
    siblings,
    tied_weights,
)
from amp_fx.passes.device import AtenPass, AtenPassContext, Device, tag_of
from amp_fx.passes.graph import aten_graph as g
from amp_fx.passes.graph.nodes import NodeInfo, NodeInfos
from amp_fx.passes.plan.decisions import Plan
from amp_fx.policy import ops

_KINDS = (matmuls, attention, convolutions, pooling)
_MATCHERS = {target: kind.match for kind in _KINDS for target in kind.TARGETS}


def _key(lowering: AtenPassContext) -> str | None:
    has_work = any(decision.op in ops.MATRIX for decision in lowering.decisions.values())
    on_cpu = not lowering.devices or any(device.type == "cpu" for device in lowering.devices)
    if not (has_work and on_cpu and machine.chooses_kernels(lowering.options)):
        return None
    fixed = [tag for tag, decision in lowering.decisions.items() if decision.is_fixed]
    return f"{machine.Setup.now(lowering.options.kernels == OURS)} {lowering.parameters} {fixed}"


def _key_of_int8(lowering: AtenPassContext) -> str | None:
    return "" if any(d.dtype == torch.int8 for d in lowering.decisions.values()) else None


def _choose_kernels(graph: fx.Graph, lowering: AtenPassContext) -> None:
    setup = machine.Setup.now(lowering.options.kernels == OURS)
    for node in [node for node in graph.nodes if node.target in _MATCHERS and node.users]:
        if not lowering.is_fixed(node) and (kernel := _MATCHERS[node.target](node, setup)):
            lowering.note(tag_of(node), *kernel.choose(OURS if setup.forced else None))
    g.erase(*(node for node in graph.nodes if g.is_view(node)))  # a matcher took some in vain
    layouts.settle(graph)


class Cpu(Device):
    find_weights = AtenPass(operands.mark_weights, _key)
    round_before_concatenating = AtenPass(concatenations.round_first, _key)
    merge_projections = AtenPass(siblings.merge, _key)
    merge_tied_gradients = AtenPass(tied_weights.merge_gradients, _key)
    fuse_int8_activations = AtenPass(eight_bit.fuse_activations, _key_of_int8)
    choose_kernels = AtenPass(_choose_kernels, _key)
    save_masks_as_bytes = AtenPass(byte_masks.convert_saved, _key)

    eight_bit_layers = staticmethod(eight_bit.lower)

    def attention_with_dropout(
        self, gm: fx.GraphModule, infos: NodeInfos, plan: Plan, context: Context
    ) -> Plan:
        options = context.options.planned
        devices = {info.device for info in infos.values() if info.op in ops.MATRIX and info.device}
        forced = options.kernels == OURS and any(map(context.runs_on_cpu, devices))
        if forced and not (machine.chooses_kernels(options) and machine.Setup.now().has_kernels):
            context.warn(
                "kernels='amp_fx' has no effect on this CPU graph. Our CPU kernels need "
                "AVX512-BF16, oneDNN, and Inductor."
            )
        return dropout.choose(gm, infos, plan, context)

    def writes_float32(self, info: NodeInfo, dtype: torch.dtype | None, context: Context) -> bool:
        is_product = info.op in ops.MATRIX - ops.CONVOLUTION - ops.ATTENTION
        has_kernel = dtype in library.DTYPES and machine.has_kernels(info, context)
        return is_product and has_kernel and compat.KEEPS_ROUNDINGS

    def casts_weights_in_kernel(self, info: NodeInfo, context: Context) -> bool:
        is_ours = info.op in ("linear", "matmul", "mm", "addmm", "bmm", "conv1d", "conv2d")
        return is_ours and machine.has_kernels(info, context, context.options.planned)

    def why_not_scaled(self, info: NodeInfo, dtype: torch.dtype, context: Context) -> str | None:
        return eight_bit.why_not(info, context)

    def upcasts_weights_in_kernel(self, info: NodeInfo, context: Context) -> bool:
        is_ours = info.op == "linear" and info.dtype in library.DTYPES
        return is_ours and machine.chooses_kernels(context.options.planned)

    def has_attention(self, info: NodeInfo, context: Context) -> bool:
        return machine.has_kernels(info, context)

    def drops_in_attention(self, info: NodeInfo, context: Context) -> bool:
        return dropout.applies(info, context)


CPU = Cpu()
