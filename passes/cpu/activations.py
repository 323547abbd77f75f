"""Find the activation that follows a matmul, however the program or Inductor spells it out."""

import dataclasses
from typing import Any

from torch import fx

from amp_fx import compat
from amp_fx.passes.cpu import formulas
from amp_fx.passes.cpu.operands import is_supported
from amp_fx.passes.graph.aten_graph import CONVERT, RESHAPES, source, value

_EXACT = (CONVERT, *RESHAPES)
_MAX_NODES = 20


@dataclasses.dataclass(frozen=True)
class Tail:
    """`last` is the activation of the matmul, and nothing else reads what lies between."""

    activation: str
    last: fx.Node
    reshape: fx.Node | None = None  # gives `last` its shape


def after(matmul: fx.Node) -> Tail:
    found = Tail("none", matmul)
    if compat.inductor_setting("emulate_precision_casts"):  # the user wants each rounding
        return found
    region: dict[fx.Node, fx.Node | None] = {matmul: None}  # with the reshape that each has had
    while len(region) < _MAX_NODES and (node := _next(region)) is not None:
        region[node] = node if node.target in RESHAPES else region[node.all_input_nodes[0]]
        closed = all(
            user in region for inner in region if inner is not node for user in inner.users
        )
        is_no_larger = value(node).dtype.itemsize <= value(matmul).dtype.itemsize
        if closed and is_no_larger and (name := _name(list(region))):
            found = Tail(name, node, region[node])
    return found


def _next(region: dict[fx.Node, fx.Node | None]) -> fx.Node | None:
    for node in (user for inner in region for user in inner.users if user not in region):
        if node.target in RESHAPES:
            return node
        if node.target in (CONVERT, *formulas.OPS) and is_supported(node) and not node.kwargs:
            inputs = node.all_input_nodes
            if all(arg in region and region[arg] is region.get(inputs[0]) for arg in inputs):
                return node
    return None


def _name(nodes: list[fx.Node]) -> str | None:
    found = {nodes[0]: formulas.X}
    for node in nodes[1:]:
        if node.target in _EXACT:
            found[node] = found[source(node)]
        else:
            terms: Any = [found[arg] if isinstance(arg, fx.Node) else arg for arg in node.args]
            found[node] = formulas.OPS[node.target](*terms)
    return formulas.name_of(found[nodes[-1]])
