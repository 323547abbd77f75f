"""Derive facts about each value from the ops that made it, in one forward sweep.

The facts come from ops, shapes and constants. None comes from a tensor's values or its float type.
They guide the choice of a precision and prove nothing, so a likely fact counts as one.
"""

import dataclasses
import enum
import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.graph import matmuls, walks, weights
from amp_fx.passes.graph.nodes import NodeInfo, NodeInfos
from amp_fx.passes.plan import arithmetic
from amp_fx.passes.plan.arithmetic import MOVES, ONE, PICKS, SUMS, Gain
from amp_fx.policy import ops

_MOST = 8  # sources, filters or terms of one value. A bound keeps the sweep linear.
_FEW_CHANNELS = 4
FREQUENCY = 4  # an angle that was multiplied by this much spans several periods
_AVERAGES = ("sum", "mean", "avg_pool1d", "avg_pool2d", "avg_pool3d")
_MAXIMA = ("amax", "max", "maximum", "logsumexp", "log_softmax", "_log_softmax")
_FILLED = ("ones", "ones_like", "new_ones", "full", "full_like", "new_full")
_SHAPED = (*_FILLED, "zeros_like", "new_zeros", "empty_like", "new_empty", "new_tensor")


class Form(enum.Enum):
    """What kind of numbers a value holds."""

    ANY = enum.auto()
    FRACTION = enum.auto()  # between 0 and 1
    PROBABILITIES = enum.auto()  # fractions that were normalized, as by softmax
    UNIT = enum.auto()  # vectors of length 1
    MAGNITUDE = enum.auto()  # an absolute value
    LENGTH = enum.auto()  # of vectors
    SPREAD = enum.auto()  # a standard deviation, or the root of a mean square
    POWER = enum.auto()  # a square or an exponential, which needs twice the range or more


_FORMS = {
    **dict.fromkeys(("sigmoid", "hardsigmoid", "one_hot"), Form.FRACTION),
    **dict.fromkeys(ops.SOFTMAX, Form.PROBABILITIES),
    **dict.fromkeys(("abs", "hypot"), Form.MAGNITUDE),
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm"), Form.LENGTH),
    **dict.fromkeys(("exp", "exp2"), Form.POWER),
    "normalize": Form.UNIT,
    "std": Form.SPREAD,
}
_LEAST = {"elu": -1.0, "celu": -1.0} | dict.fromkeys(("relu", "relu6", "softplus", *_FILLED), 0.0)


@dataclasses.dataclass(eq=False)
class Value:
    """A node's result. After a write in place, later readers get the value of the writing node."""

    info: NodeInfo
    inputs: dict[fx.Node, "Value"]
    # The inputs that it moves, selects, scales or adds, and the factors of a matmul.
    parts: list[tuple["Value", Gain]] = dataclasses.field(default_factory=list)
    operands: list["Value"] = dataclasses.field(default_factory=list)
    has_data: bool = False  # it depends on an input that is no parameter or buffer
    has_parameter: bool = False
    form: Form = Form.ANY
    least: float = -math.inf
    is_inverse: bool = False  # it is one over something
    is_homogeneous: bool = False  # a constant was appended to it, as to coordinates
    # It is `gain` times values of `base`. If it holds all of them, their `origin` is the same.
    base: "Value" = dataclasses.field(init=False, repr=False)
    origin: "Value" = dataclasses.field(init=False, repr=False)
    gain: Gain = ONE
    terms: tuple[tuple["Value", bool], ...] = ()  # of a sum: each base, and whether it is negated
    # It was made from `sources` by multiplying, averaging and `filters`, and by nothing else.
    sources: frozenset["Value"] = frozenset()
    filters: tuple["Value", ...] = ()
    square_of: frozenset["Value"] = frozenset()  # the sources, if it is a sum of their squares
    is_stream: bool = False  # a residual stream: a sum, plus what a layer made of that sum

    def __post_init__(self) -> None:
        self.base = self.origin = self
        self.sources = frozenset([self])

    def __repr__(self) -> str:
        return f"Value({self.info.node.name})"

    def of(self, arg: Any) -> "Value | None":
        """The value of one of its arguments, if that is a tensor."""
        return self.inputs.get(arg) if isinstance(arg, fx.Node) else None

    @property
    def op(self) -> str | None:
        return self.info.op

    @property
    def shape(self) -> Any:
        return self.info.results[0].shape

    @property
    def first(self) -> "Value | None":
        return self.of(self.info.first)

    @property
    def is_learned(self) -> bool:
        """Whether it is a weight that was made from parameters."""
        return self.has_parameter and not self.has_data

    @property
    def is_fixed(self) -> bool:
        """Whether it was made from buffers and constants alone."""
        return not (self.has_parameter or self.has_data)

    @property
    def is_layer(self) -> bool:
        return any(operand.is_learned for operand in self.operands)

    @property
    def is_gram(self) -> bool:
        """Whether a matmul sums the squares of one tensor's values, as ``x @ x`` does not."""
        if len(self.operands) != 2 or self.operands[0].origin is not self.operands[1].origin:
            return False
        transposes = self.op in ("linear", "einsum", "tensordot")
        return transposes or self.operands[0] is not self.operands[1]

    @property
    def scale(self) -> Gain:
        """All that a matmul's operands were scaled by, and its own `alpha`."""
        gain = arithmetic.option(self.info, "alpha")
        for operand in self.operands:
            gain = gain.then(operand.gain)
        return gain

    @property
    def filtered(self) -> "Value | None":
        """The signal, if this matmul applies a filter to it and is no ordinary layer."""
        if len(self.operands) != 2:
            return None
        signal, weight = self.operands
        if self.is_channelwise:
            filters, channels = (arithmetic.elements([size]) for size in weight.shape[:2])
            is_tiny = channels == 1 and filters <= _FEW_CHANNELS
            if is_tiny or not weight.has_parameter or weights.is_frozen(weight.base.info.node):
                return signal
        return signal if weight.is_fixed else weight if signal.is_fixed else None

    @property
    def is_channelwise(self) -> bool:
        """Whether this is a convolution that mixes next to no channels."""
        if self.op not in ops.CONVOLUTION or len(self.operands) != 2:
            return False
        is_transposed = matmuls.is_transposed_convolution(self.info)
        channels = self.operands[1].shape[int(not is_transposed) : 2]
        return all(arithmetic.elements([count]) <= _FEW_CHANNELS for count in channels)

    def summands(self, negated: bool = False) -> list[tuple["Value", bool]]:
        """Its base and the terms of that, each with whether it is negated."""
        negated ^= self.gain.number < 0
        own = self.base.operands and self.base.scale.number < 0
        return [(self.base, negated ^ bool(own)), *((v, negated ^ n) for v, n in self.base.terms)]


def is_whole(part: Value, of: Value) -> bool:
    """Whether an operand of a pointwise op is an activation, as no bias or scale is."""
    return part.has_data and compat.same_shape(part.shape, of.shape)


def gather(infos: NodeInfos) -> dict[fx.Node, Value]:
    """The facts about every node of a graph."""
    values: dict[fx.Node, Value] = {}
    tensors: dict[fx.Node, fx.Node] = {}  # of a node that writes in place: the one that it writes
    latest: dict[fx.Node, Value] = {}
    picks: dict[Any, Value] = {}
    for node, info in infos.items():
        given = (arg for arg in node.all_input_nodes if arg in latest or arg in tensors)
        values[node] = value = Value(info, {arg: latest[tensors.get(arg, arg)] for arg in given})
        if node.op == "get_attr":
            value = picks.setdefault(node.target, value)
        if node.op.startswith("call"):
            _derive(value, picks)
        elif node.op != "output":
            value.has_parameter = weights.is_parameter(node)
            value.has_data = not weights.is_weight(node)
        if info.in_place and info.first in value.inputs:
            assert info.first is not None
            tensors[node] = tensors.get(info.first, info.first)
            latest[tensors[node]] = value
            *views, base = walks.back(info.first, lambda each: infos[each].op in ops.VIEW)
            whole: Any = base if views and info.op == "copy" else None
            if (whole := tensors.get(whole, whole)) in latest:  # how export spells setitem
                value.parts.append((latest[whole], ONE))
                latest[whole] = value
            if whole or not info.results:
                value.info = dataclasses.replace(info, results=infos[whole or info.first].results)
        elif info.results:
            latest[node] = value
    _mark_streams(values.values())
    return values


def _mark_streams(values: Iterable[Value]) -> None:
    """Find the residual streams. Each sum has a bit, and each value those of the sums before it."""
    bits: dict[Value, int] = {}
    before: dict[Value, int] = {}
    before_a_layer: dict[Value, int] = {}
    for value in values:
        before[value] = before_a_layer[value] = 0
        for each in value.inputs.values():
            before[value] |= before.get(each, 0)
            before_a_layer[value] |= (before if value.operands else before_a_layer).get(each, 0)
        parts = value.parts if value.op in (*SUMS, "addcmul") and value.info.results else ()
        whole = [part for part, _ in parts if is_whole(part, value)]
        if len(whole) < 2:
            continue
        value.is_stream = any(
            skip.base.is_stream
            or (
                bits.get(skip.base, 0) & before_a_layer.get(branch, 0)
                and not _has_few_features(branch)
            )
            for skip, branch in itertools.permutations(whole, 2)
        )
        bits[value] = 1 << len(bits)
        before[value] |= bits[value]


def _has_few_features(branch: Value) -> bool:
    """Whether a branch has only a few features, as one that refines coordinates has."""
    if branch.base.operands:
        return matmuls.has_few_columns(branch.base.info)
    return arithmetic.elements(branch.shape[-1:]) <= matmuls.FEW_COLUMNS


def _holds_floats(value: Value) -> bool:
    return any(t.is_floating_point() or t.is_complex() for t in value.info.results)


def _derive(value: Value, picks: dict[Any, Value]) -> None:
    info = value.info
    if info.op in ops.MATRIX:
        value.operands = [value.inputs[node] for node in matmuls.factors(info)[0]]
    value.parts = [(part, gain) for part, gain in _parts(value) if part is not None]
    moved = value.first if info.op in MOVES else None
    read = [moved] if moved else [] if info.op in _SHAPED else value.inputs.values()
    value.has_data = any(each.has_data for each in read)
    value.has_parameter = any(each.has_parameter for each in read)
    if not info.results:
        return
    if moved and not _holds_floats(moved):
        if moved.info.results[0].dtype == torch.bool or moved.form is Form.FRACTION:
            value.form, value.least = Form.FRACTION, 0.0
    elif (main := _main_part(value)) is not None:
        _inherit(value, *main)
        if info.op in PICKS and not _picks_all(value):
            value.origin = picks.setdefault((main[0], info.op, str(info.node.args[1:])), value)
    elif value.operands:
        _derive_matmul(value)
    else:
        _compute(value)


def _parts(value: Value) -> list[tuple[Any, Gain]]:
    info, op = value.info, value.op
    floats = [value.of(node) for node in info.floats]
    if not (_holds_floats(value) or op == "setitem"):
        return []
    if op in MOVES or op == "neg":
        return [(value.first, Gain(-1.0) if op == "neg" else ONE)] * (info.first in info.floats)
    if op in ops.EXACT or op in ops.JOIN:
        return [(each, ONE) for each in floats]
    if op in ops.MATRIX:
        return [(value.of(matmuls.factors(info)[1]), arithmetic.option(info, "beta"))]
    if op == "addcmul":
        a, b = info.argument(1, "tensor1"), info.argument(2, "tensor2")
        gain = arithmetic.option(info, "value").then(Gain(times=True))
        return [(value.first, ONE), (value.of(a), gain), (value.of(b), gain)]
    if op not in (*SUMS, "mul", "div"):
        return []
    left, right = arithmetic.pair(info)
    if op in SUMS:
        gain = arithmetic.option(info, "alpha").then(Gain(1.0 if op == "add" else -1.0))
        return [(value.of(left), ONE), (value.of(right), gain)]
    by_right = _as_factor(value, right, divides=op == "div")
    if op == "div":
        return [(value.of(left), by_right)]
    return [(value.of(left), by_right), (value.of(right), _as_factor(value, left, divides=False))]


def _as_factor(value: Value, arg: Any, *, divides: bool) -> Gain:
    factor = value.of(arg)
    if factor is None:
        return arithmetic.gain_of(arg).inverse() if divides else arithmetic.gain_of(arg)
    over = divides != factor.is_inverse and factor.form not in (Form.LENGTH, Form.SPREAD)
    return Gain(times=not over, over=over)


def _sides(value: Value) -> list[Value]:
    """The tensor operands of a pointwise multiplication or division."""
    given = arithmetic.pair(value.info) if value.op in ("mul", "div") else ()
    return [side for side in map(value.of, given) if side is not None]


def _main_part(value: Value) -> tuple[Value, Gain] | None:
    """The part that this value merely moves, shifts or scales."""
    op, parts, sides = value.op, value.parts, _sides(value)
    if len(sides) == 2:
        if (op == "mul" and sides[0].origin is sides[1].origin) or _normalized(value):
            return None
        full = [part for part in parts if compat.same_shape(part[0].shape, value.shape)]
        if len(full) == 2:
            full = [part for part in full if part[0].has_data]
        return full[0] if len(full) == 1 else None
    if len(parts) != 1:
        return None
    floors = op in ("clamp", "clamp_min") and parts[0][0].least >= 0
    keeps = op in MOVES or op in (*SUMS, "mul", "div", "neg", "masked_fill", "tril", "triu")
    return parts[0] if keeps or floors else None


def _picks_all(value: Value) -> bool:
    assert value.first is not None
    if value.op != "getitem":
        return value.op == "slice" and compat.same_shape(value.shape, value.first.shape)
    index = value.info.node.args[1]
    return all(
        each in (None, Ellipsis, slice(None))
        for each in (index if isinstance(index, tuple) else [index])
    )


def _inherit(value: Value, main: Value, gain: Gain) -> None:
    value.base, value.origin, value.gain = main.base, main.origin, main.gain.then(gain)
    value.sources, value.filters, value.square_of = main.sources, main.filters, main.square_of
    value.is_inverse, value.is_homogeneous = main.is_inverse, main.is_homogeneous
    keeps_sign = gain.number > 0 and all(s.least >= 0 for s in _sides(value) if s is not main)
    if keeps_sign or main.form in (Form.PROBABILITIES, Form.UNIT):
        value.form = main.form
    if keeps_sign and value.op not in ("sub", "rsub") and (gain.is_known or main.least >= 0):
        shift = arithmetic.offset(value.info) if value.op == "add" else 0
        value.least = (main.least * gain.size if gain.is_known else 0) + (shift or 0)
    if value.op in ("pad", "constant_pad_nd"):
        fill = value.info.argument(3 if value.op == "pad" else 2, "value")
        value.is_homogeneous = arithmetic.number(fill) == 1


def _derive_matmul(value: Value) -> None:
    if all(operand.least >= 0 for operand in value.operands) and not value.parts:
        value.least = 0.0
    if (signal := value.filtered) is not None:
        value.sources, value.filters = signal.sources, (*signal.filters, value)[-_MOST:]
    if value.is_gram:
        value.square_of = value.operands[0].sources
    _add_up(value)


def _add_up(value: Value) -> None:
    terms = [term for part, gain in value.parts for term in part.summands(gain.number < 0)]
    value.terms = tuple(terms[-_MOST:])


def _normalized(value: Value) -> Form | None:
    """The form of a tensor that is divided by its own length or total, if this is one."""
    sides = _sides(value)
    if len(sides) != 2:
        return None
    for whole, size in [sides] if value.op == "div" else [sides, sides[::-1]]:
        if (value.op == "div") != size.is_inverse and size.sources == whole.sources:
            if size.form is Form.LENGTH:
                return Form.UNIT
            if size.base.op == "sum" and whole.least >= 0:
                return Form.PROBABILITIES
    return None


def _compute(value: Value) -> None:
    """Derive the facts of a value that is its own base."""
    info, op, first = value.info, value.op or "", value.first
    parts, sides = [part for part, _ in value.parts], _sides(value)
    power = arithmetic.exponent(info)
    value.form = _FORMS.get(op, Form.ANY)
    value.least = _LEAST.get(op, -math.inf)
    if form := _normalized(value):
        value.form = form
    elif op == "div" and not parts and sides:
        _raise(value, sides[0], -1)
    elif op == "mul" and len(sides) == 2 and sides[0].origin is sides[1].origin:
        _raise(value, sides[0], 2)
    elif power is not None and first is not None:
        _raise(value, first, power)
    elif sides:
        _combine(value, sides)
        if any(side.form is Form.PROBABILITIES for side in sides):
            value.form = Form.PROBABILITIES
    elif op in (*SUMS, "addcmul"):
        _add_up(value)
        if op == "add" and all(gain.number > 0 for _, gain in value.parts):
            value.least = sum(part.least for part in parts)
            value.form = Form.POWER if {p.form for p in parts} == {Form.POWER} else Form.ANY
    elif op in ops.JOIN and parts:
        _combine(value, [part for part in parts if part.has_data] or parts)
        value.is_homogeneous = any(part.base.op in _FILLED for part in parts) and op != "where"
    elif first is not None and (op in _AVERAGES or value.form is Form.LENGTH):
        value.sources, value.filters = first.sources, first.filters
        if op in _AVERAGES:
            value.square_of, value.least = first.square_of, 0.0 if first.least >= 0 else -math.inf
            value.form = Form.POWER if first.form is Form.POWER else Form.ANY
    elif value.form is Form.POWER and first is not None and _is_shifted(first):
        value.form = Form.PROBABILITIES
    elif op in ("clamp", "clamp_min") and (floor := arithmetic.offset(info)) is not None:
        value.least = floor
    if value.form not in (Form.ANY, Form.UNIT):
        value.least = max(value.least, 0.0)


def _combine(value: Value, inputs: list[Value]) -> None:
    sources = frozenset().union(*(each.sources for each in inputs))
    if len(sources) <= _MOST:
        value.sources = sources
        value.filters = tuple(f for each in inputs for f in each.filters)[-_MOST:]
    value.least = 0.0 if all(each.least >= 0 for each in inputs) else -math.inf
    forms = {each.form for each in inputs}
    value.form = forms.pop() if len(forms) == 1 else Form.ANY


def _raise(value: Value, root: Value, power: float) -> None:
    _combine(value, [root] * (2 if power == 2 else 1))
    value.is_inverse = root.is_inverse != (power < 0)
    if power == 2:
        value.square_of = root.sources
    if power >= 2:
        is_bounded = root.form in (Form.FRACTION, Form.PROBABILITIES, Form.UNIT)
        is_signed = power % 2 and root.least < 0
        value.form = Form.ANY if is_signed else Form.FRACTION if is_bounded else Form.POWER
    elif abs(power) == 0.5:
        is_length = root.square_of and root.base.op in ("sum", "einsum")
        is_spread = root.base.op in ("mean", "var", "var_mean")
        value.form = Form.LENGTH if is_length else Form.SPREAD if is_spread else Form.MAGNITUDE


def _is_shifted(exponent: Value) -> bool:
    """Whether the largest exponent was subtracted, as in a manual softmax."""
    return any(term.op in _MAXIMA for term, _ in exponent.summands())
