"""The rewrite of one graph and its subgraphs, step by step."""

import dataclasses
import functools
import weakref

from torch import fx

from amp_fx.options import Options
from amp_fx.passes import canonical, cpu, gpu, low_inputs, regions
from amp_fx.passes import plan as planning
from amp_fx.passes.apply import apply
from amp_fx.passes.context import Context
from amp_fx.passes.plan import Plan
from amp_fx.passes.shield import shield
from amp_fx.passes.sites import Sites
from amp_fx.passes.subgraphs import Subgraphs
from amp_fx.passes.verify import verify

# Not in gm.meta, which is pickled into Inductor's cache keys.
PLANS: weakref.WeakKeyDictionary[fx.GraphModule, Plan] = weakref.WeakKeyDictionary()


def run(gm: fx.GraphModule, options: Options) -> Plan:
    """Rewrite `gm` in place. Its nodes must have example values."""
    context = Context(options, regions.ambient(), Sites(gm))
    plan = _rewrite(Subgraphs(), gm, context)
    PLANS[gm] = plan = dataclasses.replace(plan, warnings=tuple(context.warnings))
    return plan


def _rewrite(subgraphs: Subgraphs, gm: fx.GraphModule, context: Context) -> Plan:
    steps, unfused = canonical.run(gm, context)
    where = regions.track(gm.graph, context.region)
    plan = planning.make(steps, where, context)
    plan = plan.changed({name: {"kernel_reason": reason} for name, reason in unfused.items()})
    dtypes = apply(gm, steps, plan)
    bodies = subgraphs.rewrite(gm, steps, where, context, functools.partial(_rewrite, subgraphs))
    shield(gm, steps, where, plan, context.is_subgraph)
    for choose in (low_inputs.lower, gpu.choose, cpu.choose):
        plan = choose(gm, steps, plan, context)
    verify(gm, steps, plan, dtypes)
    gm.recompile()
    return dataclasses.replace(plan, subgraphs=bodies)
