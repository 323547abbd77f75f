"""Match the backward of max pooling, which Inductor 2.14 decomposes to a scatter into zeros."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from amp_fx import compat
from amp_fx.autotune import OURS, STOCK, Benchmark, Replacement, size_class
from amp_fx.cpu_kernels.pooling import MAX_KERNEL_AREA, unpool
from amp_fx.passes.cpu import layouts, machine, samples
from amp_fx.passes.cpu.machine import Setup
from amp_fx.passes.cpu.operands import is_supported
from amp_fx.passes.device import Kernel
from amp_fx.passes.graph import aten_graph as g
from amp_fx.passes.graph import walks
from amp_fx.passes.graph.aten_graph import CONVERT, RESHAPES, aten, value

_TO_INDICES = "prims::_low_memory_max_pool_offsets_to_indices"
_COPIES = (aten.clone.default, CONVERT)


def match(node: fx.Node, setup: Setup) -> Replacement | None:
    zeros, dim, flat_indices, flat_gradient = node.args
    indices, gradient = _unflattened(flat_indices), _unflattened(flat_gradient)
    if indices is None or gradient is None or compat.qualified_name(indices.target) != _TO_INDICES:
        return None
    chosen, window, size, stride, padding, dilation = arguments = tuple[Any, ...](indices.args)
    if not all(isinstance(n, int) for numbers in arguments[1:] for n in numbers):
        return None
    if set(dilation) != {1} or len(window) != 2 or window[0] * window[1] > MAX_KERNEL_AREA:
        return None
    if not (g.is_zeros(zeros) and dim == 1 and is_supported(gradient) and len(node.users) == 1):
        return None
    (last,) = node.users
    planes = (*value(chosen).shape[:2], *map(value, size))
    if last.target not in RESHAPES or not compat.same_shape(value(last).shape, planes):
        return None
    if not (compat.same_shape(value(gradient).shape, value(chosen).shape) and setup.has_kernels):
        return None
    # Each row of the scatter must be one plane, because an index counts from its plane's start.
    count, windows = planes[0] * planes[1], value(chosen).shape[2] * value(chosen).shape[3]
    rows = [(zeros, planes[2] * planes[3]), (flat_indices, windows), (flat_gradient, windows)]
    if not all(compat.same_shape(value(each).shape, (count, width)) for each, width in rows):
        return None
    while len(last.users) == 1 and (user := next(iter(last.users))).target in _COPIES:
        if not is_supported(user):
            break
        last = user

    def install(_: str) -> None:
        end, given = last, gradient
        if chosen.target is operator.getitem and (masked := _relu_backward(last, g.source(chosen))):
            end, given = masked, _masked_when_pooled(gradient, g.source(chosen), masked)
        geometry = (size, window, stride, padding)
        layouts.replace(end, g.call(end, unpool, given, chosen, *geometry, value(end).dtype))

    return Replacement(
        KERNEL.name, install, _benchmark(value(gradient).dtype, g.typical(planes)[1], setup)
    )


def _relu_backward(unpooled: fx.Node, pool: fx.Node) -> fx.Node | None:
    """``where(x <= 0, 0, unpooled)``, if it is the only reader and `pool` pools that x."""
    where, *others = unpooled.users
    if others or where.target is not aten.where.self or where.args[2] is not unpooled:
        return None
    mask, zeros = tuple[Any, ...](where.args[:2])
    if mask.target is not aten.le.Scalar or mask.args[1] != 0 or not g.is_zeros(zeros):
        return None
    is_plain = not value(zeros).dim() and value(where).dtype == value(unpooled).dtype
    same = _past_aliases(g.source(mask)) is _past_aliases(g.source(pool))
    return where if is_plain and same and _values_of(pool) else None


def _masked_when_pooled(gradient: fx.Node, pool: fx.Node, where: fx.Node) -> fx.Node:
    """Only a window's maximum gets a gradient, so the maxima give the mask, and x is not saved."""
    mask = g.call(where, aten.le.Scalar, _values_of(pool), 0)
    return g.call(where, aten.where.self, mask, where.args[1], gradient)


def _values_of(pool: fx.Node) -> fx.Node | None:
    return next((item for item in pool.users if item.args[1:] == (0,)), None)


def _past_aliases(node: fx.Node) -> fx.Node:
    return walks.back(node, lambda each: each.target is aten.alias.default)[-1]


def _unflattened(node: Any) -> fx.Node | None:
    """The four-dimensional tensor that `node` is a flattened copy of, possibly upcast."""
    found = None
    while node.target in (*RESHAPES, *_COPIES):
        if node.target is CONVERT and value(node).dtype != torch.float32:
            break
        node = g.source(node)
        if value(node).dim() == 4:
            found = node
        elif found is not None:
            break
    return found


def _benchmark(dtype: torch.dtype, channels: int, setup: Setup) -> Benchmark:
    channels, images = size_class(channels, 64), setup.scaled(4)

    def inputs() -> list[Tensor]:
        gradient = samples.tensor((images, 32, 32, channels), dtype).movedim(-1, 1)
        chosen = torch.randint_like(gradient, 4, dtype=torch.int8)
        even = torch.arange(0, 64, 2, device="cpu")
        return [gradient, chosen, (even[:, None] + chosen // 2) * 64 + even + chosen % 2]

    def stock(gradient: Tensor, _: Tensor, indices: Tensor) -> Tensor:
        zeros = gradient.new_zeros((images, channels, 64 * 64), dtype=torch.float32)
        summed = zeros.scatter_add_(2, indices.flatten(2), gradient.float().flatten(2))
        return summed.unflatten(2, (64, 64)).to(dtype, memory_format=torch.channels_last)

    def ours(gradient: Tensor, chosen: Tensor, _: Tensor) -> Tensor:
        return unpool(gradient, chosen, [64, 64], [2, 2], [2, 2], [0, 0], dtype)

    return Benchmark(f"{dtype} {channels}", {STOCK: stock, OURS: ours}, inputs, tolerance=0)


KERNEL = Kernel("cpu_unpool", machine.accepts, matchers={aten.scatter_add.default: match})
