"""Match each matmul, and benchmark the stock kernel, oneDNN's linear layer and ours."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from amp_fx import compat
from amp_fx.autotune import OURS, STOCK, Benchmark, Replacement, size_class
from amp_fx.compat import onednn
from amp_fx.cpu_kernels import library
from amp_fx.cpu_kernels.linear import linear
from amp_fx.cpu_kernels.matmul import ACTIVATIONS, matmul, pack
from amp_fx.passes.context import Context
from amp_fx.passes.cpu import activations, machine, samples
from amp_fx.passes.cpu.machine import Setup
from amp_fx.passes.cpu.operands import Operand, absorbing, is_supported
from amp_fx.passes.cpu.tied_weights import SCATTERS
from amp_fx.passes.device import Feature, Kernel
from amp_fx.passes.graph import aten_graph as g
from amp_fx.passes.graph.aten_graph import CONVERT, VIEWS, aten, value
from amp_fx.passes.graph.nodes import NodeInfo
from amp_fx.policy import ops

BF16, FP32 = torch.bfloat16, torch.float32
_OPS = ("linear", "matmul", "mm", "addmm", "bmm")

_MIN_WORK = 1 << 17  # multiply-adds and elements read: below this, the call is all that costs
_SAMPLE_WORK = 1 << 29  # multiply-adds
_LARGE = 1 << 24  # the elements of a matrix that fits no cache
FEW_ROWS, _COLD_BYTES = 64, 48 << 20
_SOME_ROWS = 8  # a small request, which is timed beside a large one where the rows are dynamic


@dataclasses.dataclass(frozen=True)
class Problem:
    """All that the speed of one matmul depends on."""

    sizes: tuple[int, ...]  # batches, M, K, N
    compute: torch.dtype
    traced: torch.dtype  # what the stock op runs in
    result: torch.dtype
    stored: tuple[torch.dtype, torch.dtype]  # the operands' dtypes in memory
    transposed: tuple[bool, bool]
    bias: bool
    activation: str
    frozen: bool
    batched: bool
    any_rows: bool  # the number of rows is dynamic, so that it may be small too


def match(node: fx.Node, setup: Setup) -> Replacement | None:
    bias, (first, second) = (node.args[0] if len(node.args) == 3 else None), node.args[-2:]
    assert isinstance(first, fx.Node) and isinstance(second, fx.Node)
    if node.kwargs or not is_supported(node, first, second) or not _is_row(bias, node):
        return None
    *batch, rows, k = g.typical(value(first).shape)
    sizes = (math.prod(batch), rows, k, g.typical(value(node).shape)[-1])
    if math.prod(sizes) + 8 * sizes[0] * k * sizes[3] < _MIN_WORK and not setup.forced:
        return None

    traced, operands = value(node).dtype, [Operand(first), Operand(second)]
    upcast = setup.has_kernels and all(operand.is_upcast for operand in operands)  # low_inputs
    compute = BF16 if upcast else traced
    if upcast:
        operands = [Operand(operand.uncast()) for operand in operands]
    # A frozen 16-bit weight that is upcast for few rows is best left as it is stored.
    stays = operands[1].is_upcast and not upcast and rows <= FEW_ROWS
    frozen = (
        operands[1].is_frozen and not stays and not batch and isinstance(value(node).shape[1], int)
    )
    absorbed = [o.is_cast and o.is_weight and not (frozen and o is operands[1]) for o in operands]
    other = {BF16: FP32, FP32: BF16}
    stored = [other[compute] if inside else compute for inside in absorbed]
    tail, upcasts = activations.after(node), upcast_chain(node)
    problem = Problem(
        sizes=sizes,
        compute=compute,
        traced=traced,
        result=FP32 if upcasts else value(tail.last).dtype,
        stored=(stored[0], stored[1]),
        transposed=(_is_transposed(first), _is_transposed(second)),
        bias=bias is not None,
        activation=tail.activation,
        frozen=frozen,
        batched=bool(batch),
        any_rows=not batch and not isinstance(value(node).shape[0], int),
    )

    def install(name: str) -> None:
        if name == "onednn":
            replace(
                tail, upcasts, lambda at: g.call(at, linear, first, second, bias, tail.activation)
            )
        else:
            replace(tail, upcasts, lambda at: _call_ours(at, operands, bias, problem))

    return Replacement(KERNEL.name, install, benchmark(problem, setup))


def replace(
    tail: activations.Tail, upcasts: list[fx.Node], call: Callable[[fx.Node], fx.Node]
) -> None:
    """Replace a matmul and its activation or its `upcast_chain` by the node that `call` makes."""
    last = upcasts[-1] if upcasts else tail.last
    new = call(last)
    for view in upcasts[:-1] or ([tail.reshape] if tail.reshape else []):
        assert callable(view.target)
        new = g.call(last, view.target, new, *view.args[1:])
    g.replace(last, new)


def _call_ours(before: fx.Node, operands: list[Operand], bias: Any, p: Problem) -> fx.Node:
    a, b = (absorbing(operand.node) for operand in operands)
    columns = None
    if p.frozen:
        columns, b = value(b).shape[1], g.call(before, pack, b, p.compute)
    bias = bias and absorbing(bias)
    return g.call(before, matmul, a, b, bias, p.compute, p.result, p.activation, columns)


def _is_row(bias: Any, matmul: fx.Node) -> bool:
    if bias is None:
        return True
    shape = value(bias).shape
    return len(shape) == 1 and compat.known_equal(shape[0], value(matmul).shape[1])


def _is_transposed(node: fx.Node) -> bool:
    return g.hints(value(node).stride())[-1] != 1


def upcast_chain(matmul: fx.Node) -> list[fx.Node]:
    """The views and the cast between a 16-bit matmul and a float32 output, such as a gradient."""
    chain = [matmul]
    while len(chain[-1].users) == 1 and (chain[-1] is matmul or chain[-1].target in VIEWS):
        chain.append(next(iter(chain[-1].users)))
    cast = chain[-1]
    if cast.target is not CONVERT or (value(matmul).dtype, value(cast).dtype) != (BF16, FP32):
        return []
    same_layout = compat.same_strides(value(cast), value(g.source(cast)))
    return chain[1:] if same_layout and _is_returned(cast) else []


def _is_returned(node: fx.Node) -> bool:
    passed_on = (u for u in node.users if u.target in (*VIEWS, *SCATTERS) and u.args[0] is node)
    return any(u.op == "output" for u in node.users) or any(map(_is_returned, passed_on))


def benchmark(p: Problem, setup: Setup) -> Benchmark:
    batches, rows, k, columns = sizes = _sample_sizes(p, setup)
    is_linear = not p.batched and p.compute == p.traced and onednn.supports(p.compute)

    def stock(a: Tensor, bias: Tensor | None, b: Tensor, *_: Any) -> Tensor:
        a, b = (x.to(p.compute).to(p.traced) for x in (a, b))
        matmul = a @ b if bias is None else torch.addmm(bias, a, b)
        return ACTIVATIONS[p.activation](matmul).to(p.result)

    def by_onednn(
        a: Tensor, bias: Tensor | None, b: Tensor, _: Any, packed: Tensor | None
    ) -> Tensor:
        if packed is None:
            return linear(a.to(p.compute), b.to(p.compute), bias, p.activation)
        return onednn.with_weight(a.to(p.compute), packed, bias, p.activation).to(p.result)

    def ours(a: Tensor, bias: Tensor | None, b: Tensor, packed: Tensor | None, _: Any) -> Tensor:
        right, width = (b, None) if packed is None else (packed, columns)
        return matmul(a, right, bias, p.compute, p.result, p.activation, width)

    # With freezing, Inductor packs the weight for a library itself.
    kernels: dict[str, Callable[..., Tensor]] = {
        STOCK: by_onednn if p.frozen and is_linear else stock
    }
    if is_linear and not p.frozen and p.transposed == (False, True) and p.result == p.compute:
        kernels["onednn"] = by_onednn
    upcasts = p.stored[1] == BF16 and p.compute == FP32 and not (p.batched or p.frozen)
    if setup.has_kernels or (upcasts and p.transposed[1] and library.available(full=False)):
        kernels[OURS] = ours

    def right_operand(*batch: int) -> tuple[Tensor | None, ...]:
        b = samples.matrix((*batch, k, columns), p.stored[1], p.transposed[1])
        if not p.frozen:
            return b, None, None
        return b, pack(b, p.compute), onednn.pack(b, rows) if is_linear else None

    def inputs() -> list[Any]:
        batch = (batches,) if p.batched else ()
        a = samples.matrix((*batch, rows, k), p.stored[0], p.transposed[0])
        bias = samples.matrix((1, columns), p.traced)[0] if p.bias else None
        # With few rows the time goes into fetching the weight, which a model finds in no cache.
        few = min(rows, _SOME_ROWS) if p.any_rows else rows
        most = setup.scaled(_SAMPLE_WORK) // (few * k * columns)
        enough = min(setup.scaled(_COLD_BYTES) // (4 * k * columns), most, 32)
        copies = max(1, enough) if few <= FEW_ROWS and not p.batched else 1
        rights = [right_operand(*batch) for _ in range(copies)]
        calls = [(a[..., :few, :], bias, *right) for right in rights]
        return [*calls, (a, bias, *rights[0])] if few < rows else calls

    def on_each(kernel: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
        return lambda *calls: [kernel(*arguments) for arguments in calls]

    # A sample is run over and over, which hides the fresh memory that a separate pass needs.
    saves_a_pass = {*p.stored, p.result} != {p.compute} or p.activation != "none"
    return Benchmark(
        repr(dataclasses.replace(p, sizes=tuple(map(size_class, sizes)))),
        {name: on_each(kernel) for name, kernel in kernels.items()},
        inputs,
        tolerance=samples.tolerance(p.compute, p.result),
        favoured=OURS if saves_a_pass else STOCK,
    )


def _sample_sizes(p: Problem, setup: Setup) -> tuple[int, ...]:
    """Sizes that are quick to time, and that still miss the caches if the real ones do."""
    (batches, *sizes), work = p.sizes, setup.scaled(_SAMPLE_WORK)
    large = p.compute == BF16 and math.prod(sizes) // min(sizes) >= _LARGE
    while math.prod(sizes) > work * (32 if large else 1) or (
        math.prod(sizes) // min(sizes) > 2 * _LARGE
    ):
        longest = sizes.index(max(sizes))
        sizes[longest] = sizes[longest] // 64 * 32
    most = max(2 * setup.threads, work // 4 // math.prod(sizes))
    return min(batches, most), *sizes


def _writes_float32(info: NodeInfo, context: Context) -> bool:
    return info.op in ops.MATMUL and machine.has_kernels(info, context) and compat.KEEPS_CAST_PAIRS


def _upcasts_weights(info: NodeInfo, context: Context) -> bool:
    is_ours = info.op == "linear" and info.dtype in library.DTYPES
    return is_ours and machine.chooses_kernels(context.options.planned)


KERNEL = Kernel(
    "cpu_matmul",
    accepts=machine.accepts,
    matchers=dict.fromkeys((aten.mm.default, aten.addmm.default, aten.bmm.default), match),
    features={
        Feature.FLOAT32_RESULT: _writes_float32,
        Feature.DOWNCASTS_WEIGHTS: machine.downcasts_weights_of(*_OPS),
        Feature.UPCASTS_WEIGHTS: _upcasts_weights,
    },
)
