"""The steps of ``freeze=True``, which take the work on weights out of a rewritten Dynamo graph."""

from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.custom_ops import experts, linear_cross_entropy
from amp_fx.options import Options
from amp_fx.passes import pipeline
from amp_fx.passes.cpu import frozen_projections
from amp_fx.passes.graph import aliasing, editing, examples, nodes, walks
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.frozen import Form, FrozenGraph, with_input
from amp_fx.passes.plan import Plan
from amp_fx.policy import formats, ops

# The ops that cast their second argument themselves, with the position of that dtype.
_CASTING_OPS: dict[Any, int] = {experts.OP: 3, linear_cross_entropy.OP: 9}


def run(graph: FrozenGraph, plan: Plan, options: Options) -> None:
    """Replace the casts, the quantization and the packing of weights by new inputs."""
    for node in graph.calls(*_CASTING_OPS):
        _cast_before(graph, node)
    for kernel in pipeline.KERNELS.values():
        if kernel.freeze is not None:
            kernel.freeze(graph, plan, options)
    for node in [node for node in graph.gm.graph.nodes if node.users]:
        if examples.is_float(node) and tensor(node).dtype in formats.HALF:
            _freeze_cast(graph, node)
    for node in list(graph.gm.graph.nodes):
        _upcast_after_lookup(graph, node)
    frozen_projections.merge(graph, plan, options)
    graph.erase_replaced()


def _cast_before(graph: FrozenGraph, node: fx.Node) -> None:
    weight, dtype = node.args[1], node.args[_CASTING_OPS[node.target]]
    if graph.chain(weight) and tensor(weight).dtype == torch.float32 and dtype in formats.HALF:
        with editing.inserting(graph.gm, node) as new:
            node.update_arg(1, new.proxy(weight).to(dtype).node)


def _freeze_cast(graph: FrozenGraph, cast: fx.Node) -> None:
    """Replace the downcast of a view of a weight by that view of the whole weight's 16-bit copy."""
    if nodes.of(cast).op not in ops.CAST or not (chain := graph.chain(cast)):
        return
    _, *views, weight = chain
    if any(nodes.of(each).dtype != torch.float32 for each in chain[1:]):
        return
    readers = walks.ends(cast, lambda each: nodes.of(each).op in nodes.VIEWS)
    is_operand = all(
        nodes.of(each).op in ops.MATRIX or nodes.of(each).is_custom for each in readers
    )
    is_dense = not views or compat.same_strides(tensor(cast), tensor(cast.args[0]))
    if aliasing.may_be_written(cast) or not (is_operand or (is_dense and _is_whole(cast, weight))):
        return
    value = graph.input((weight, Form(tensor(cast).dtype)))
    with editing.inserting(graph.gm, cast) as new:
        for view in reversed(views):
            value = new.create_node(view.op, view.target, *with_input(view, value))
    cast.replace_all_uses_with(value)
    graph.discard(cast)


def _is_whole(view: fx.Node, weight: fx.Node) -> bool:
    return compat.known_equal(tensor(view).numel(), tensor(weight).numel())


def _upcast_after_lookup(graph: FrozenGraph, node: fx.Node) -> None:
    """Upcast the rows that an embedding reads of a 16-bit table, instead of the table."""
    if not examples.is_float(node) or nodes.of(node).op != "embedding":
        return
    (upcast, *_), result = nodes.of(node).floats, tensor(node)
    table = nodes.first_input(upcast)
    if table in graph.inputs and nodes.is_pure_cast(nodes.of(upcast)):
        graph.replace(node, upcast, table)
        users = list(node.users)
        node.meta[examples.DYNAMO] = compat.retyped(result, tensor(table).dtype)
        with editing.inserting(graph.gm, node.next, like=node) as new:
            rows = new.proxy(node).to(result.dtype).node
        for user in users:
            user.replace_input_with(node, rows)
