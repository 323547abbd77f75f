"""Reading and editing the ATen graphs that Inductor hands to a pass."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.compat.sizes import served
from amp_fx.passes.graph import editing, walks
from amp_fx.passes.graph.examples import value_of as value
from amp_fx.passes.graph.nodes import first_input as source

aten = torch.ops.aten
CONVERT = torch.ops.prims.convert_element_type.default
RESHAPES = (aten.view.default, compat.aten_op("_unsafe_view.default"), aten.reshape.default)
VIEWS = (*RESHAPES, aten.permute.default, aten.t.default, aten.expand.default, aten.alias.default)
# Views that keep every element once.
_WHOLE = {aten.permute, aten.t, aten.view, aten.reshape, aten.squeeze, aten.unsqueeze, aten.alias}
_PARTIAL = {aten.slice, aten.select, aten.expand}
_UNDECLARED_VIEWS = (compat.aten_op("_unsafe_view.default"), aten.unsafe_split.Tensor)
_LIBRARY = {
    aten.mm,
    aten.addmm,
    aten.bmm,
    aten.baddbmm,
    aten.convolution,
    aten.convolution_backward,
}
_TYPICAL = 128  # of a dynamic size
_TAGS = {
    *("partitioner_tag", "recompute", "ac_graph_id", "has_backward_hook", "autograd_backward"),
    *("stack_trace", "nn_module_stack", "source_fn_stack", "original_aten", "from_node", "seq_nr"),
    "custom",
}


def hints(sizes: Sequence[Any]) -> tuple[int, ...]:
    """Sizes as they were traced, read without a guard. One that depends on data is 0."""
    return tuple(compat.size_hint(size) or 0 for size in sizes)


def typical(sizes: Sequence[Any]) -> tuple[int, ...]:
    """Sizes to choose kernels for. A dynamic one does not depend on the call that was traced."""
    return tuple(served(size, _TYPICAL) or 0 for size in sizes)


def is_zeros(node: Any) -> bool:
    is_full = isinstance(node, fx.Node) and node.target is aten.full.default
    return is_full and isinstance(node.args[1], int | float) and node.args[1] == 0


def is_view(node: fx.Node, *, whole: bool = False) -> bool:
    """Whether a node is a view. With `whole`, it must keep every element once."""
    called = getattr(node.target, "overloadpacket", None)
    if called in _WHOLE:
        return node.target is not aten.view.dtype
    return not whole and called in _PARTIAL


def past_views(node: fx.Node, *, whole: bool = False) -> tuple[fx.Node, list[fx.Node]]:
    """The node that made this memory, and the views that lead from it to `node`."""
    base, *views = reversed(walks.back(node, lambda each: is_view(each, whole=whole)))
    return base, views


def readers(node: fx.Node) -> list[fx.Node]:
    """The nodes that read this memory, directly or through views."""
    return list(walks.ends(node, is_view))


def viewed(node: fx.Node) -> fx.Node | None:
    """The node whose memory this one shares, by any view, a split included."""
    while node.target is operator.getitem:
        node = source(node)
    is_alias = isinstance(node.target, compat.OpOverload) and node.target.is_view
    return source(node) if is_alias or node.target in _UNDECLARED_VIEWS else None


def escapes(node: fx.Node) -> bool:
    """Whether the graph returns any part of this memory, which its caller may then write to."""
    return any(end.op == "output" for end in walks.ends(node, lambda n: viewed(n) is not None))


def is_library_call(node: fx.Node) -> bool:
    """Whether it is a matrix kernel that Inductor does not generate, and so fuses no cast into."""
    is_ours = getattr(node.target, "namespace", None) == "amp_fx"
    return is_ours or getattr(node.target, "overloadpacket", None) in _LIBRARY


def is_static(tensor: torch.Tensor) -> bool:
    """Whether a tensor has fixed sizes and is not empty."""
    return all(isinstance(size, int) and size > 0 for size in tensor.shape)


def call(
    before: fx.Node,
    target: Callable[..., Any],
    *args: Any,
    like: fx.Node | None = None,
    **kwargs: Any,
) -> fx.Node:
    """Insert a call. It takes the tags of `like` or of `before`, which the partitioner reads."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta.update({k: v for k, v in (like or before).meta.items() if k in _TAGS})
    evaluate(node)
    return node


def evaluate(node: fx.Node) -> None:
    """Give a node its example value, from those of its inputs."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), value)
    mode = compat.fake_mode_of((args, kwargs)) or compat.current_fake_mode()
    assert mode is not None and callable(node.target)
    with compat.faking(mode), compat.without_guards(mode):
        node.meta["val"] = node.target(*args, **kwargs)


def replace(old: fx.Node, new: fx.Node) -> None:
    """Make the readers of `old` read `new`, and erase what only `old` needed."""
    old.replace_all_uses_with(new)
    inputs = old.all_input_nodes
    old.graph.erase_node(old)
    editing.erase_unused(inputs)
