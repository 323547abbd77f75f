"""Find what each value is used for, and how it is scaled on the way, in backward sweeps."""

import functools
from collections.abc import Callable, Container, Iterable

import torch
import torch.nn.functional as F

from amp_fx.passes.graph import examples
from amp_fx.passes.plan import arithmetic, facts
from amp_fx.passes.plan.arithmetic import ONE, SUMS, Gain
from amp_fx.passes.plan.facts import Form, Value
from amp_fx.policy import ops

Gains = dict[Value, Gain]
Edges = Iterable[tuple[Value | None, Gain]]

COORDINATES = 4  # of a point, at the most
_FLOOR = 1e-2  # with this much added, a value is too far from zero for rounding error to matter
_AVERAGING = 32  # a divisor of this size brings a sum back from beyond its terms' range
_EXPONENTIAL = ops.SOFTMAX | {"log_softmax", "cross_entropy_loss", "logsumexp", "exp", "exp2"}
_READS_LOGITS = (_EXPONENTIAL - {"exp", "exp2"}) | {"argmax", "topk"}
_INTEGRAL = ("round", "floor", "ceil", "trunc", "remainder", "fmod", "floor_divide", "sum")
_SAMPLERS = ("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
_REDUCTIONS = ("sum", "mean", "norm", "linalg_norm", "linalg_vector_norm")


def _parts(value: Value, gain: Gain) -> Edges:
    return value.parts


def _also(*names: str) -> Callable[[Value, Gain], Edges]:
    return lambda value, gain: [(value.first, ONE)] if value.op in names else value.parts


def _first_of(names: Container[str | None]) -> Callable[[Value], Edges]:
    return lambda value: [(value.first, ONE)] if value.op in names else []


class Uses:
    """Each property maps the values that have one use to their gain on the way to it."""

    def __init__(self, values: Iterable[Value]) -> None:
        self._backward = list(values)[::-1]

    def _sweep(
        self, reads: Callable[[Value], Edges], passes: Callable[[Value, Gain], Edges] = _parts
    ) -> Gains:
        """The values that a use `reads`, and those that `passes` leads to from there.

        Each gets the largest gain on its way to such a use. None leads through a residual stream,
        which holds the error of every layer before it.
        """
        found: Gains = {}
        for value in self._backward:
            edges = list(reads(value))
            if (later := found.get(value)) is not None and not value.is_stream:
                edges += [(part, gain.then(later)) for part, gain in passes(value, later)]
            for part, gain in edges:
                if part is not None:
                    found[part] = gain.or_larger(found.get(part, gain))
        return found

    @functools.cached_property
    def angles(self) -> Gains:
        """What reaches sin or cos, except in ``x + sin(a * x)``, whose error is that of x."""
        ripples = {sine for value in self._backward for sine in _ripples(value)}

        def reads(value: Value) -> Edges:
            if value.op == "polar":
                return [(value.of(value.info.argument(1, "angle")), ONE)]
            rotates = value.op == "exp" and value.info.results[0].is_complex()
            is_sine = value.op in ("sin", "cos") and value not in ripples
            return [(value.first, ONE)] if rotates or is_sine else []

        return self._sweep(reads, _also("remainder", "fmod"))

    @functools.cached_property
    def indices(self) -> Gains:
        def reads(value: Value) -> Edges:
            sources = value.info.floats if arithmetic.makes_index(value.info) else []
            return [(value.of(node), ONE) for node in sources]

        return self._sweep(reads, _also(*_INTEGRAL))

    @functools.cached_property
    def minimized(self) -> Gains:
        """The distances whose argmin is taken."""

        def reads(value: Value) -> Edges:
            least = value.op == "topk" and value.info.argument(3, "largest") is False
            least |= value.op == "min" and len(value.info.results) == 2
            return [(value.first, ONE)] if least or value.op == "argmin" else []

        return self._sweep(reads, _also("sqrt"))

    @functools.cached_property
    def grids(self) -> Gains:
        def reads(value: Value) -> Edges:
            if value.op in _SAMPLERS:
                return [(value.of(value.info.argument(1, "grid")), ONE)]
            is_affine = value.info.node.target is F.affine_grid
            if is_affine or value.op == "affine_grid_generator":
                return [(value.of(value.info.argument(0, "theta")), ONE)]
            return []

        def passes(value: Value, gain: Gain) -> Edges:
            transforms = value.operands and arithmetic.terms_summed(value.info) <= COORDINATES
            return [*value.parts, *((each, ONE) for each in value.operands if transforms)]

        return self._sweep(reads, passes)

    @functools.cached_property
    def logarithms(self) -> Gains:
        def passes(value: Value, gain: Gain) -> Edges:
            pooled = [] if value.is_layer else filter(is_magnitude, value.operands)
            return [*_stays_near_zero(value, gain), *((each, ONE) for each in pooled)]

        return self._sweep(_first_of(("log", "log2", "log10")), passes)

    @functools.cached_property
    def divisors(self) -> Gains:
        def reads(value: Value) -> Edges:
            if value.op == "div":
                return [(value.of(arithmetic.pair(value.info)[1]), ONE)]
            return [(value.first, ONE)] if (arithmetic.exponent(value.info) or 0) < 0 else []

        return self._sweep(reads, _stays_near_zero)

    @functools.cached_property
    def exponents(self) -> Gains:
        """Logits, and all else whose absolute error becomes a relative one."""
        return self._sweep(_first_of(_EXPONENTIAL))

    @functools.cached_property
    def logits(self) -> Gains:
        """What becomes probabilities, a loss or a choice."""
        return self._sweep(_first_of(_READS_LOGITS), _also("tanh"))

    @functools.cached_property
    def returned(self) -> Gains:
        def reads(value: Value) -> Edges:
            return [(each, ONE) for each in value.inputs.values() if value.info.node.op == "output"]

        return self._sweep(reads)

    @functools.cached_property
    def scores(self) -> Gains:
        """Attention scores: they become probabilities, which weigh the values in a matmul."""
        weights = self._sweep(lambda value: [(each, ONE) for each in value.operands])

        def reads(value: Value) -> Edges:
            weighs = value.op in ops.SOFTMAX or (
                value.op == "exp" and value.form is Form.PROBABILITIES
            )
            return [(value.first, ONE)] if weighs and value in weights else []

        return self._sweep(reads, _also("tanh"))

    @functools.cached_property
    def activated(self) -> Gains:
        """What a layer's activation or norm reads."""
        return self._sweep(_first_of(ops.ACTIVATION | ops.NORM), _scales)

    @functools.cached_property
    def magnified(self) -> Gains:
        """Every value, with what it is multiplied by before it is put to use."""
        return self._sweep(_consumed, _scales)

    @functools.cached_property
    def shrunk(self) -> Gains:
        """Every value, with what it is divided by. `times` stands for a total or a count."""

        def passes(value: Value, later: Gain) -> Edges:
            return [(part, gain.inverse()) for part, gain in _scales(value, later)]

        return self._sweep(_consumed, passes)

    @functools.cached_property
    def averaged(self) -> Gains:
        """What is divided by a total or a count, perhaps after a further matmul."""

        def reads(value: Value) -> Edges:
            if any(each.is_inverse for each in value.operands):
                return [(value, ONE), *((each, ONE) for each in value.operands)]
            gain = self.shrunk.get(value, ONE)
            if not (gain.times or gain.size >= _AVERAGING) or value.is_layer:
                return []
            return [(value, ONE), *((each, ONE) for each in value.operands)] * bool(value.operands)

        return self._sweep(
            reads, lambda value, gain: () if value.operands else _scales(value, gain)
        )


def is_magnitude(value: Value) -> bool:
    return value.form in (Form.MAGNITUDE, Form.LENGTH, Form.POWER)


def _scales(value: Value, gain: Gain) -> Edges:
    """The parts, unless two whole activations are added that are not both pieces of one sum."""
    if value.op == "tanh":  # a soft cap divides before it and multiplies after it
        return [(value.first, ONE)]
    if value.op in SUMS and sum(facts.is_whole(part, value) for part, _ in value.parts) > 1:
        pieces = (t.terms or (t.operands and not t.is_layer) for t, _ in value.terms)
        return value.parts if all(pieces) and not value.is_stream else []
    return value.parts


def _consumed(value: Value) -> Edges:
    """The inputs that a node does more with than to move, shift or scale them."""
    has_effect = value.info.node.op == "output" or isinstance(
        examples.value_of(value.info.node), torch.Tensor | tuple | list
    )
    if not has_effect or value.op in ops.METADATA:
        return []
    passed = {part for part, _ in _scales(value, ONE)}
    return [(each, ONE) for each in value.inputs.values() if each not in passed]


def _stays_near_zero(value: Value, gain: Gain) -> Edges:
    """The inputs whose values near zero give this node's values near zero."""
    if (arithmetic.offset(value.info) or 0) >= _FLOOR:
        return []
    is_modulus = value.op in _REDUCTIONS and arithmetic.terms_summed(value.info) <= 2
    if is_modulus or value.op == "hypot" or (arithmetic.exponent(value.info) or 0) > 0:
        return [(each, ONE) for each in value.inputs.values()]
    return value.parts


def _ripples(value: Value) -> Iterable[Value]:
    """The sines that this sum adds to their own arguments."""
    terms = {term for term, _ in value.terms}
    for sine in {source for term in terms for source in term.sources}:
        if sine.op in ("sin", "cos") and (angle := sine.first) is not None:
            slow = angle.gain.size < facts.FREQUENCY
            if slow and not terms.isdisjoint(term for term, _ in angle.summands()):
                yield sine
