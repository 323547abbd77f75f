"""Propagate channels-last layouts through the graph, up to any user that depends on strides."""

import functools
import operator
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.cpu_kernels import convolution, pooling
from amp_fx.passes.graph import aten_graph as g
from amp_fx.passes.graph.aten_graph import aten, value

_TRACED = "amp_fx_traced"
# The arguments that each kernel reads as channels-last.
_IMAGES: dict[Any, tuple[int, ...]] = {
    convolution.convolution: (0, 9),
    convolution.input_gradient: (0,),
    convolution.weight_gradient: (0, 1),
    pooling.unpool: (0, 1),
}
# Beside pointwise ops, these take any layout and return new memory.
_INDIFFERENT = {
    *("aten::sum", "aten::mean", "aten::var_mean", "aten::amax", "aten::cat", "aten::avg_pool2d"),
    *("aten::avg_pool2d_backward", "aten::_adaptive_avg_pool2d", "aten::constant_pad_nd"),
    *("aten::convolution", "aten::convolution_backward", "aten::sym_size"),
    *("prims::convert_element_type", "prims::_low_memory_max_pool_with_offsets"),
    "prims::_low_memory_max_pool_offsets_to_indices",
}


def replace(old: fx.Node, new: fx.Node) -> None:
    """Put `new`, whose strides may differ, in the place of `old`. `propagate` must follow."""
    new.meta[_TRACED] = old.meta.get(_TRACED, value(old))
    g.replace(old, new)


def propagate(graph: fx.Graph) -> None:
    traced = {node: node.meta.pop(_TRACED) for node in graph.nodes if _TRACED in node.meta}
    if not traced:
        return
    copies: dict[tuple[Any, ...], fx.Node] = {}

    def laid_out(node: fx.Node, order: list[int], reader: fx.Node) -> fx.Node:
        if value(node).dim() < 2 or _is_dense_in(value(node), order):
            return node
        key = (node, *order)
        if key not in copies:
            place = node.next if node.op != "placeholder" else reader
            copies[key] = _copy_in_order(node, order, place)
        return copies[key]

    for node in list(graph.nodes):
        moved = [arg for arg in node.all_input_nodes if arg in traced]
        if node.target in _IMAGES:
            for position in _IMAGES[node.target]:
                if isinstance(image := node.args[position], fx.Node):
                    order = [0, *range(2, value(image).dim()), 1]
                    node.update_arg(position, laid_out(image, order, node))
        elif moved and _is_indifferent(node):
            before = value(node)
            g.evaluate(node)
            node.meta.pop("tensor_meta", None)
            node.meta.pop("eager_input_vals", None)
            if isinstance(before, torch.Tensor | tuple | list):
                traced.setdefault(node, before)
        else:
            for arg in moved:
                if isinstance(traced[arg], torch.Tensor):
                    node.replace_input_with(arg, laid_out(arg, _order_of(traced[arg]), node))


def _order_of(tensor: torch.Tensor) -> list[int]:
    strides = g.hints(tensor.stride())
    return sorted(range(tensor.dim()), key=lambda dim: -strides[dim])


def _copy_in_order(node: fx.Node, order: list[int], before: fx.Node) -> fx.Node:
    call = functools.partial(g.call, before, like=node)
    permuted = call(aten.permute.default, node, order)
    dense = call(aten.clone.default, permuted, memory_format=torch.contiguous_format)
    return call(aten.permute.default, dense, [order.index(dim) for dim in range(len(order))])


def _is_dense_in(tensor: torch.Tensor, order: list[int]) -> bool:
    expected = 1
    sizes, strides = g.hints(tensor.shape), g.hints(tensor.stride())
    for dim in reversed(order):
        if sizes[dim] != 1 and strides[dim] != expected:
            return False
        expected *= sizes[dim]
    return True


def _is_indifferent(node: fx.Node) -> bool:
    target = node.target
    if not isinstance(target, compat.OpOverload):
        return target is operator.getitem
    is_pointwise = torch.Tag.pointwise in target.tags and not compat.written_arguments(target)
    return is_pointwise or compat.qualified_name(target) in _INDIFFERENT
