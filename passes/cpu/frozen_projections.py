"""Under ``freeze=True``, merge projections that share an input into one matmul, for few rows.

The merged weight is the concatenation of the layers' own forms, which then are slices of it. So a
graph for many rows, which merges nothing, reads the same memory.
"""

from typing import Any, NamedTuple

import torch
from torch import fx

from amp_fx import compat
from amp_fx.cpu_kernels import int8
from amp_fx.cpu_kernels.matmul import PANEL
from amp_fx.options import Options
from amp_fx.passes.cpu.matmuls import FEW_ROWS
from amp_fx.passes.cpu.packed_weights import unpack
from amp_fx.passes.graph import aliasing, editing, examples, nodes, walks
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.frozen import Form, FrozenGraph
from amp_fx.passes.plan import Plan


class _Projection(NamedTuple):
    node: fx.Node
    key: tuple[Any, ...]  # equal for those that can be merged
    weight: tuple[fx.Node, Form]
    bias: tuple[fx.Node, Form] | None


def merge(graph: FrozenGraph, plan: Plan, options: Options) -> None:
    if options.inner != "inductor":  # the slices would be copied
        return
    barriers, stretch = aliasing.barriers(nodes.describe_all(graph.gm)), 0
    groups: dict[tuple[Any, ...], dict[fx.Node, _Projection]] = {}
    for node in graph.gm.graph.nodes:
        stretch += node in barriers
        if node.users and (found := _projection(graph, node)):
            groups.setdefault((stretch, *found.key), {}).setdefault(found.weight[0], found)
    for group in groups.values():
        biases = [each.bias for each in group.values() if each.bias]
        if len(group) > 1 and len(set(biases)) == len(biases):
            _merge(graph, list(group.values()))


def _projection(graph: FrozenGraph, node: fx.Node) -> _Projection | None:
    is_quantized = node.target is int8.matmul
    if not (is_quantized or node.target is torch.nn.functional.linear) or node.kwargs:
        return None
    x, weight, bias, *rest = [*node.args, None][: 6 if is_quantized else 3]
    assert isinstance(x, fx.Node) and isinstance(weight, fx.Node)
    held: Any = weight.args[0] if weight.target is unpack else weight
    if held not in graph.inputs or not tensor(held).is_contiguous() or tensor(held).dim() < 2:
        return None
    if is_quantized:  # each has its own reshape of the input
        x = walks.back(x, lambda each: each.target in ("reshape", "detach"))[-1]
    (part,), columns = graph.inputs[held], tensor(node).shape[-1]
    is_plain = part[1].packing is None
    if columns % PANEL or not _has_few_rows(tensor(x)) or (is_plain and tensor(x).is_cpu):
        return None
    added = graph.inputs[bias][0] if bias in graph.inputs else graph.operand(bias)  # type: ignore[index]
    if bias is not None and (added is None or tuple(tensor(bias).shape) != (columns,)):
        return None
    kinds = (part[1].dtype, part[1].packing, added and added[1].dtype, tensor(node).dtype)
    return _Projection(node, (x, tensor(held).shape[1:], *kinds, *rest[1:2]), part, added)


def _has_few_rows(x: torch.Tensor) -> bool:
    """Whether the rows are few, or are one token for each sequence of a dynamic batch."""
    sizes = [size for size in x.shape[:-1] if isinstance(size, int)]
    if len(sizes) == x.dim() - 1:
        return torch.Size(sizes).numel() <= FEW_ROWS
    return x.dim() == 3 and compat.known_equal(x.shape[1], 1)


def _merge(graph: FrozenGraph, group: list[_Projection]) -> None:
    """The first node becomes the merged matmul, so that the plan names its kernel."""
    first, widths = group[0].node, [tensor(each.node).shape[-1] for each in group]
    x, old, *rest = first.args
    assert isinstance(old, fx.Node)
    for each in group:
        for arg in each.node.all_input_nodes:
            if arg.target is unpack or arg is not each.node.args[0]:
                graph.discard(arg)
    weight = graph.input(*(each.weight for each in group))
    biases = [each.bias for each in group if each.bias]
    if old.target is unpack:
        k = tensor(old).shape[1]
        with editing.inserting(graph.gm, first) as new:
            weight = new.call(unpack, new.proxy(weight), [sum(widths), k], [k, 1]).node
    rest = [*rest[1:3], sum(widths)] if first.target is int8.matmul else []
    first.args = (x, weight, graph.input(*biases) if biases else None, *rest)
    mode = compat.fake_mode_of(tensor(first))
    assert mode is not None
    with compat.without_guards(mode):
        first.meta[examples.DYNAMO] = examples.evaluate(graph.gm, first, mode)
    users, start = [list(each.node.users) for each in group], 0
    for each, readers, width in zip(group, users, widths, strict=True):
        with editing.inserting(graph.gm, each.node.next, like=each.node) as new:
            part = new.proxy(first).narrow(-1, start, width)
            part = part.clone(memory_format=torch.contiguous_format).node
        for reader in readers:
            reader.replace_input_with(each.node, part)
        graph.discard(each.node)
        start += width
