"""Find the activation that follows a matmul, however the program or Inductor decomposes it.

A formula is brought to a form in which the order and the nesting of terms and factors do not show.
Nothing is multiplied out and nothing cancels, so each term that the program wrote is still there.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx

from amp_fx import compat
from amp_fx.passes.cpu.operands import is_supported
from amp_fx.passes.graph.aten_graph import CONVERT, RESHAPES, aten, source, value

_SAME = 1e-7  # constants that float32 can hardly tell apart
_EXACT = (CONVERT, *RESHAPES)
_MAX_NODES = 20


class Formula(NamedTuple):
    """``number + sum(parts)``, ``number * prod(parts)``, or a function of one part."""

    kind: str
    parts: tuple["Formula", ...] = ()
    number: float = 0.0


X = Formula("x")
Term = Formula | float


def _joined(kind: str, terms: tuple[Term, ...]) -> Formula:
    parts: list[Formula] = []
    numbers: list[float] = []
    for term in terms:
        if not isinstance(term, Formula):
            numbers.append(term)
        elif term.kind == kind:
            parts += term.parts
            numbers.append(term.number)
        else:
            parts.append(term)
    if kind == "sum" and len(numbers) > 1:  # 1e9 + x - 1e9 is not x
        return Formula("unknown")
    number, neutral = (sum(numbers), 0) if kind == "sum" else (math.prod(numbers), 1)
    if len(parts) == 1 and number == neutral:
        return parts[0]
    return Formula(kind, tuple(sorted(parts)), number)


def plus(*terms: Term) -> Formula:
    return _joined("sum", terms)


def times(*factors: Term) -> Formula:
    return _joined("product", factors)


def _function(name: str) -> Callable[[Formula], Formula]:
    return lambda argument: Formula(name, (argument,))


erf, exp, tanh, sigmoid, inverse = map(_function, ("erf", "exp", "tanh", "sigmoid", "inverse"))


def _divide(a: Term, b: Term) -> Formula:
    return times(a, inverse(b) if isinstance(b, Formula) else 1 / b if b else math.nan)


def _power(base: Formula, exponent: float) -> Formula:
    is_small = exponent in (2, 3) and len(base.parts) <= 3
    return times(*[base] * int(exponent)) if is_small else Formula("unknown")


_OPS: dict[Any, Callable[..., Formula]] = {
    aten.add.Tensor: plus,
    aten.sub.Tensor: lambda a, b: plus(a, times(b, -1) if isinstance(b, Formula) else -b),
    aten.mul.Tensor: times,
    aten.div.Tensor: _divide,
    aten.neg.default: lambda a: times(a, -1),
    aten.pow.Tensor_Scalar: _power,
    aten.erf.default: erf,
    aten.exp.default: exp,
    aten.sigmoid.default: sigmoid,
    aten.tanh.default: tanh,
    aten.relu.default: _function("relu"),
}

_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715
_KNOWN = (
    ("relu", Formula("relu", (X,))),
    ("gelu", times(0.5, X, plus(1, erf(times(X, math.sqrt(0.5)))))),
    ("gelu_tanh", times(0.5, X, plus(1, tanh(times(_SLOPE, plus(X, times(_CUBIC, X, X, X))))))),
    ("gelu_tanh", times(0.5, X, plus(1, tanh(times(_SLOPE, X, plus(1, times(_CUBIC, X, X))))))),
    ("silu", times(X, sigmoid(X))),
    ("silu", _divide(X, plus(1, exp(times(X, -1))))),
)


def _same(a: Formula, b: Formula) -> bool:
    alike = (a.kind, len(a.parts)) == (b.kind, len(b.parts))
    close = math.isclose(a.number, b.number, rel_tol=_SAME)
    return alike and close and all(map(_same, a.parts, b.parts))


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
        if node.target in (CONVERT, *_OPS) and is_supported(node) and not node.kwargs:
            inputs = node.all_input_nodes
            if all(arg in region and region[arg] is region.get(inputs[0]) for arg in inputs):
                return node
    return None


def _name(nodes: list[fx.Node]) -> str | None:
    found = {nodes[0]: X}
    for node in nodes[1:]:
        if node.target in _EXACT:
            found[node] = found[source(node)]
        else:
            terms: Any = [found[arg] if isinstance(arg, fx.Node) else arg for arg in node.args]
            found[node] = _OPS[node.target](*terms)
    return next((name for name, known in _KNOWN if _same(found[nodes[-1]], known)), None)
