"""Quantize a saved tensor at the end of its producer, and dequantize it before its first reader.

Both are plain ops, which Inductor fuses into the kernels beside them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from amp_fx.compat import partitioning
from amp_fx.compat.partitioning import Partition
from amp_fx.custom_ops.quantize import dequantize_groups, grouped_rows, quantize_groups
from amp_fx.passes.graph import aten_graph as g
from amp_fx.passes.graph.aten_graph import value
from amp_fx.passes.saving.sensitivity import tests_sign
from amp_fx.policy.formats import Format


def bytes_per_element(tensor: torch.Tensor, format: Format) -> float:
    """Return what each element takes once quantized, with its share of the scales."""
    sizes = [tensor.shape[dim] for dim in _memory_order(tensor)]
    width = max(1, g.typical(grouped_rows(sizes, format.group_size))[-1])
    return format.dtype.itemsize + 4 * -(-width // format.group_size) / width


def _memory_order(tensor: torch.Tensor) -> list[int]:
    """The dimensions from the outermost to the innermost. Those of size 1 come first."""
    sizes, strides = g.hints(tensor.shape), g.hints(tensor.stride())
    return sorted(range(tensor.ndim), key=lambda dim: (sizes[dim] != 1, -strides[dim]))


class Quantizer:
    """Quantizes the saved tensors of one partition. Tensors that are alike share one trace."""

    def __init__(self, partition: Partition, format: Format, *, for_inductor: bool) -> None:
        self._partition, self._format, self._for_inductor = partition, format, for_inductor
        self._traces: dict[str, fx.Graph] = {}

    def apply(self, node: fx.Node) -> None:
        partition, tensor, format = self._partition, value(node), self._format
        order, keeps_sign = _memory_order(tensor), tests_sign(partition.saved[node])

        def pack(x: torch.Tensor) -> Any:
            return tuple(quantize_groups(x.permute(order), format.group_size, keeps_sign))

        def unpack(values: torch.Tensor, scales: torch.Tensor) -> Any:
            x = dequantize_groups(values, scales, format.group_size, keeps_sign).to(tensor.dtype)
            return (x.permute([order.index(dim) for dim in range(len(order))]),)

        key = repr((tensor.shape, tensor.stride(), tensor.dtype, tensor.device, keeps_sign))
        before, source = node.next, node
        if self._for_inductor:
            # Inductor rounds a 16-bit value only where it stores it. It stored this one as an
            # output, so forward would change if it stopped.
            source = g.call(before, partitioning.REALIZE, node, like=node)
        packed = self._inline(f"pack {key}", pack, [source], before, like=node)
        first = min(partition.saved[node].users)
        received = [partition.save(each) for each in packed]
        (restored,) = self._inline(f"unpack {key}", unpack, received, first, like=node)
        partition.replace(node, restored)

    def _inline(
        self,
        key: str,
        function: Callable[..., Any],
        inputs: Sequence[fx.Node],
        before: fx.Node,
        like: fx.Node,
    ) -> list[fx.Node]:
        if key not in self._traces:
            self._traces[key] = partitioning.trace(function, [value(each) for each in inputs])
        *nodes, output = self._traces[key].nodes
        copies = dict(zip(nodes, inputs, strict=False))
        for node in nodes[len(inputs) :]:
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = g.call(before, node.target, *args, like=like, **kwargs)
        return [copies[each] for each in output.args[0]]
