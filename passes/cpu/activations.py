"""Find the activation that follows a product, however the program or Inductor spells it out."""

import dataclasses
import functools
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.compat import lowering
from amp_fx.cpu_kernels.matmul import ACTIVATIONS
from amp_fx.passes.aten_graph import CONVERT, RESHAPES, aten, source, value
from amp_fx.passes.cpu.operands import is_supported

# Compositions of these are analytic, so two that agree at many points are the same function.
_SMOOTH = (
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.neg.default),
    *(aten.erf.default, aten.exp.default, aten.sigmoid.default, aten.tanh.default),
    aten.pow.Tensor_Scalar,
)
_EXACT = (CONVERT, *RESHAPES)
_MAX_NODES = 20


@dataclasses.dataclass(frozen=True)
class Tail:
    """`last` is the activation of the product, and nothing else reads what lies between."""

    activation: str
    last: fx.Node
    reshape: fx.Node | None = None  # gives `last` its shape


def after(product: fx.Node) -> Tail:
    found = Tail("none", product)
    if lowering.setting("emulate_precision_casts"):  # the user wants each rounding
        return found
    region: dict[fx.Node, fx.Node | None] = {product: None}  # with the reshape that each has had
    while len(region) < _MAX_NODES and (node := _next(region)) is not None:
        region[node] = node if node.target in RESHAPES else region[node.all_input_nodes[0]]
        closed = all(
            user in region for inner in region if inner is not node for user in inner.users
        )
        narrower = value(node).dtype.itemsize <= value(product).dtype.itemsize
        if closed and narrower and (name := _name(list(region))):
            found = Tail(name, node, region[node])
    return found


def _next(region: dict[fx.Node, fx.Node | None]) -> fx.Node | None:
    for node in (user for inner in region for user in inner.users if user not in region):
        if node.target in RESHAPES:
            return node
        if node.target in (CONVERT, aten.relu.default, *_SMOOTH) and is_supported(node):
            inputs = node.all_input_nodes
            if all(arg in region and region[arg] is region.get(inputs[0]) for arg in inputs):
                return node
    return None


def _name(nodes: list[fx.Node]) -> str | None:
    computing = [node for node in nodes[1:] if node.target not in _EXACT]
    targets = [node.target for node in computing]
    if aten.relu.default in targets or not targets:
        return "relu" if len(targets) == 1 else None
    index = {nodes[0]: 0}
    program: list[Any] = []
    for node in nodes[1:]:
        if node.target in _EXACT:
            index[node] = index[source(node)]
            continue
        args = tuple((index[a],) if isinstance(a, fx.Node) else a for a in node.args)
        program.append((node.target, args, tuple(node.kwargs.items())))
        index[node] = len(program)
    return _recognise(tuple(program)) if index[nodes[-1]] == len(program) else None


@functools.lru_cache(1024)
def _recognise(program: tuple[tuple[compat.OpOverload, Any, Any], ...]) -> str | None:
    """A one-element tuple among the arguments stands for the value of that number."""
    with lowering.real_tensors():
        near = torch.linspace(-12, 12, 97, dtype=torch.float64, device="cpu")
        values = [torch.cat([near, near * 40, near / 1000])]
        for op, args, kwargs in program:
            given = (values[a[0]] if isinstance(a, tuple) else a for a in args)
            values.append(op(*given, **dict(kwargs)))
        for name in ("gelu", "gelu_tanh", "silu"):
            if torch.allclose(values[-1], ACTIVATIONS[name](values[0]), rtol=1e-7, atol=1e-8):
                return name
    return None
