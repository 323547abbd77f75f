"""Moves the upcasts of a training graph's large outputs, such as logits, behind the compiled graph.

AOTAutograd makes a tensor of zeros for each output that gets no gradient. For an output that is
upcast outside the graph, those zeros have 16 bits, and backward keeps no float32 copy of it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.compat import frames
from amp_fx.passes.graph import aliasing, editing, examples, nodes, strides, walks
from amp_fx.policy import formats, ops

MIN_ELEMENTS = 2**22  # a smaller output is not worth a launch of its own


def remove(gm: fx.GraphModule) -> frozenset[int]:
    """Make `gm` return 16-bit values in place of their upcasts, and return those positions."""
    output = gm.graph.output_node()
    results: Any = output.args[0]
    if frames.saves_compiled_graphs() or not _may_lack_gradients(gm, results):
        return frozenset()
    moved = [
        position
        for position, node in enumerate(results)
        if _is_large(node) and results.count(node) == 1 and _return_16_bits(node, output)
    ]
    if moved:
        gm.recompile()
    return frozenset(moved)


def restore(compiled: Callable[..., Any], positions: frozenset[int]) -> Callable[..., Any]:
    """Wrap `compiled` so that it upcasts the outputs at `positions`."""
    if not positions:
        return compiled
    inner = compat.undisabled(compiled)

    def upcast_outputs(*args: Any) -> Any:
        results = enumerate(inner(*args))
        with torch.enable_grad():  # the graph may have left grad mode off
            return tuple(each.float() if at in positions else each for at, each in results)

    return compat.copy_backend_attributes(upcast_outputs, compiled)


def _may_lack_gradients(gm: fx.GraphModule, results: Any) -> bool:
    """Whether an output may go unused. Before a graph break, that is likely only beside a loss."""
    tensors = [t for t in map(examples.tensor, results) if t is not None and t.requires_grad]
    has_loss = any(each.ndim == 0 for each in tensors)
    return len(tensors) > 1 and (has_loss or compat.break_after(gm) is None)


def _is_large(node: Any) -> bool:
    """Whether an output is a large float32 tensor that needs a gradient and has no gaps."""
    result = examples.tensor(node)
    if result is None or result.dtype != torch.float32 or not result.requires_grad:
        return False
    is_dense = strides.dense_order(result) is not None
    return is_dense and (compat.size_hint(result.numel()) or 0) >= MIN_ELEMENTS


def _return_16_bits(node: fx.Node, output: fx.Node) -> bool:
    """If `node` is an upcast or a view of one, return the same view of the upcast's input."""
    *views, cast = walks.back(node, _is_view)
    if not nodes.is_pure_cast(nodes.of(cast)):
        return False
    value = nodes.first_input(cast)
    half = examples.tensor(value)
    if half.dtype not in formats.HALF or not compat.same_strides(half, examples.tensor(cast)):
        return False
    # Nothing may write to either tensor, and no other output may be a view of one.
    results: Any = output.args[0]
    output.args = ([each for each in results if each is not node],)
    is_shared = aliasing.may_be_written(value) or aliasing.may_be_written(cast)
    output.args = (results,)
    if is_shared:
        return False
    for view in reversed(views):
        with node.graph.inserting_after(view):
            copy = node.graph.node_copy(view)
        copy.update_arg(0, value)
        copy.meta[examples.DYNAMO] = compat.retyped(examples.tensor(view), half.dtype, half)
        value = copy
    output.replace_input_with(node, value)
    editing.erase_unused([node], lambda each: each is cast or each in views)
    return True


def _is_view(node: fx.Node) -> bool:
    op = nodes.of(node).op if examples.is_float(node) and node.args else None
    return op in ops.ANY_VIEW and op != "as_strided" and examples.is_float(node.args[0])
