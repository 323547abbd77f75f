"""Run int8 projections that share an input, such as query, key and value, in one call.

The input is then read and quantized once. Each layer keeps its own packed weight and its own
result, whose bits do not change.
"""

import operator
from typing import Any

from torch import fx

from amp_fx.cpu_kernels import int8
from amp_fx.cpu_kernels.matmul import CODES
from amp_fx.passes.cpu import int8_linears
from amp_fx.passes.device import AtenPass, AtenPassContext
from amp_fx.passes.graph import aten_graph as g
from amp_fx.passes.graph import nodes, walks
from amp_fx.passes.graph.aten_graph import CONVERT, RESHAPES, aten, value


def share_quantized_inputs(graph: fx.Graph, _: AtenPassContext) -> None:
    """Only neighbours among the matrix kernels are joined, so that no result lives much longer."""
    groups: list[list[fx.Node]] = [[]]
    for node in graph.nodes:
        if node.target is int8.matmul:
            if not (groups[-1] and _may_join(groups[-1][0], node)):
                groups.append([])
            groups[-1].append(node)
        elif _ends_a_group(node):
            groups.append([])
    for group in groups:
        if len(group) > 1:
            _join(group)


def _ends_a_group(node: fx.Node) -> bool:
    is_matrix_work = g.is_library_call(node) or "scaled_dot_product" in str(node.target)
    is_impure = node.op == "call_function" and node.is_impure(impure_random=False)
    writes = is_impure and not nodes.is_export_check(node)
    return writes or (is_matrix_work and node.target is not int8.pack)


def _may_join(first: fx.Node, node: fx.Node) -> bool:
    return _key(first) == _key(node) and all(map(_only_converts, _weights_after(first, node)))


def _key(node: fx.Node) -> tuple[Any, ...]:
    """Return a key that layers with equal inputs share, although each has a reshape of its own."""
    x = g.source(node)
    origin = walks.back(x, lambda each: each.target in (*RESHAPES, aten.alias.default))[-1]
    return origin, str(value(x).shape[1]), node.args[3]


def _weights_after(first: fx.Node, node: fx.Node) -> list[fx.Node]:
    """The nodes behind `first` that the weight and the bias of `node` come from, in their order."""
    return sorted(
        {
            each
            for operand in node.args[1:3]
            if isinstance(operand, fx.Node)
            for each in walks.back(operand, lambda step: step > first)
            if not each < first
        }
    )


def _only_converts(node: fx.Node) -> bool:
    """Whether a node is a constant, or a view, a cast or a packed form of one other node."""
    converts = g.is_view(node) or node.target in (CONVERT, int8.pack)
    return node.op == "get_attr" or (converts and len(node.all_input_nodes) == 1)


def _join(group: list[fx.Node]) -> None:
    first = group[0]
    for node in group[1:]:
        for step in _weights_after(first, node):
            first.prepend(step)
    arguments: list[Any] = [list(each) for each in zip(*(n.args for n in group), strict=True)]
    inputs, packed, biases, results, activations, columns = arguments
    codes = [CODES[name] for name in activations]
    whole = g.call(first, int8.projections, inputs[0], packed, biases, results[0], codes, columns)
    for index, node in enumerate(group):
        g.replace(node, g.call(node, operator.getitem, whole, index))


SHARE_INPUTS = AtenPass(share_quantized_inputs, int8_linears.FUSE_ACTIVATIONS.key)
