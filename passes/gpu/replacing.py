"""Put one of our ops in the place of a match."""

import operator
from typing import Any

import torch
from torch import fx

from amp_fx import compat, sources, triton_kernels
from amp_fx.passes import examples, layout
from amp_fx.passes.examples import tensor
from amp_fx.passes.gpu.reading import ATTENTION, Match, Reader

_INHERITED = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom", "recompute")


def replace(gm: fx.GraphModule, found: Match, reader: Reader) -> None:
    getattr(triton_kernels, found.op)  # imported here, outside any trace
    graph, anchor = gm.graph, found.result
    before, tracer = anchor.prev, fx.proxy.GraphAppendingTracer(graph)
    known: dict[fx.Node, Any] = {}  # example values that must not be computed by running the op
    with graph.inserting_before(anchor):
        given = found.arguments.values()
        arguments = [fx.Proxy(arg, tracer) if isinstance(arg, fx.Node) else arg for arg in given]
        op = getattr(torch.ops.amp_fx, found.op).default
        call = tracer.create_proxy("call_function", op, (*arguments, sources.digest()), {})
        if found.op == ATTENTION:
            known[call.node] = tensor(anchor)
            is_free = layout.only_merges_heads(anchor, reader.op)
            result = call if is_free else layout.restore(call, tensor(anchor))
            if reader.plan[found.core[0]].mutable and reader.steps[found.core[0]].differentiable:
                result = result.neg().neg()  # a copy for backward, which Inductor does not drop
            new = {anchor: result.node}
        else:
            new = {}
            for node in (anchor, *found.views):
                narrow = compat.retyped(tensor(node), found.arguments["out_dtype"])
                node.meta[str(examples.key_of(node))] = narrow
            outputs = [anchor, *filter(None, [found.total])]
            known[call.node] = [tensor(old) for old in outputs]
            for index, old in enumerate(outputs):
                item = tracer.create_proxy("call_function", operator.getitem, (call, index), {})
                value = tensor(old)
                is_plain = layout.dense_order(value) == list(range(value.dim()))
                new[old] = (item if is_plain else layout.restore(item, value)).node

    while (before := before.next) is not anchor:
        _describe(gm, before, found.core[0], known.get(before))
        reader.position[before] = reader.position[anchor]
    _retire(graph, found, reader, new)


def _describe(gm: fx.GraphModule, node: fx.Node, like: fx.Node, value: Any) -> None:
    node.meta.update({key: like.meta[key] for key in _INHERITED if key in like.meta})
    if value is None:
        mode = compat.fake_mode_of(examples.value_of(like))
        assert mode is not None
        with compat.without_guards(mode):
            value = examples.evaluate(gm, node, mode)
    node.meta[str(examples.key_of(like))] = value


def _retire(graph: fx.Graph, found: Match, reader: Reader, new: dict[fx.Node, fx.Node]) -> None:
    spare = {*found.inside, *found.absorbed, *found.casts, *new}
    for node in (*spare, *found.views):
        for check in set(node.users) - set(reader.readers(node)):
            graph.erase_node(check)
    for cast in found.casts:
        cast.replace_all_uses_with(reader.source(cast))
    for old, stand_in in new.items():
        old.replace_all_uses_with(stand_in)
    while unread := [node for node in spare if not node.users]:
        for node in unread:
            spare |= {
                n for n in node.all_input_nodes if n not in reader.steps and n.op != "get_attr"
            }
            spare.remove(node)
            graph.erase_node(node)
