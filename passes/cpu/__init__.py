"""The CPU device: our C++ kernels, and the rewrites that make Inductor's C++ faster."""

from torch import fx

from amp_fx.autotune import OURS
from amp_fx.passes import experts
from amp_fx.passes.canonical import chunked_loss
from amp_fx.passes.cpu import (
    attention,
    byte_masks,
    channel_norms,
    concatenations,
    convolutions,
    int8_linears,
    int8_projections,
    layouts,
    machine,
    matmuls,
    operands,
    packed_weights,
    pooling,
    projections,
    tied_weights,
)
from amp_fx.passes.device import AtenPass, AtenPassContext, Device
from amp_fx.passes.graph import aten_graph as g
from amp_fx.passes.graph import editing
from amp_fx.policy import ops

_KERNELS = (
    experts.KERNEL,
    chunked_loss.KERNEL,
    int8_linears.KERNEL,
    attention.DROPOUT_KERNEL,
    matmuls.KERNEL,
    attention.KERNEL,
    convolutions.KERNEL,
    pooling.KERNEL,
    packed_weights.KERNEL,
)
MATCHERS = {op: match for kernel in _KERNELS for op, match in kernel.matchers.items()}


def _key(context: AtenPassContext) -> str | None:
    has_work = any(decision.op in ops.MATRIX for decision in context.decisions.values())
    on_cpu = not context.devices or any(device.type == "cpu" for device in context.devices)
    if not (has_work and on_cpu and machine.chooses_kernels(context.options)):
        return None
    fixed = [tag for tag, decision in context.decisions.items() if decision.is_fixed]
    return f"{machine.Setup.now(context.options.kernels == OURS)} {context.parameters} {fixed}"


def choose_kernels(graph: fx.Graph, context: AtenPassContext) -> None:
    """Autotune each node that one of our kernels matches, and put in the fastest."""
    setup = machine.Setup.now(context.options.kernels == OURS)
    for node in [node for node in graph.nodes if node.target in MATCHERS and node.users]:
        if context.is_fixed(node):
            continue
        if found := packed_weights.match(node) or MATCHERS[node.target](node, setup):
            context.record(node, *found.choose(OURS if setup.forced else None))
    editing.erase_unused(filter(g.is_view, graph.nodes))  # matchers leave unused views
    layouts.propagate(graph)


CPU = Device(
    kernels=_KERNELS,
    joint_passes=(
        AtenPass(operands.mark_weights, _key),
        AtenPass(concatenations.cast_before_cat, _key),
        AtenPass(projections.merge_projections, _key),
        AtenPass(tied_weights.merge_tied_gradients, _key),
        int8_linears.FUSE_ACTIVATIONS,
        int8_projections.SHARE_INPUTS,
        AtenPass(choose_kernels, _key),
        AtenPass(byte_masks.save_masks_as_bytes, _key),
    ),
    post_grad_passes=(channel_norms.PERMUTE,),
)
