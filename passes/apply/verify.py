"""Check each graph after our last edit of it, before anything compiles it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.errors import AmpFxError
from amp_fx.passes.graph import aten_graph, examples
from amp_fx.passes.graph.nodes import NodeInfos
from amp_fx.passes.plan import Plan
from amp_fx.policy import Role, ops


def verify(
    gm: fx.GraphModule, infos: NodeInfos, plan: Plan, dtype: dict[fx.Node, torch.dtype]
) -> None:
    """Check Dynamo's graph against its plan. `dtype` has the dtypes that `apply` knew."""

    def dtypes_of(nodes: Sequence[fx.Node]) -> set[torch.dtype]:
        """The floating dtypes of `nodes`. One that a kernel added has only its example value."""
        added = [examples.tensor(node) for node in nodes if node not in dtype and node not in infos]
        floats = {value.dtype for value in added if value is not None and value.is_floating_point()}
        return floats | {dtype[node] for node in nodes if node in dtype}

    _lint(gm.graph)
    decisions = dict(zip(infos, plan.decisions, strict=True))
    for node in gm.graph.nodes:
        found = dtypes_of(node.all_input_nodes)
        if node not in infos:
            if node.target == "to" and node in dtype and found == {node.args[1]}:
                _fail(node, "casts a value to the dtype that it has")
            continue
        info, decision = infos[node], decisions[node]
        if node.op == "output":
            traced = {infos[arg].dtype for arg in info.floats} - {None}
            if found != traced:
                _fail(node, f"returns {found} where the traced graph returns {traced}")
        elif decision.assigned:
            if not decision.kernel:
                _fail(node, f"is planned in {decision.dtype} but has no kernel")
        elif decision.kernel:
            call = node
            while getattr(call.target, "namespace", None) != "amp_fx" and call.all_input_nodes:
                call = call.all_input_nodes[0]
            given = dtypes_of(call.all_input_nodes[:2])
            if call.op.startswith("call") and info.op in ops.MATRIX and given != {decision.dtype}:
                _fail(node, f"is planned in {decision.dtype} but its kernel gets {given}")
        elif decision.role is Role.LOW and info.op not in ops.NORM:
            if info.op in ops.ATTENTION:  # its mask may be wider
                found = dtypes_of([info.argument(0, "query"), info.argument(1, "key")])
            if found != {decision.dtype}:
                _fail(node, f"is planned in {decision.dtype} but gets {found}")
        elif decision.role is Role.LOW_INPUTS and found - {torch.float32}:
            _fail(node, f"is planned with a float32 result but gets {found}")


def verified(edits: Sequence[Callable[[fx.Graph], None]]) -> Callable[[fx.Graph], None]:
    """Wrap passes over an Inductor graph in a check of its results' dtypes and aliasing."""

    def run(graph: fx.Graph) -> None:
        before = _results(graph)
        for edit in edits:
            edit(graph)
        _lint(graph)
        owners: dict[fx.Node, fx.Node] = {}
        for (node, kind, memory), (_, old_kind, old_memory) in zip(
            _results(graph), before, strict=True
        ):
            if kind[0] != old_kind[0] or not compat.same_shape(kind[1], old_kind[1]):
                _fail(node, f"returns {kind} in the place of {old_kind}")
            if owners.setdefault(memory, old_memory) is not old_memory or (
                memory.op == "placeholder" and memory is not old_memory
            ):
                _fail(node, "returns memory that it shares, where it had its own")

    return run


def _results(graph: fx.Graph) -> list[tuple[fx.Node, tuple[Any, Any], fx.Node]]:
    """Each tensor that is returned, its dtype and shape, and the node that made its memory."""
    nodes: list[fx.Node] = []
    fx.map_arg(graph.output_node().args, nodes.append)
    found = []
    for node in nodes:
        if isinstance(value := examples.value_of(node), torch.Tensor):
            memory = node
            while (base := aten_graph.viewed(memory)) is not None:
                memory = base
            found.append((node, (value.dtype, value.shape), memory))
    return found


def _lint(graph: fx.Graph) -> None:
    try:
        graph.lint()
    except RuntimeError as error:
        raise AmpFxError(f"A bug in amp_fx: after the rewrite, {error}") from error


def _fail(node: fx.Node, fault: str) -> None:
    raise AmpFxError(f"A bug in amp_fx: after the rewrite, node {node.name} {fault}.")
