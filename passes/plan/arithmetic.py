"""Read one node as arithmetic, however it is spelled: what it scales, adds or multiplies."""

import math
from typing import Any, NamedTuple

import torch

from amp_fx.compat.sizes import served_number
from amp_fx.passes.graph import examples
from amp_fx.passes.graph.nodes import ITEM, NodeInfo
from amp_fx.passes.plan import costs
from amp_fx.policy import ops

# The result holds some of the first argument's values, or all of them.
PICKS = ops.PICK | {ITEM}
MOVES = ops.ANY_VIEW | ops.CAST | ops.REARRANGE | PICKS
SUMS = ("add", "sub", "rsub")
_DYNAMIC = 4096  # stands for a dynamic size that has no smaller bound
_EXTREME = 1e30


class Gain(NamedTuple):
    """What a value is multiplied by."""

    number: float = 1.0
    times: bool = False  # and by something that only the data can tell
    over: bool = False  # and it is divided by such a thing

    @property
    def size(self) -> float:
        return min(max(abs(self.number), 1 / _EXTREME), _EXTREME)

    @property
    def is_known(self) -> bool:
        return not (self.times or self.over)

    def then(self, other: "Gain") -> "Gain":
        number = math.copysign(self.size * other.size, self.number * other.number)
        return Gain(number, self.times or other.times, self.over or other.over)

    def inverse(self) -> "Gain":
        return Gain(math.copysign(1 / self.size, self.number), self.over, self.times)

    def or_larger(self, other: "Gain") -> "Gain":
        return Gain(max(self.size, other.size), self.times or other.times, self.over or other.over)


ONE = Gain()


def number(arg: Any) -> float | None:
    """The number that an argument is, or None. A dynamic size counts as large."""
    return served_number(examples.value_of(arg), _DYNAMIC)


def gain_of(arg: Any) -> Gain:
    known = number(arg)
    return Gain(times=True) if known is None else Gain(known)


def option(info: NodeInfo, name: str) -> Gain:
    """A factor that an op takes by keyword, such as `alpha`."""
    return gain_of(info.node.kwargs.get(name, 1))


def elements(shape: Any) -> float:
    """The element count of a shape. A dynamic size counts as large."""
    sizes = (number(size) for size in shape)
    return math.prod(_DYNAMIC if size is None else size for size in sizes)


def pair(info: NodeInfo) -> tuple[Any, Any]:
    """The left and right side of a binary operator."""
    left = info.argument(0, "input")
    right = info.argument(1, "exponent" if info.op == "pow" else "other")
    is_reflected = info.op == "rsub" or "__r" in str(getattr(info.node.target, "__name__", ""))
    is_reflected |= info.node.op == "call_method" and str(info.node.target).startswith("__r")
    return (right, left) if is_reflected else (left, right)


def exponent(info: NodeInfo) -> float | None:
    """The power to which a node raises its first argument, if it does."""
    if info.op == "pow":
        return number(pair(info)[1])
    return {"square": 2, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1}.get(info.op or "")


def offset(info: NodeInfo) -> float | None:
    """The number that a node adds to a tensor, or below which it clamps it."""
    if info.op == "add":
        return next((n for n in map(number, pair(info)) if n is not None), None)
    return number(info.argument(1, "min")) if info.op in ("clamp", "clamp_min") else None


def terms_summed(info: NodeInfo) -> float:
    """How many terms go into each result of a matrix op or a reduction."""
    if not info.results or not (outputs := elements(info.results[0].shape)):
        return 0
    if info.op not in ops.MATRIX:
        source = examples.tensor(info.first)
        return 0 if source is None else elements(source.shape) / outputs
    sizes = costs.Sizes()
    flops = sizes.largest(costs.flops(info, sizes))
    return _DYNAMIC if flops is None else flops / 2 / outputs


def makes_index(info: NodeInfo) -> bool:
    """Whether a node makes floats integers of a type that can count beyond bfloat16's 256."""
    large = (torch.int16, torch.int32, torch.int64)
    is_cast = info.op in ops.CAST or info.op in ("bucketize", "searchsorted")
    return is_cast and any(t.dtype in large for t in info.results)
