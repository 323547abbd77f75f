"""Every step, in order, for all three graphs: Dynamo's, and Inductor's joint and post-grad ones."""

import dataclasses
import functools
import weakref

from torch import fx

from amp_fx.options import Options
from amp_fx.passes.apply import autocast_switches, casts, sliced_casts
from amp_fx.passes.apply.subgraphs import Subgraphs
from amp_fx.passes.apply.verify import verify
from amp_fx.passes.canonical import experts, fusing
from amp_fx.passes.canonical.inline import inline
from amp_fx.passes.context import Context
from amp_fx.passes.cpu import CPU
from amp_fx.passes.gpu import GPU
from amp_fx.passes.graph import autocast, exits
from amp_fx.passes.graph.caller import Caller
from amp_fx.passes.plan import Plan, planner, surroundings

DEVICES = {"cpu": CPU, "cuda": GPU}

# Not in gm.meta, which is pickled into Inductor's cache keys.
PLANS: weakref.WeakKeyDictionary[fx.GraphModule, Plan] = weakref.WeakKeyDictionary()


def run(gm: fx.GraphModule, options: Options, caller: Caller | None = None) -> Plan:
    """Rewrite `gm` in place. Its nodes must have example values.

    Pass the `caller` that was captured for it to plan a copy of a graph again, at any later time.
    """
    context = Context.of(options, caller or Caller.capture(gm), DEVICES)
    PLANS[gm] = plan = dataclasses.replace(
        rewrite(Subgraphs(), gm, context),
        warnings=tuple(context.warnings),
        partial_rules=frozenset(context.partial_rules),
    )
    return plan


def rewrite(subgraphs: Subgraphs, gm: fx.GraphModule, context: Context) -> Plan:
    """Dynamo's graph, or the body of a higher-order op in it."""
    # Canonicalize.
    infos = inline(gm, context)
    context = context.for_graph(infos)
    if not context.is_subgraph:
        surroundings.note_rules(gm, context.caller.exit or exits.Exit())
    changed, unfused = fusing.fuse(gm, infos, context)
    infos = inline(gm, context) if changed else infos
    # Plan. No later step changes a precision.
    scopes = autocast.track(gm.graph, context.scope)
    plan = planner.make(infos, scopes, context)
    plan = plan.changed({name: {"kernel_reason": reason} for name, reason in unfused.items()})
    plan = experts.lower(infos, scopes, plan, context)
    # Apply.
    dtypes = casts.insert(gm, infos, plan)
    bodies = subgraphs.rewrite(gm, infos, scopes, context, functools.partial(rewrite, subgraphs))
    autocast_switches.insert(gm, infos, scopes, plan, context.is_subgraph)
    # The kernels that must be chosen before autograd sees the graph.
    plan = GPU.products_with_float32_results(gm, infos, plan, context)
    plan = GPU.eight_bit_layers(gm, infos, plan, context)
    plan = GPU.triton_kernels(gm, infos, plan, context)
    GPU.gradients_of_lost_rows(gm, infos, plan)
    plan = CPU.eight_bit_layers(gm, infos, plan, context)
    plan = CPU.attention_with_dropout(gm, infos, plan, context)
    verify(gm, infos, plan, dtypes)
    gm.recompile()
    return dataclasses.replace(plan, subgraphs=bodies)


# Forward and backward in one graph, where every spelling of a product is one ATen op.
JOINT = (
    CPU.find_weights,
    CPU.round_before_concatenating,
    CPU.merge_projections,
    CPU.merge_tied_gradients,
    CPU.fuse_int8_activations,
    CPU.choose_kernels,
    CPU.save_masks_as_bytes,
    sliced_casts.MERGE,  # last, for the casts that no kernel absorbed
)

# Forward and backward apart. Each of Inductor's graphs is verified after our last pass over it.
POST_GRAD = (
    GPU.float32_weight_gradients,
    GPU.batch_weight_casts,
)
