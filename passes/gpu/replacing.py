"""Put one of our ops in the place of a match."""

import operator
from collections.abc import Collection

import torch
from torch import fx

from amp_fx import compat, sources, triton_kernels
from amp_fx.passes.gpu.reading import ATTENTION, Match, Reader
from amp_fx.passes.graph import editing, examples, strides
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.nodes import first_input


def replace(gm: fx.GraphModule, found: Match, reader: Reader) -> None:
    getattr(triton_kernels, found.op)  # imported here, outside any trace
    graph, anchor = gm.graph, found.result
    with editing.inserting(gm, anchor, found.core[0]) as added:
        op, known = getattr(torch.ops.amp_fx, found.op).default, added.known
        call = added.call(op, *map(added.proxy, found.arguments.values()), sources.digest())
        if found.op == ATTENTION:
            known[call.node] = tensor(anchor)
            is_free = strides.only_merges_heads(anchor, reader.op)
            result = call if is_free else strides.restore(call, tensor(anchor))
            if reader.plan[found.core[0]].mutable and reader.infos[found.core[0]].differentiable:
                result = editing.lasting_copy(result)
            new = {anchor: result.node}
        else:
            new = {}
            for node in (anchor, *found.views):
                half = compat.retyped(tensor(node), found.arguments["out_dtype"])
                node.meta[str(examples.key_of(node))] = half
            outputs = [anchor, *filter(None, [found.total])]
            known[call.node] = [tensor(old) for old in outputs]
            for index, old in enumerate(outputs):
                item = added.call(operator.getitem, call, index)
                value = tensor(old)
                is_plain = strides.dense_order(value) == list(range(value.dim()))
                new[old] = (item if is_plain else strides.restore(item, value)).node

    reader.position |= dict.fromkeys(added.nodes, reader.position[anchor])
    replaced = {*found.inside, *found.absorbed, *found.casts, *new}
    editing.erase_export_checks([*replaced, *found.views])
    for cast in found.casts:
        cast.replace_all_uses_with(first_input(cast))
    for old, replacement in new.items():
        old.replace_all_uses_with(replacement)
    erase_replaced(replaced, reader)
    for view in found.views:  # the plan knows each by its former dtype
        with graph.inserting_before(view):
            half_view = graph.node_copy(view)
        reader.position[half_view] = reader.position[view]
        view.replace_all_uses_with(half_view)
        graph.erase_node(view)


def erase_replaced(replaced: Collection[fx.Node], reader: Reader) -> None:
    """Erase those of `replaced` that are unused, and the casts that were added for them."""
    editing.erase_unused(
        replaced, lambda n: n in replaced or (n not in reader.infos and n.op != "get_attr")
    )
