"""Batch the casts of weights, and of their gradients, into multi-tensor launches.

This runs on the forward and backward graphs. Inductor turns ``_foreach_copy`` into one kernel.
"""

import operator
from collections.abc import Iterator, Sequence

import torch
from torch import fx

from amp_fx import compat
from amp_fx.compat import gpu
from amp_fx.passes.device import AtenPassContext
from amp_fx.passes.gpu.casts import empty_like, is_backward, is_gpu_cast, is_only_returned
from amp_fx.passes.graph.aten_graph import is_library_call, is_static, past_views, readers, value
from amp_fx.policy import formats

MAX_BYTES = 64 << 20  # of 16-bit tensors that a batch makes early, or keeps late
MAX_TENSORS = 64  # two arguments each, of the 250 that Inductor allows a kernel


def batch(graph: fx.Graph, _: AtenPassContext) -> None:
    casts = [n for n in graph.nodes if is_gpu_cast(n) and is_static(value(n))]
    for group in _groups([cast for cast in casts if _is_of_input(cast)]):
        _merge(graph, group, before=group[0])
    # A gradient that only leaves the graph is seen by nothing, DDP included, until the graph ends.
    for group in _groups([cast for cast in casts if _is_of_gradient(cast)]):
        _merge(graph, group, before=group[-1])


def _is_of_input(cast: fx.Node) -> bool:
    """Whether it downcasts a graph input for a library call, where it cannot be fused."""
    if value(cast).dtype not in formats.HALF or not cast.users:
        return False
    base, views = past_views(cast.all_input_nodes[0])
    if base.op != "placeholder" or any(len(view.all_input_nodes) > 1 for view in views):
        return False
    if any(user.op != "output" and compat.has_effects(user) for user in base.users):
        return False
    return any(is_library_call(node) or node.target is gpu.SCALED_MM for node in readers(cast))


def _is_of_gradient(cast: fx.Node) -> bool:
    if value(cast).dtype != torch.float32 or not is_only_returned(cast):
        return False
    made_by, _ = past_views(cast.all_input_nodes[0])
    if made_by.target is operator.getitem:
        made_by = made_by.all_input_nodes[0]
    return is_library_call(made_by) and is_backward(cast.graph)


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
    sources = [cast.all_input_nodes[0] for cast in casts]
    with graph.inserting_before(before):
        # Only the shape and dtype of these are read, so they are never allocated.
        shapes = [empty_like(graph, cast) for cast in casts]
        copies = graph.call_function(compat.aten_op("_foreach_copy.default"), (shapes, sources))
        copies.meta["val"] = [value(cast) for cast in casts]
        items = [graph.call_function(operator.getitem, (copies, i)) for i in range(len(casts))]
    for cast, item in zip(casts, items, strict=True):
        item.meta.update(cast.meta)
        cast.replace_all_uses_with(item)
    for cast in casts:
        graph.erase_node(cast)
    compat.sort_topologically(graph)
