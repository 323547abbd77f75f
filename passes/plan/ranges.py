"""Find the values that can overflow float16, because so many terms are summed into them."""

import math
from collections.abc import Iterable

from amp_fx.passes.plan import arithmetic
from amp_fx.passes.plan.arithmetic import ONE
from amp_fx.passes.plan.facts import Form, Value
from amp_fx.passes.plan.uses import Uses
from amp_fx.policy import ops

_LONG = 512  # so many terms pass 65504 if each is the product of two values near 11
_VERY_LONG = 16384  # so many pass it if their mean is 4, and need no further sign
_AVERAGED = 128  # fewer are enough where a later division shows that the sum is large
_MAX_HEAD_DIM = 256  # some attention divides its scores by the head dimension
_SHRINKS = 8  # a division by this much is meant to bring a sum back


def is_long_sum(value: Value, uses: Uses) -> bool:
    """Whether a matmul of activations has many terms, and shows a sign that they add up."""
    forms = {operand.form for operand in value.operands}
    if value.is_layer or value.op in ops.ATTENTION or forms & {Form.PROBABILITIES, Form.UNIT}:
        return False
    if (terms := arithmetic.terms_summed(value.info)) < _LONG:
        return terms >= _AVERAGED and value not in uses.scores and value in uses.averaged
    if value in uses.scores:  # a dynamic size counts as long, but that of a head is not
        return value.is_gram and all(isinstance(n, int) for n in value.operands[0].shape[-2:])
    is_computed = all(operand.has_parameter for operand in value.operands)
    grows = any(v.least >= 0 and v.form is not Form.FRACTION for v in value.operands)
    if terms >= _VERY_LONG and all(isinstance(n, int) for v in value.operands for n in v.shape):
        return True
    return value.is_gram or value in uses.averaged or (grows and (is_computed or value.least >= 0))


def is_scaled_late(value: Value, uses: Uses) -> bool:
    """Whether a matmul is divided by more than terms of random signs would call for."""
    divisor = uses.shrunk.get(value, ONE).size / arithmetic.option(value.info, "alpha").size
    if divisor <= _SHRINKS or value.op in ops.ATTENTION:
        return False
    terms = arithmetic.terms_summed(value.info)
    if value in uses.scores:
        return divisor > max(_MAX_HEAD_DIM, 2 * math.sqrt(terms))
    return divisor >= (max(64, terms / 2) if value.is_layer else max(32, 2 * math.sqrt(terms)))


def large(values: Iterable[Value], uses: Uses) -> set[Value]:
    """The long sums, and what is made from them until it is scaled down."""
    found: set[Value] = set()
    for value in values:
        if value.operands:
            inherits = not found.isdisjoint(value.operands) and not value.is_layer
            is_large = inherits or is_long_sum(value, uses)
            is_large &= not any(operand.is_inverse for operand in value.operands)
        elif value.op == "sum" and (terms := value.first) is not None:
            grows = terms.least >= 0 and terms.form not in (Form.PROBABILITIES, Form.FRACTION)
            is_large = terms in found or (grows and arithmetic.terms_summed(value.info) >= _LONG)
        else:
            kept = (
                part for part, gain in value.parts if gain.is_known and gain.size * _SHRINKS > 1
            )
            is_large = not found.isdisjoint(kept)
        if is_large:
            found.add(value)
    return found
