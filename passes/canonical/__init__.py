"""Bring a graph to the form that is planned: composites opened, written-out attention as one op."""

from torch import fx

from amp_fx.passes.canonical import fusing
from amp_fx.passes.context import Context
from amp_fx.passes.identify import Steps
from amp_fx.passes.inline import inline


def run(gm: fx.GraphModule, context: Context) -> tuple[Steps, dict[str, str]]:
    """The nodes of the new graph and, by node name, why an attention stayed written out."""
    steps = inline(gm, context)
    options = context.options.planned
    # Other backends may differentiate twice, which no fused attention kernel can.
    is_wanted = options.inner == "inductor" and not options.policy.mimics_autocast
    if not (is_wanted or options.forces_triton):
        return steps, {}
    changed, refusals = fusing.fuse(gm, steps, context)
    return inline(gm, context) if changed else steps, refusals
