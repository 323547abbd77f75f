"""Match each convolution, forward and backward, and benchmark the stock kernel and ours."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from amp_fx import compat
from amp_fx.autotune import OURS, STOCK, Benchmark, Replacement, size_class
from amp_fx.compat import onednn
from amp_fx.cpu_kernels.convolution import axes_of, convolution, input_gradient, weight_gradient
from amp_fx.cpu_kernels.matmul import pack
from amp_fx.passes.cpu import epilogues, layouts, machine, samples
from amp_fx.passes.cpu.machine import Setup
from amp_fx.passes.cpu.operands import Operand, absorbing, is_supported
from amp_fx.passes.device import Feature, Kernel
from amp_fx.passes.graph import aten_graph as g
from amp_fx.passes.graph import editing
from amp_fx.passes.graph.aten_graph import CONVERT, aten, value

FORWARD, BACKWARD = aten.convolution.default, aten.convolution_backward.default
_MIN_WORK, _SAMPLE_WORK = 1 << 20, 1 << 29  # multiply-adds


@dataclasses.dataclass(frozen=True)
class Problem:
    """All that the speed of one convolution depends on."""

    dtype: torch.dtype
    image: tuple[int, ...]
    weight: tuple[int, ...]
    geometry: tuple[list[int], ...]  # stride, padding, dilation
    stored: torch.dtype  # the weight's dtype in memory
    frozen: bool
    saves_a_pass: bool  # ours also saves a pass over memory, which the timing does not show
    setup: Setup

    @property
    def outputs(self) -> list[int]:
        return [axis.outputs for axis in axes_of(self.image[2:], self.weight[2:], *self.geometry)]

    @property
    def work(self) -> int:
        return self.image[0] * math.prod(self.outputs) * math.prod(self.weight)

    def sample(self) -> "Problem":
        """Shrink the batch, and then the image, until the problem is quick to time."""
        p = self
        while p.work > p.setup.scaled(_SAMPLE_WORK) and (p.image[0] > 1 or p.outputs[0] >= 16):
            sizes, dim = list(p.image), 0 if p.image[0] > 1 else 2
            sizes[dim] -= sizes[0] // 2 if dim == 0 else p.outputs[0] // 2 * p.geometry[0][0]
            p = dataclasses.replace(p, image=tuple(sizes))
        return p

    def inputs(self) -> list[Tensor]:
        """The image, the weight and a gradient of the result."""
        batch, channels, *sizes = self.image
        x = samples.tensor((batch, *sizes, channels), self.dtype).movedim(-1, 1)
        gradient = samples.tensor((batch, *self.outputs, self.weight[0]), self.dtype)
        return [x, samples.tensor(self.weight, self.stored), gradient.movedim(-1, 1)]

    def benchmark(
        self, kind: Any, stock: Callable[..., Any], ours: Callable[..., Any], inputs: Any
    ) -> Benchmark:
        image = (size_class(self.image[0]), self.image[1], *map(size_class, self.image[2:]))
        shape_class = f"{kind} {dataclasses.replace(self, image=image)}"
        tolerance, favoured = samples.tolerance(self.dtype), OURS if self.saves_a_pass else STOCK
        return Benchmark(shape_class, {STOCK: stock, OURS: ours}, inputs, tolerance, favoured)


def match(node: fx.Node, setup: Setup) -> Replacement | None:
    given = compat.arguments(node)
    x, weight = given["input"], Operand(given["weight"])
    if given["transposed"] or given["groups"] != 1 or not is_supported(x, weight.node):
        return None
    shape, rank = tuple(value(weight.node).shape), value(x).dim() - 2
    geometry = tuple((list(given[name]) * 2)[:rank] for name in ("stride", "padding", "dilation"))
    # Inductor 2.13 can raise when it compares the strides of two layouts of a dynamic image size.
    numbers = (*shape, *value(x).shape[1:], *(number for numbers in geometry for number in numbers))
    if rank > 2 or not all(isinstance(number, int) for number in numbers):
        return None
    frozen = node.target is FORWARD and weight.is_frozen
    absorbed = weight.is_cast and weight.is_weight and not frozen
    dtype = value(x).dtype
    stored = torch.float32 if absorbed else dtype
    saves = node.target is BACKWARD or (not frozen and epilogues.is_likely(node))
    image = g.typical(value(x).shape)
    problem = Problem(dtype, image, shape, geometry, stored, frozen, saves, setup)
    is_small = problem.work < _MIN_WORK and not setup.forced
    if is_small or value(weight.node).dtype != dtype or not setup.has_kernels:
        return None
    return (_forward if node.target is FORWARD else _backward)(node, given, problem.sample())


def _forward(node: fx.Node, given: dict[str, Any], p: Problem) -> Replacement:
    shape = list(p.weight)

    def stock(x: Tensor, weight: Tensor, _: Any, packed: Tensor | None) -> Tensor:
        if packed is not None:  # with freezing, Inductor packs the weight for oneDNN
            return onednn.convolve(x, packed, *p.geometry)
        return FORWARD(x, _for_stock(weight, p.dtype), None, *p.geometry, False, [0], 1)

    def ours(x: Tensor, weight: Tensor, packed: Tensor | None, _: Any) -> Tensor:
        weight = weight if packed is None else packed
        return convolution(x, weight, shape, *p.geometry, p.frozen, *[None] * 3, "none", p.dtype)

    def inputs() -> list[Any]:
        x, weight, _ = p.inputs()
        if not p.frozen:
            return [x, weight, None, None]
        theirs = onednn.pack_convolution(weight, x, *p.geometry) if x.dim() == 4 else None
        return [x, weight, pack(weight.movedim(1, -1).flatten(1).T, p.dtype), theirs]

    def install(_: str) -> None:
        tail = epilogues.after(node, given["bias"] and absorbing(given["bias"]))
        last, weight = tail.last, absorbing(given["weight"])
        if p.frozen:
            weight = g.call(last, aten.permute.default, weight, [*range(2, len(shape)), 1, 0])
            weight = g.call(last, aten.reshape.default, weight, [-1, shape[0]])
            weight = g.call(last, pack, weight, p.dtype)
        after = (tail.scale, tail.bias, tail.residual, tail.activation, value(last).dtype)
        new = g.call(
            last, convolution, given["input"], weight, shape, *p.geometry, p.frozen, *after
        )
        layouts.replace(last, new)

    return Replacement(KERNEL.name, install, p.benchmark("forward", stock, ours, inputs))


def _for_stock(weight: Tensor, dtype: torch.dtype) -> Tensor:
    layout = torch.channels_last if weight.dim() == 4 else torch.contiguous_format
    return weight.to(dtype, memory_format=layout)


def _backward(node: fx.Node, given: dict[str, Any], p: Problem) -> Replacement | None:
    (stride, padding, dilation), window = p.geometry, list(p.weight[2:])
    wanted = [*given["output_mask"][:2], False]
    if (wanted[0] and set(dilation) != {1}) or not any(wanted):
        return None

    def stock(x: Tensor, weight: Tensor, gradient: Tensor) -> list[Tensor | None]:
        arguments = (gradient, x, _for_stock(weight, p.dtype), None, *p.geometry, False, [0], 1)
        d_x, d_weight, _ = BACKWARD(*arguments, wanted)
        return [d_x if wanted[0] else None, d_weight.float() if wanted[1] else None]

    def ours(x: Tensor, weight: Tensor, gradient: Tensor) -> list[Tensor | None]:
        return [
            input_gradient(gradient, weight, x.shape[2:], stride, padding) if wanted[0] else None,
            weight_gradient(gradient, x, window, *p.geometry, False) if wanted[1] else None,
        ]

    def install(_: str) -> None:
        gradient, x = given["grad_output"], given["input"]
        weight = absorbing(given["weight"]) if wanted[0] else None
        for item in list(node.users):
            if not item.users:
                node.graph.erase_node(item)
            elif item.args[1] == 0:
                size = list(value(x).shape[2:])
                new = g.call(item, input_gradient, gradient, weight, size, stride, padding)
                layouts.replace(item, new)
            elif item.args[1] == 1:
                is_last = g.hints(value(given["weight"]).stride())[1] == 1
                new = g.call(item, weight_gradient, gradient, x, window, *p.geometry, is_last)
                _replace_with_float32(item, new)
            else:
                dims = [0, *range(2, len(p.weight))]
                new = g.call(item, aten.sum.dim_IntList, gradient, dims, dtype=torch.float32)
                _replace_with_float32(item, new)
        editing.erase_unused([node])

    return Replacement(KERNEL.name, install, p.benchmark(wanted, stock, ours, p.inputs))


def _replace_with_float32(item: fx.Node, float32: fx.Node) -> None:
    """A float32 gradient is cast down only if its user does not upcast it again."""
    (reader, *others), dtype = item.users, value(item).dtype
    if not others and reader.target is CONVERT and value(reader).dtype == torch.float32:
        layouts.replace(reader, float32)
    else:
        layouts.replace(
            item, float32 if dtype == torch.float32 else g.call(item, CONVERT, float32, dtype)
        )


KERNEL = Kernel(
    "cpu_convolution",
    accepts=machine.accepts,
    matchers={FORWARD: match, BACKWARD: match},
    features={Feature.DOWNCASTS_WEIGHTS: machine.downcasts_weights_of("conv1d", "conv2d")},
)
