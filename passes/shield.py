"""Keep autocast away from the nodes that the plan decided, and on for those that rely on it.

The graph switches autocast itself and puts the caller's state back at its end. So it computes the
same wherever it runs, as the backward of an autograd.Function must, outside the autocast block.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from amp_fx.passes import regions
from amp_fx.passes.identify import ITEM, Step, Steps
from amp_fx.passes.plan import Plan
from amp_fx.passes.regions import Region
from amp_fx.policy import Role, ops

_SWITCH_KEY = "amp_fx_switch"
_UNAFFECTED = ops.ANY_VIEW | ops.CAST | ops.METADATA | {ITEM}


def shield(
    gm: fx.GraphModule, steps: Steps, where: dict[fx.Node, Region], plan: Plan, is_subgraph: bool
) -> None:
    planned = {n for n, d in zip(steps, plan.decisions, strict=True) if d.role is not Role.KEEP}
    planned = {node for node in planned if steps[node].op not in _UNAFFECTED}
    switches_itself = any(_SWITCH_KEY in node.meta for node in steps)  # after an earlier rewrite
    if planned or (is_subgraph and not switches_itself):
        devices = {step.device.type for step in steps.values() if step.device is not None}
        for device in sorted(devices):
            _switch(gm.graph, device, steps, where, planned)


def _needs_traced_state(step: Step) -> bool:
    computes = bool(step.floats) and step.op not in _UNAFFECTED and step.node.op != "output"
    return computes or regions.changes_state(step.node)


def _switch(
    graph: fx.Graph, device: str, steps: Steps, where: dict[fx.Node, Region], planned: set[fx.Node]
) -> None:
    nodes = [node for node in graph.nodes if node in steps]
    first, last = where[nodes[0]].on(device), where[nodes[-1]].on(device)
    if first is None:
        return
    saved: dict[
        Callable[..., Any], fx.Node
    ] = {}  # by the function that puts each part of the state back
    start = next(node for node in graph.nodes if node.op != "placeholder")

    def call(setter: Any, getter: Any, value: Any, before: fx.Node) -> None:
        nonlocal start
        if first.enabled and setter not in saved:
            with graph.inserting_before(start):
                start = saved[setter] = graph.call_function(getter, (device,))
        with graph.inserting_before(before):
            graph.call_function(setter, (device, value)).meta[_SWITCH_KEY] = True

    live: bool | None = None if first.enabled else False  # None: whatever the caller has
    for index, node in enumerate(nodes):
        state = where[node].on(device)
        assert state is not None
        if node in planned:
            wanted = False
        elif _needs_traced_state(steps[node]) or (node.op == "output" and last != first):
            wanted = state.enabled
        else:
            continue
        if wanted and first.enabled and torch.set_autocast_dtype not in saved:
            call(torch.set_autocast_dtype, torch.get_autocast_dtype, state.dtype, node)
        if wanted != live:
            call(torch.set_autocast_enabled, torch.is_autocast_enabled, wanted, node)
        live = wanted
        if regions.changes_state(node):
            after = where[nodes[index + 1]].on(device)
            live = after is not None and after.enabled
    if last == first:
        with graph.inserting_before(nodes[-1]):
            for setter, value in saved.items():
                graph.call_function(setter, (device, value))
