"""Every step, in order, for all three graphs: Dynamo's, and Inductor's joint and post-grad ones."""

import dataclasses
import functools
import weakref

from torch import fx

from amp_fx.options import Options
from amp_fx.passes import saving
from amp_fx.passes.apply import autocast_switches, casts, sliced_casts
from amp_fx.passes.apply.subgraphs import Subgraphs
from amp_fx.passes.apply.verify import verify
from amp_fx.passes.canonical import causal_masks, fuse_attention, grouped_queries
from amp_fx.passes.canonical.inline import inline
from amp_fx.passes.context import Context
from amp_fx.passes.devices import DEVICES
from amp_fx.passes.graph import autocast, nodes
from amp_fx.passes.graph.caller import Caller
from amp_fx.passes.graph.known_tensors import Inputs, KnownTensors
from amp_fx.passes.plan import Plan, planner, surroundings

KERNELS = {kernel.name: kernel for device in DEVICES.values() for kernel in device.kernels}

# Not in gm.meta, which is pickled into Inductor's cache keys.
PLANS: weakref.WeakKeyDictionary[fx.GraphModule, Plan] = weakref.WeakKeyDictionary()


def run(gm: fx.GraphModule, options: Options, caller: Caller | None = None) -> Plan:
    """Rewrite `gm` in place. Its nodes must have example values.

    Pass the `caller` that was captured for it to plan a copy of a graph again, at any later time.
    """
    caller = caller or Caller.capture(gm, target=options.target)
    context = Context.of(options, caller, DEVICES)
    with caller.restored():
        plan = rewrite(Subgraphs(), grouped_queries.flash_is_enabled(gm), gm, context, {})
    warnings, partial_rules = tuple(context.warnings), frozenset(context.partial_rules)
    PLANS[gm] = plan = dataclasses.replace(plan, warnings=warnings, partial_rules=partial_rules)
    return plan


def rewrite(
    subgraphs: Subgraphs, has_flash: bool, gm: fx.GraphModule, context: Context, inputs: Inputs
) -> Plan:
    """Rewrite Dynamo's graph, or the body of a higher-order op in it."""
    # Canonicalize.
    infos = inline(gm, context)
    context = context.for_graph(infos)
    saving.warn_if_idle(context)
    if not context.is_subgraph:
        surroundings.note_rules(gm, context.caller.exit)
        saving.warn_if_idle(context)
    known = KnownTensors(gm, infos, inputs)
    changed = causal_masks.drop(gm, infos, known, context)
    fused, unfused = fuse_attention.fuse(gm, infos, known if has_flash else None, context)
    if changed or fused:
        known.erase_unread()
        infos = inline(gm, context)
    grouped = grouped_queries.group(gm, infos, context) if has_flash else {}
    infos = nodes.describe_all(gm) if grouped else infos
    # Plan. No later step changes a precision.
    scopes = autocast.track(gm.graph, context.scope)
    plan = planner.make(infos, scopes, context)
    plan = plan.changed({name: {"kernel_reason": reason} for name, reason in unfused.items()})
    repeated = grouped_queries.in_float32(grouped, infos, plan, context)
    plan = causal_masks.with_notes(plan, infos)
    # Apply.
    dtypes = casts.insert(gm, infos, plan)
    grouped_queries.repeat_again(gm, repeated)
    rewrite_body = functools.partial(rewrite, subgraphs, has_flash)
    bodies = subgraphs.rewrite(gm, infos, scopes, known, context, rewrite_body)
    autocast_switches.insert(gm, infos, scopes, plan, context.is_subgraph)
    # Put in the kernels that autograd must see.
    for kernel in KERNELS.values():
        if kernel.install is not None:
            plan = kernel.install(gm, infos, plan, context)
    if bodies:  # they may have stopped reading a mask
        known.erase_unread()
    verify(gm, infos, plan, dtypes)
    gm.recompile()
    return dataclasses.replace(plan, subgraphs=bodies, freezes=context.freezes)


# Forward and backward are one graph here, and every spelling of a matmul is one ATen op.
JOINT = (
    *(each for device in DEVICES.values() for each in device.joint_passes),
    sliced_casts.MERGE,  # last, for the casts that no kernel absorbed
)

# Forward and backward are separate graphs here.
POST_GRAD = tuple(each for device in DEVICES.values() for each in device.post_grad_passes)
