"""Have the matmul that makes a gradient write float32, instead of 16 bits and then a cast.

Runs on Inductor's backward graph.
"""

import torch
from torch import fx

from amp_fx import compat
from amp_fx.compat import gpu
from amp_fx.passes.gpu import aten_graphs
from amp_fx.passes.gpu.aten_graphs import aten, value


def widen(graph: fx.Graph, half_types: frozenset[torch.dtype]) -> None:
    if not aten_graphs.is_backward(graph) or (wide_mm := gpu.float32_mm()) is None:
        return
    for cast in graph.find_nodes(op="call_function", target=aten_graphs.CAST):
        # Where anything else reads the cast, Inductor fuses it, and 16 bits are fewer to move.
        if not aten_graphs.is_gpu_cast(cast) or not aten_graphs.is_only_returned(cast):
            continue
        product, views = aten_graphs.past_views(cast.all_input_nodes[0], whole=True)
        if product.target is not aten.mm.default or value(product).dtype not in half_types:
            continue
        chain = [product, *views]
        if any(len(node.users) > 1 for node in chain):
            continue
        product.target, product.args = wide_mm, (*product.args, torch.float32)
        for node in chain:
            node.meta["val"] = compat.retyped(value(node), torch.float32)
            node.meta.pop("tensor_meta", None)
            node.meta.pop("eager_input_vals", None)
        cast.replace_all_uses_with(chain[-1])
        graph.erase_node(cast)
