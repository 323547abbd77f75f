"""Every step, in order, for all three graphs: Dynamo's, and Inductor's joint and post-grad ones."""

import dataclasses
import functools
import weakref

from torch import fx

from amp_fx.options import Options
from amp_fx.passes.apply import autocast_switches, casts, sliced_casts
from amp_fx.passes.apply.subgraphs import Subgraphs
from amp_fx.passes.apply.verify import verify
from amp_fx.passes.canonical import fuse_attention
from amp_fx.passes.canonical.inline import inline
from amp_fx.passes.context import Context
from amp_fx.passes.devices import DEVICES
from amp_fx.passes.graph import autocast
from amp_fx.passes.graph.caller import Caller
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
        plan = rewrite(Subgraphs(), gm, context)
    warnings, partial_rules = tuple(context.warnings), frozenset(context.partial_rules)
    PLANS[gm] = plan = dataclasses.replace(plan, warnings=warnings, partial_rules=partial_rules)
    return plan


def rewrite(subgraphs: Subgraphs, gm: fx.GraphModule, context: Context) -> Plan:
    """Rewrite Dynamo's graph, or the body of a higher-order op in it."""
    # Canonicalize.
    infos = inline(gm, context)
    context = context.for_graph(infos)
    if not context.is_subgraph:
        surroundings.note_rules(gm, context.caller.exit)
    changed, unfused = fuse_attention.fuse(gm, infos, context)
    infos = inline(gm, context) if changed else infos
    # Plan. No later step changes a precision.
    scopes = autocast.track(gm.graph, context.scope)
    plan = planner.make(infos, scopes, context)
    plan = plan.changed({name: {"kernel_reason": reason} for name, reason in unfused.items()})
    # Apply.
    dtypes = casts.insert(gm, infos, plan)
    bodies = subgraphs.rewrite(gm, infos, scopes, context, functools.partial(rewrite, subgraphs))
    autocast_switches.insert(gm, infos, scopes, plan, context.is_subgraph)
    # Put in the kernels that autograd must see.
    for kernel in KERNELS.values():
        if kernel.install is not None:
            plan = kernel.install(gm, infos, plan, context)
    verify(gm, infos, plan, dtypes)
    gm.recompile()
    return dataclasses.replace(plan, subgraphs=bodies)


# Forward and backward are one graph here, and every spelling of a matmul is one ATen op.
JOINT = (
    *(each for device in DEVICES.values() for each in device.joint_passes),
    sliced_casts.MERGE,  # last, for the casts that no kernel absorbed
)

# Forward and backward are separate graphs here.
POST_GRAD = tuple(each for device in DEVICES.values() for each in device.post_grad_passes)
