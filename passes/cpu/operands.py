"""The operands of a CPU kernel: which it takes, which are weights, and which casts it absorbs."""

from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.cpu_kernels.library import DTYPES
from amp_fx.passes.device import AtenPassContext
from amp_fx.passes.graph import walks, weights
from amp_fx.passes.graph.aten_graph import CONVERT, VIEWS, aten, call, hints, source, value

_SLICES = (aten.slice.Tensor, aten.select.int, aten.squeeze.dim, aten.unsqueeze.default)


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


def mark_weights(graph: fx.Graph, context: AtenPassContext) -> None:
    freezing = compat.inductor_setting("freezing") and not torch.is_grad_enabled()
    weights.mark(graph, context.parameters, freezing=freezing)


class Operand:
    """An operand of a matmul, seen through the casts that a kernel can do as it reads."""

    def __init__(self, node: fx.Node) -> None:
        self.node = node
        *self._views, self._base = walks.back(node, lambda each: each.target in VIEWS)
        self.is_cast = self._base.target is CONVERT and is_supported(source(self._base))
        if self.is_cast:  # the views are taken again from the cast's input
            cast, original = value(self._base), value(source(self._base))
            self.is_cast = cast.dtype != original.dtype and compat.same_strides(cast, original)
        uncast = source(self._base) if self.is_cast else self._base
        self._input = walks.back(uncast, lambda each: each.target in (*VIEWS, *_SLICES))[-1]

    @property
    def is_upcast(self) -> bool:
        return self.is_cast and value(self.node).dtype == torch.float32

    @property
    def is_weight(self) -> bool:
        """Whether it is a view or a cast of an input that stays as it is until backward ends."""
        return weights.is_marked(self._input)

    @property
    def is_frozen(self) -> bool:
        node = self.node
        while node is not self._input and len(node.all_input_nodes) == 1:  # no size is an input
            node = source(node)
        return weights.is_marked_frozen(node)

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
