"""Reading and editing Inductor's joint graph."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.compat import lowering
from amp_fx.cpu_kernels.library import DTYPES

aten = torch.ops.aten
CONVERT = torch.ops.prims.convert_element_type.default
RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
VIEWS = (*RESHAPES, aten.permute.default, aten.t.default, aten.expand.default, aten.alias.default)
_SLICES = (aten.slice.Tensor, aten.select.int, aten.squeeze.dim, aten.unsqueeze.default)
_WEIGHT = "amp_fx_weight"  # on a weight: whether it is frozen
_TAGS = {
    *("partitioner_tag", "recompute", "ac_graph_id", "has_backward_hook", "autograd_backward"),
    *("stack_trace", "nn_module_stack", "source_fn_stack", "original_aten", "from_node", "seq_nr"),
    "custom",
}


def value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def source(node: fx.Node) -> fx.Node:
    first = node.args[0]
    assert isinstance(first, fx.Node)
    return first


def hints(sizes: Sequence[Any]) -> tuple[int, ...]:
    return tuple(compat.size_hint(size) or 0 for size in sizes)


def is_supported(*nodes: Any) -> bool:
    """Whether these are float32 or bfloat16 CPU tensors, not empty, of sizes known beforehand."""
    return all(
        isinstance(t, torch.Tensor)
        and t.device.type == "cpu"
        and t.layout == torch.strided
        and t.dtype in DTYPES
        and all(hints(t.shape))
        for t in map(value, nodes)
    )


def is_zeros(node: Any) -> bool:
    is_full = isinstance(node, fx.Node) and node.target is aten.full.default
    return is_full and isinstance(node.args[1], int | float) and node.args[1] == 0


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(compat.known_equal, a, b))


def is_in_graph(node: fx.Node) -> bool:
    return node.prev.next is node


def call(
    before: fx.Node,
    target: Callable[..., Any],
    *args: Any,
    like: fx.Node | None = None,
    **kwargs: Any,
) -> fx.Node:
    """A new node. It takes the tags of `like` or of `before`, which the partitioner reads."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta.update({k: v for k, v in (like or before).meta.items() if k in _TAGS})
    evaluate(node)
    return node


def evaluate(node: fx.Node) -> None:
    args, kwargs = fx.map_arg((node.args, node.kwargs), value)
    mode = compat.fake_mode_of((args, kwargs)) or lowering.fake_mode()
    assert mode is not None and callable(node.target)
    with compat.faking(mode), compat.without_guards(mode):
        node.meta["val"] = node.target(*args, **kwargs)


def replace(old: fx.Node, new: fx.Node) -> None:
    """Make the readers of `old` read `new`, and erase what only `old` needed."""
    old.replace_all_uses_with(new)
    inputs = old.all_input_nodes
    old.graph.erase_node(old)
    erase(*inputs)


def erase(*unread: fx.Node) -> None:
    pending = dict.fromkeys(unread)
    while pending:
        node, _ = pending.popitem()
        is_call = node.op == "call_function" and is_in_graph(node)
        if is_call and not node.users and not node.is_impure():
            pending.update(dict.fromkeys(node.all_input_nodes))
            node.graph.erase_node(node)


def mark_weights(graph: fx.Graph, parameters: Collection[int]) -> None:
    for node in graph.find_nodes(op="placeholder"):
        written = any(compat.written_arguments(user.target) for user in node.users)
        if lowering.is_state(node, parameters) and not written:
            node.meta[_WEIGHT] = lowering.will_be_frozen(node)


def as_frozen(node: fx.Node) -> fx.Node:
    """Note that `node` is computed from frozen weights alone."""
    node.meta[_WEIGHT] = True
    return node


class Operand:
    """An operand of a product, seen through the casts that a kernel can do as it reads."""

    def __init__(self, node: fx.Node) -> None:
        self.node = self._base = node
        self._views: list[fx.Node] = []
        while self._base.target in VIEWS:
            self._views.append(self._base)
            self._base = source(self._base)
        self.is_cast = self._base.target is CONVERT and is_supported(source(self._base))
        if self.is_cast:  # the views are taken again from the cast's input
            cast, original = value(self._base), value(source(self._base))
            self.is_cast = cast.dtype != original.dtype and compat.same_strides(cast, original)
        self._input = source(self._base) if self.is_cast else self._base
        while self._input.target in (*VIEWS, *_SLICES):
            self._input = source(self._input)

    @property
    def is_widened(self) -> bool:
        return self.is_cast and value(self.node).dtype == torch.float32

    @property
    def is_weight(self) -> bool:
        """Whether it is a view or a cast of an input that stays as it is until backward ends."""
        return _WEIGHT in self._input.meta

    @property
    def is_frozen(self) -> bool:
        node = self.node
        while node is not self._input and len(node.all_input_nodes) == 1:  # no size is an input
            node = source(node)
        return node.meta.get(_WEIGHT, False)

    def uncast(self) -> fx.Node:
        """The same view of the cast's input, if there is a cast."""
        if not self.is_cast:
            return self.node
        node = source(self._base)
        for view in reversed(self._views):
            assert callable(view.target)
            node = call(view, view.target, node, *view.args[1:])
        return node


def absorbing(node: fx.Node) -> fx.Node:
    """`node` without its cast if it is a weight. Any other cast is fused into its source."""
    operand = Operand(node)
    return operand.uncast() if operand.is_weight else node
