"""Have the matmul that makes a gradient write float32, instead of 16 bits and then a cast.

This runs on Inductor's backward graph.
"""

import torch
from torch import fx

from amp_fx import compat
from amp_fx.compat import gpu
from amp_fx.passes.device import AtenPassContext
from amp_fx.passes.gpu.casts import is_backward, is_gpu_cast, is_only_returned
from amp_fx.passes.graph.aten_graph import CONVERT, aten, past_views, value
from amp_fx.policy import formats


def half_types() -> tuple[torch.dtype, ...]:
    """The dtypes that this applies to. cuBLAS cannot accumulate in float16 and write float32."""
    return (torch.bfloat16,) if torch.backends.cuda.matmul.allow_fp16_accumulation else formats.HALF


def write_float32(graph: fx.Graph, _: AtenPassContext) -> None:
    if not is_backward(graph) or (float32_mm := gpu.float32_mm()) is None:
        return
    for cast in graph.find_nodes(op="call_function", target=CONVERT):
        # Where anything else reads the cast, Inductor fuses it, and 16 bits are fewer to move.
        if not is_gpu_cast(cast) or not is_only_returned(cast):
            continue
        matmul, views = past_views(cast.all_input_nodes[0], whole=True)
        if matmul.target is not aten.mm.default or value(matmul).dtype not in half_types():
            continue
        chain = [matmul, *views]
        if any(len(node.users) > 1 for node in chain):
            continue
        matmul.target, matmul.args = float32_mm, (*matmul.args, torch.float32)
        for node in chain:
            node.meta["val"] = compat.retyped(value(node), torch.float32)
            node.meta.pop("tensor_meta", None)
            node.meta.pop("eager_input_vals", None)
        cast.replace_all_uses_with(chain[-1])
        graph.erase_node(cast)
