"""Under ``freeze=True``, keep 16-bit weights in the layout that our CPU kernels read.

In Dynamo's graph, a layer reads ``cpu_unpack`` of its packed weight, which is right on any backend.
In the joint graph, where the epilogues are found, our kernel then takes the packed weight itself.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from amp_fx import autotune, compat
from amp_fx.autotune import OURS, Replacement, Verdict
from amp_fx.cpu_kernels import library
from amp_fx.cpu_kernels.convolution import convolution
from amp_fx.cpu_kernels.matmul import matmul, pack
from amp_fx.options import Freeze, Options
from amp_fx.passes.cpu import activations, convolutions, epilogues, layouts, machine, matmuls
from amp_fx.passes.cpu.machine import Setup
from amp_fx.passes.cpu.operands import absorbing
from amp_fx.passes.device import Kernel
from amp_fx.passes.graph import aten_graph as g
from amp_fx.passes.graph import editing, nodes, strides, walks
from amp_fx.passes.graph.aten_graph import aten, value
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.frozen import FrozenGraph, Operand, Packing
from amp_fx.passes.graph.matmuls import operands
from amp_fx.passes.graph.nodes import NodeInfo
from amp_fx.passes.plan import Plan

BF16 = torch.bfloat16
_CPU = torch.device("cpu")
_MIN_COLUMNS = 32  # a narrower weight would be mostly padding
_ROWS = 128  # of the large request that the layouts are timed for, beside a small one
_PACKED = "packed"
_VERDICT = Verdict(OURS, "freeze=True keeps its weight packed for this kernel")

library.define("cpu_unpack(Tensor packed, int[] size, int[] stride) -> Tensor")


def _pack(weight: Tensor) -> Tensor:
    """`weight` is a linear layer's [N, K], or a convolution's."""
    return pack(weight.movedim(1, -1).flatten(1).T, BF16)


def _unpack_fake(packed: Tensor, size: Sequence[int], stride: Sequence[int]) -> Tensor:
    return packed.new_empty_strided(size, stride)


def _unpack(packed: Tensor, size: Sequence[int], stride: Sequence[int]) -> Tensor:
    weight = _unpack_fake(packed, size, stride)
    rows = packed.permute(0, 2, 1, 3).flatten(2).flatten(0, 1)
    target = weight.movedim(1, -1)
    target.copy_(rows[: size[0], : weight[0].numel()].reshape(target.shape))
    return weight


unpack = library.register("cpu_unpack", _unpack, _unpack_fake)
_PACKING = Packing(_pack, _unpack)


# ------------------------------------------------------------ Dynamo's graph


def _freeze(graph: FrozenGraph, plan: Plan, options: Options) -> None:
    if not machine.chooses_kernels(options):
        return
    free = {decision.name for decision in plan.decisions if not decision.is_fixed}
    setup = Setup.now(options.kernels == OURS)
    for node in [node for node in graph.gm.graph.nodes if node.name in free and node.users]:
        info = nodes.of(node)
        if info.dtype != BF16 or info.device != _CPU or not (weight := _weight_of(info)):
            continue
        is_transposed = info.op not in ("linear", "conv1d", "conv2d")
        operand = graph.operand(weight, transposed=is_transposed)
        is_dense = strides.dense_order(tensor(weight)) is not None
        if operand is None or operand.form.dtype != BF16 or tensor(weight).dtype != BF16:
            continue
        if not (is_dense and setup.has_kernels and _is_packed(graph, operand, options, setup)):
            continue
        like = tensor(weight).t() if is_transposed else tensor(weight)
        with editing.inserting(graph.gm, node) as new:
            packed = new.proxy(graph.packed(operand, _PACKING))
            made = new.call(unpack, packed, list(like.shape), list(like.stride()))
            graph.replace(node, weight, (made.t() if is_transposed else made).node)
            # PyTorch folds a batch into the rows of any input only for a weight that requires grad.
            x = nodes.first_input(node)
            if info.op in ("linear", "matmul") and not _is_contiguous(tensor(x)):
                node.replace_input_with(x, new.proxy(x).contiguous().node)


def _is_contiguous(x: Tensor) -> bool:
    return x.dim() < 3 or strides.dense_order(x) == list(range(x.dim()))


def _weight_of(info: NodeInfo) -> Any:
    """The weight of a layer that our kernel can run."""
    if info.op in ("conv1d", "conv2d"):
        x, weight = tensor(info.first), info.argument(1, "weight")
        is_fixed = all(isinstance(size, int) for size in x.shape[1:]) and g.hints(x.shape)[0]
        is_simple = nodes.argument(info.node, 6, "groups", 1) == 1
        has_numbers = len(info.node.all_input_nodes) == len(info.floats)
        is_batched = x.dim() == tensor(weight).dim()
        return weight if is_fixed and is_simple and has_numbers and is_batched else None
    if (found := operands(info)) is None or tensor(found.right).dim() != 2:
        return None
    columns = tensor(found.right).shape[info.op != "linear"]
    is_row = found.addend is None or compat.same_shape(tensor(found.addend).shape, [columns])
    return found.right if is_row and found.left is not found.right else None


def _is_packed(graph: FrozenGraph, operand: Operand, options: Options, setup: Setup) -> bool:
    """Choose between a packed and a plain copy, in a way that no request's size changes."""
    weight, form = operand
    known = graph.weights[weight]
    if form._replace(packing=_PACKING) in known:
        return True
    is_stored_low, keeps = tensor(weight).dtype == BF16, options.freeze is Freeze.KEEP_WEIGHTS
    has_plain_copy = form._replace(view=None) in known and not (is_stored_low and keeps)
    is_table = any(nodes.of(each).op == "embedding" for each in _readers(weight))
    if has_plain_copy or (is_table and not keeps):
        return False
    columns, *sizes = form.view.size if form.view else tensor(weight).shape
    if columns < _MIN_COLUMNS or torch.Size(sizes).numel() < 2:
        return False
    if setup.forced or len(sizes) > 1:
        return True
    is_transposed = (form.view.stride if form.view else tensor(weight).stride())[1] == 1
    return _packing_pays(sizes[0], columns, is_transposed, is_stored_low and keeps, setup)


def _readers(weight: fx.Node) -> Any:
    return walks.ends(weight, lambda each: nodes.is_pure_cast(nodes.of(each)))


def _packing_pays(k: int, columns: int, is_transposed: bool, is_extra: bool, setup: Setup) -> bool:
    """Time our kernel on a packed weight beside each kernel on a plain one.

    A close result goes to the plain weight only if the packed one `is_extra` memory.
    """
    problem = matmuls.Problem(
        *((1, _ROWS, k, columns), BF16, BF16, BF16, (BF16, BF16), (False, is_transposed)),
        *(False, "none", False, False, True),
    )
    plain = matmuls.benchmark(problem, setup)
    packed = matmuls.benchmark(dataclasses.replace(problem, frozen=True), setup)

    def unpacked(kernel: Callable[..., Any], *calls: Any) -> Any:
        return kernel(*((*call[:3], None, None) for call in calls))

    kernels = {_PACKED: packed.candidates[OURS]}
    kernels |= {name: functools.partial(unpacked, each) for name, each in plain.candidates.items()}
    verdict = autotune.fastest(
        *(KERNEL.name, f"{plain.shape_class} {is_extra}", _CPU),
        *(kernels, packed.samples),
        tolerance=plain.tolerance,
        favoured=OURS if is_extra else _PACKED,
    )
    return verdict.name == _PACKED


# ------------------------------------------------------------ the joint graph


def match(node: fx.Node) -> Replacement | None:
    """Match a matmul or a convolution whose weight is a result of ``cpu_unpack``."""
    if node.target is convolutions.FORWARD:
        return _match_convolution(node)
    if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return None
    arguments: Any = node.args
    *bias, x, weight = arguments
    unpacked = g.past_views(weight, whole=True)[0]
    if unpacked.target is not unpack or value(unpacked).dim() != 2:
        return None
    is_transposed = compat.same_shape(value(weight).shape, value(unpacked).shape[::-1])
    if not (is_transposed and value(weight).stride() == value(unpacked).stride()[::-1]):
        return None
    tail, upcasts = activations.after(node), matmuls.upcast_chain(node)
    result = torch.float32 if upcasts else value(tail.last).dtype

    def install(_: str) -> None:
        added, columns = absorbing(bias[0]) if bias else None, value(weight).shape[1]
        given = (x, g.source(unpacked), added, BF16, result, tail.activation, columns)
        matmuls.replace(tail, upcasts, lambda last: g.call(last, matmul, *given))

    return Replacement(matmuls.KERNEL.name, install, _VERDICT)


def _match_convolution(node: fx.Node) -> Replacement | None:
    given = compat.arguments(node)
    if (weight := given["weight"]).target is not unpack:
        return None
    shape = list(value(weight).shape)
    names = ("stride", "padding", "dilation")
    geometry = [(list(given[name]) * 2)[: len(shape) - 2] for name in names]

    def install(_: str) -> None:
        tail = epilogues.after(node, given["bias"] and absorbing(given["bias"]))
        after = (tail.scale, tail.bias, tail.residual, tail.activation, value(tail.last).dtype)
        operands = (given["input"], g.source(weight), shape, *geometry, True)
        layouts.replace(tail.last, g.call(tail.last, convolution, *operands, *after))

    return Replacement(convolutions.KERNEL.name, install, _VERDICT)


KERNEL = Kernel("cpu_packed_weights", accepts=lambda format: False, freeze=_freeze)
