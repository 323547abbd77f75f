"""The kernels that Inductor generates for a graph, and the casts that are fused into each."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import fx

from amp_fx import compat
from amp_fx.compat import provenance
from amp_fx.inner import Inner
from amp_fx.options import Options
from amp_fx.passes.plan import Plan
from amp_fx.policy import formats
from amp_fx.report.data import Cast, Graph, Kernel


def generate(
    gm: fx.GraphModule, inputs: Sequence[Any], options: Options, plan: Plan
) -> tuple[list[provenance.Program], Plan]:
    """Compile a rewritten graph as the backend would, without running it."""
    clone = compat.clone_graph_module(gm)
    with provenance.generated(clone) as programs:
        return programs, Inner(clone, inputs, options, plan).compile()[1]


def attach(graph: Graph, programs: Sequence[provenance.Program]) -> Graph:
    """Add the kernels to a graph. A subgraph gets only the kernels that name one of its nodes."""
    is_body, prefix = bool(graph.path), f"{graph.path}/"
    kernels = []
    for program in sorted(programs, key=lambda program: program.phase == "backward"):
        for name, sources in program.launches:
            nodes = tuple(node.name for node in graph.nodes if prefix + node.name in sources)
            casts = tuple(cast.name for cast in graph.casts if prefix + cast.name in sources)
            if nodes or casts or not is_body:
                kernels.append(Kernel(name, program.phase, nodes, casts))
    fused = {cast for kernel in kernels for cast in kernel.casts}
    others = [cast for cast in graph.casts if cast.name not in fused]
    kernels = [_with_own_casts(kernel, graph, others) for kernel in kernels]
    placed = [
        dataclasses.replace(
            cast, kernels=tuple(dict.fromkeys(k.name for k in kernels if cast.name in k.casts))
        )
        for cast in graph.casts
    ]
    generated = {} if is_body else {program.phase: program.code for program in programs}
    return dataclasses.replace(
        graph, kernels=tuple(kernels), casts=tuple(placed), generated=generated
    )


def _with_own_casts(kernel: Kernel, graph: Graph, casts: Sequence[Cast]) -> Kernel:
    """Give an amp_fx op the casts that it does itself: of its operands, and of its result.

    The op has the name of the last node that it replaced, which may be an activation or a cast.
    """
    if "amp_fx." not in kernel.name or kernel.phase != "forward":
        return kernel
    named = {*kernel.nodes, *(cast.value for cast in graph.casts if cast.name in kernel.casts)}
    nodes = {node.name: node for node in graph.nodes}
    chain = [node for node in graph.nodes if node.name in named][-1:]
    while chain and not chain[-1].flops and len(chain[-1].inputs) == 1:
        chain.append(nodes[chain[-1].inputs[0]])
    if not chain or not chain[-1].flops:
        return kernel
    names = tuple(node.name for node in reversed(chain))
    own = [
        cast.name
        for cast in casts
        if (names[0] in cast.readers if formats.is_low(cast.dtype_out) else cast.value in names)
    ]
    return Kernel(kernel.name, kernel.phase, names, (*kernel.casts, *own))
