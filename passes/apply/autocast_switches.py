"""Keep autocast away from the nodes that the plan decided, and on for those that rely on it.

The graph switches autocast itself and puts the caller's state back at its end. So it computes the
same wherever it runs, as the backward of an autograd.Function must, outside the autocast block.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from amp_fx.passes.graph import autocast
from amp_fx.passes.graph.autocast import AutocastScope
from amp_fx.passes.graph.nodes import VIEWS, NodeInfo, NodeInfos
from amp_fx.passes.plan import Plan
from amp_fx.policy import Role, ops

_SWITCH_KEY = "amp_fx_switch"
_UNAFFECTED = VIEWS | ops.CAST | ops.METADATA


def insert(
    gm: fx.GraphModule,
    infos: NodeInfos,
    scopes: dict[fx.Node, AutocastScope],
    plan: Plan,
    is_subgraph: bool,
) -> None:
    """Insert the calls that switch autocast off and on, for each device of the graph."""
    planned = {n for n, d in zip(infos, plan.decisions, strict=True) if d.role is not Role.KEEP}
    planned = {node for node in planned if infos[node].op not in _UNAFFECTED}
    switches_itself = any(_SWITCH_KEY in node.meta for node in infos)  # after an earlier rewrite
    if planned or (is_subgraph and not switches_itself):
        devices = {info.device.type for info in infos.values() if info.device is not None}
        for device in sorted(devices):
            _switch(gm.graph, device, infos, scopes, planned)


def _needs_traced_state(info: NodeInfo) -> bool:
    computes = bool(info.floats) and info.op not in _UNAFFECTED and info.node.op != "output"
    return computes or autocast.changes_state(info.node)


def _switch(
    graph: fx.Graph,
    device: str,
    infos: NodeInfos,
    scopes: dict[fx.Node, AutocastScope],
    planned: set[fx.Node],
) -> None:
    nodes = [node for node in graph.nodes if node in infos]
    first, last = scopes[nodes[0]].on(device), scopes[nodes[-1]].on(device)
    if first is None:
        return
    saved: dict[Callable[..., Any], fx.Node] = {}  # the caller's state, by its setter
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
        state = scopes[node].on(device)
        assert state is not None
        if node in planned:
            wanted = False
        elif _needs_traced_state(infos[node]) or (node.op == "output" and last != first):
            wanted = state.enabled
        else:
            continue
        if wanted and first.enabled and torch.set_autocast_dtype not in saved:
            call(torch.set_autocast_dtype, torch.get_autocast_dtype, state.dtype, node)
        if wanted != live:
            call(torch.set_autocast_enabled, torch.is_autocast_enabled, wanted, node)
        live = wanted
        if autocast.changes_state(node):
            after = scopes[nodes[index + 1]].on(device)
            live = after is not None and after.enabled
    if last == first:
        with graph.inserting_before(nodes[-1]):
            for setter, value in saved.items():
                graph.call_function(setter, (device, value))
