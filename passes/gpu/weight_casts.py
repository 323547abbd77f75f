"""Remove the cast kernels of weights and their gradients from Inductor's post-grad graphs."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.compat import gpu
from amp_fx.passes.device import AtenPassContext
from amp_fx.passes.graph import aten_graph as g
from amp_fx.passes.graph.aten_graph import CONVERT, aten, value
from amp_fx.policy import formats

MAX_BYTES = 64 << 20  # of 16-bit tensors that a batch makes early, or keeps late
MAX_TENSORS = 64  # two arguments each, of the 250 that Inductor allows a kernel


def half_types() -> tuple[torch.dtype, ...]:
    """The dtypes for `write_float32`. cuBLAS cannot accumulate in float16 and write float32."""
    return (torch.bfloat16,) if torch.backends.cuda.matmul.allow_fp16_accumulation else formats.HALF


def write_float32(graph: fx.Graph, _: AtenPassContext) -> None:
    """Have the matmul that makes a gradient write float32, instead of 16 bits and then a cast."""
    if not _is_backward(graph) or (float32_mm := gpu.float32_mm()) is None:
        return
    for cast in graph.find_nodes(op="call_function", target=CONVERT):
        # Where anything else reads the cast, Inductor fuses it, and 16 bits are fewer to move.
        if not _is_gpu_cast(cast) or not _is_only_returned(cast):
            continue
        matmul, views = g.past_views(g.source(cast), whole=True)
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


def batch(graph: fx.Graph, _: AtenPassContext) -> None:
    """Batch the casts into calls of ``_foreach_copy``, each of which is one kernel."""
    casts = [n for n in graph.nodes if _is_gpu_cast(n) and g.is_static(value(n))]
    for group in _groups([cast for cast in casts if _is_of_input(cast)]):
        _merge(graph, group, before=group[0])
    # A gradient that only leaves the graph is seen by nothing, DDP included, until the graph ends.
    for group in _groups([cast for cast in casts if _is_of_gradient(cast)]):
        _merge(graph, group, before=group[-1])


def _is_gpu_cast(node: fx.Node) -> bool:
    """A cast between float32 and 16 bits, on a GPU's default stream."""
    if node.target is not CONVERT or "stream" in node.meta.get("custom", {}):
        return False
    result, source = value(node), value(g.source(node))
    if not isinstance(result, torch.Tensor) or not isinstance(source, torch.Tensor):
        return False
    kinds = {result.dtype, source.dtype}
    return result.is_cuda and any(kinds == {torch.float32, half} for half in formats.HALF)


def _is_only_returned(node: fx.Node) -> bool:
    return {user.op for user in g.readers(node)} == {"output"}


def _is_backward(graph: fx.Graph) -> bool:
    return any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder"))


def _is_of_input(cast: fx.Node) -> bool:
    """Whether it downcasts a graph input for a library call, where it cannot be fused."""
    if value(cast).dtype not in formats.HALF or not cast.users:
        return False
    base, views = g.past_views(g.source(cast))
    if base.op != "placeholder" or any(len(view.all_input_nodes) > 1 for view in views):
        return False
    if any(user.op != "output" and compat.has_effects(user) for user in base.users):
        return False
    return any(g.is_library_call(node) or node.target is gpu.SCALED_MM for node in g.readers(cast))


def _is_of_gradient(cast: fx.Node) -> bool:
    if value(cast).dtype != torch.float32 or not _is_only_returned(cast):
        return False
    made_by, _ = g.past_views(g.source(cast))
    if made_by.target is operator.getitem:
        made_by = g.source(made_by)
    return g.is_library_call(made_by) and _is_backward(cast.graph)


def _groups(casts: Sequence[fx.Node]) -> Iterator[list[fx.Node]]:
    """Split casts into batches on one device, within the limits. A larger cast stays alone."""
    for device in dict.fromkeys(value(cast).device for cast in casts):
        groups: list[list[fx.Node]] = [[]]
        used = 0
        for cast in casts:
            size = 2 * value(cast).numel()
            if value(cast).device != device or size > MAX_BYTES:
                continue
            if used + size > MAX_BYTES or len(groups[-1]) == MAX_TENSORS:
                groups.append([])
                used = 0
            groups[-1].append(cast)
            used += size
        yield from (group for group in groups if len(group) > 1)


def _merge(graph: fx.Graph, casts: Sequence[fx.Node], before: fx.Node) -> None:
    sources = [g.source(cast) for cast in casts]
    with graph.inserting_before(before):
        # Only the shape and dtype of these are read, so they are never allocated.
        shapes = [_empty_like(graph, value(cast)) for cast in casts]
        copies = graph.call_function(compat.aten_op("_foreach_copy.default"), (shapes, sources))
        copies.meta["val"] = [value(cast) for cast in casts]
        items = [graph.call_function(operator.getitem, (copies, i)) for i in range(len(casts))]
    for cast, item in zip(casts, items, strict=True):
        item.meta.update(cast.meta)
        cast.replace_all_uses_with(item)
    for cast in casts:
        graph.erase_node(cast)
    compat.sort_topologically(graph)


def _empty_like(graph: fx.Graph, like: torch.Tensor) -> fx.Node:
    keywords: dict[str, Any] = {"dtype": like.dtype, "device": like.device}
    node = graph.call_function(aten.empty_strided.default, (like.shape, like.stride()), keywords)
    node.meta["val"] = like
    return node
