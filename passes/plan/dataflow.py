"""Dataflow rules: matrix work that must stay float32 for where its values come from or go.

Each rule is a function that says whether it holds for a node that the table marks low.
`residual_write` is the one that asks for less: only the node's result must be float32.
The rules read `Flow`: the facts about each value (facts.py) and the uses that it reaches (uses.py).
"""

import math
from collections.abc import Callable

import torch

from amp_fx import compat
from amp_fx.passes.graph import matmuls, nodes, walks, weights
from amp_fx.passes.graph.nodes import NodeInfo
from amp_fx.passes.plan import arithmetic, facts
from amp_fx.passes.plan.arithmetic import ONE
from amp_fx.passes.plan.facts import Form
from amp_fx.passes.plan.flow import SHRINKS, is_long_sum
from amp_fx.passes.plan.flow import Flow as Flow
from amp_fx.passes.plan.uses import COORDINATES, is_magnitude
from amp_fx.policy import formats, ops

RULE_KEY = "amp_fx_rule"  # on a rewritten node: the dataflow rule that decided it
NOTED_KEY = "amp_fx_rules"  # the rules that hold for it in the whole program (surroundings.py)
_VOCABULARY = 4096
_MOST_EXPERTS = 512  # above this, the scores are a vocabulary's, and the matmul is too costly
_LARGE_GAIN = 16  # above this, the rounding error of a value near 1 is 3% and more
_COSINE_GAIN = 8  # cosines crowd together, so a smaller scale already shows their error
_MANY_POINTS = 16
_MAX_HEAD_DIM = 256  # some attention divides its scores by the head dimension
Holds = Callable[[NodeInfo, Flow], bool]
Rules = dict[Holds, str]  # each with the reason that a plan quotes


def first_to_hold(rules: Rules, info: NodeInfo, flow: Flow) -> Holds | None:
    """The first rule that holds for a node, in its own graph or in the program around it."""
    noted = info.node.meta.get(NOTED_KEY, ())
    return next((holds for holds in rules if holds.__name__ in noted or holds(info, flow)), None)


def angles(info: NodeInfo, flow: Flow) -> bool:
    value = flow.values[info.node]
    if value not in flow.uses.angles or info.op in ops.ATTENTION:
        return False
    gain = flow.uses.angles[value].then(value.scale)
    return info.op not in ops.CONVOLUTION or gain.size >= facts.FREQUENCY or not gain.is_known


def angles_ahead(info: NodeInfo, flow: Flow) -> bool:
    """Beyond a graph break no use is seen, so this goes by the signs of Fourier features."""
    value = flow.values[info.node]
    if not flow.exit.goes_on or info.op in ops.ATTENTION | ops.CONVOLUTION:
        return False
    if value not in flow.uses.returned or arithmetic.elements(value.shape[-1:]) >= _VOCABULARY:
        return False
    is_fast = flow.uses.returned[value].then(value.scale).size >= facts.FREQUENCY
    is_frozen = any(weights.is_frozen(operand.base.info.node) for operand in value.operands)
    is_projection = is_frozen and info.op != "linear" and not value.parts
    is_fixed = any(operand.is_fixed for operand in value.operands)
    return flow.exit.to_sine or is_fast or is_fixed or is_projection


def router_scores(info: NodeInfo, flow: Flow) -> bool:
    if info.node not in flow.ranked or info.op in ops.CONVOLUTION | ops.ATTENTION:
        return False
    shape = info.results[0].shape
    # A vocabulary has a fixed size, so a dynamic number of choices may always be a small one.
    return bool(shape) and not compat.known_true(shape[-1] > _MOST_EXPERTS)


def nearest(info: NodeInfo, flow: Flow) -> bool:
    value = flow.values[info.node]
    is_best_cosine = info.node in flow.ranked and all(v.form is Form.UNIT for v in value.operands)
    return info.op not in ops.ATTENTION and (is_best_cosine or value in flow.uses.minimized)


def index(info: NodeInfo, flow: Flow) -> bool:
    return flow.values[info.node] in flow.uses.indices


def sampling_grid(info: NodeInfo, flow: Flow) -> bool:
    return flow.values[info.node] in flow.uses.grids


def coordinates(info: NodeInfo, flow: Flow) -> bool:
    value = flow.values[info.node]
    if len(value.operands) != 2:
        return False
    if not value.has_parameter and any(operand.is_homogeneous for operand in value.operands):
        return True  # whatever its sizes, which may be dynamic
    matrix, points = sorted(value.operands, key=lambda v: arithmetic.elements(v.shape))
    sides = matrix.shape[:2] if info.op in ops.CONVOLUTION else matrix.shape[-2:]
    sizes = [arithmetic.elements([size]) for size in sides]
    if len(sizes) != 2 or not all(2 <= size <= COORDINATES for size in sizes):
        return False
    if arithmetic.terms_summed(info) > COORDINATES:
        return False
    count = arithmetic.elements(points.shape) / max(arithmetic.elements(matrix.shape), 1)
    is_pose = not matrix.is_learned or sizes == [3, 3]
    are_points = not points.has_parameter and count * max(sizes) >= _MANY_POINTS
    return points.is_homogeneous or (is_pose and are_points and info.op not in ops.CONVOLUTION)


def scaled_logits(info: NodeInfo, flow: Flow) -> bool:
    value, uses = flow.values[info.node], flow.uses
    if info.op in ops.ATTENTION:
        return False  # its kernels keep the scores in float32
    units = [operand.form is Form.UNIT for operand in value.operands]
    # Only on unit vectors does a scale before the matmul tell how large the result is.
    before = value.scale if (any(units) and not value.is_layer) or all(units) else ONE
    if value in uses.scores:
        gain = uses.scores[value].then(before)
        return gain.size > _LARGE_GAIN and before.is_known
    is_cosine = all(units) or (any(units) and not value.is_layer and value in uses.exponents)
    if is_cosine:
        gain = uses.magnified.get(value, ONE).then(before)
        return gain.size >= _COSINE_GAIN or not gain.is_known
    alpha = arithmetic.option(info, "alpha")
    return value in uses.exponents and uses.exponents[value].then(alpha).size > _LARGE_GAIN


def _may_cancel(value: facts.Value) -> bool:
    """Whether a matmul's error can be large beside its result, as its terms have both signs."""
    return value.least < 0 and not any(map(is_magnitude, value.operands))


def logarithm(info: NodeInfo, flow: Flow) -> bool:
    value = flow.values[info.node]
    return value in flow.uses.logarithms and _may_cancel(value)


def divisor(info: NodeInfo, flow: Flow) -> bool:
    value = flow.values[info.node]
    return value in flow.uses.divisors and _may_cancel(value)


def expanded_square(info: NodeInfo, flow: Flow) -> bool:
    return flow.values[info.node] in flow.cross_terms


def filter_difference(info: NodeInfo, flow: Flow) -> bool:
    return flow.values[info.node] in flow.cancelled


def stencil(info: NodeInfo, flow: Flow) -> bool:
    value, uses = flow.values[info.node], flow.uses
    if (value.filtered is None and not value.is_channelwise) or value in uses.activated:
        return False
    gain = uses.magnified.get(value, ONE)
    if not value.is_channelwise:
        return gain.size > _LARGE_GAIN
    signal, weight = value.operands
    # A layer has more than a few filters, though it may be frozen or have its weights as an input.
    has_few_filters = arithmetic.elements(weight.shape[:1]) <= COORDINATES
    if max(gain.size, weight.gain.size) > _LARGE_GAIN:
        return has_few_filters or value.filtered is not None
    if gain.over:
        return has_few_filters or weight.is_fixed
    is_filter = weight.is_fixed or (has_few_filters and weights.is_frozen(weight.base.info.node))
    return is_filter and not signal.has_parameter


def guarded(info: NodeInfo, flow: Flow) -> bool:
    """Where autocast is off for the node's own device too, the node is kept as traced instead."""
    return info.node in flow.guarded


def factorized(info: NodeInfo, flow: Flow) -> bool:
    return info.node in flow.factorized and info.op not in ops.CONVOLUTION | ops.ATTENTION


def widened_operand(info: NodeInfo, flow: Flow) -> bool:
    if info.node.meta.get(RULE_KEY) == widened_operand.__name__:
        return True  # an earlier rewrite removed the cast, which did nothing
    sources = [
        flow.infos[walks.back(operand, lambda each: flow.infos[each].op in nodes.VIEWS)[-1]]
        for operand in matmuls.factors(info)[0]
    ]
    is_upcast = [
        source.op in ops.CAST
        and source.dtype == torch.float32
        and source.first in source.floats
        and flow.infos[source.first].dtype in formats.HALF
        and source.first not in flow.under_autocast
        for source in sources
    ]
    return any(map(_calls_float, sources)) or (bool(sources) and all(is_upcast))


def _calls_float(info: NodeInfo) -> bool:
    """Whether a node is ``x.float()``. ``x.to(torch.float32)`` may be ``x.to(y.dtype)``, traced."""
    casts_a_float = info.first in info.floats or info.node.op == "placeholder"
    exported = str(info.node.meta.get("torch_fn", ("", ""))[1]).rpartition(".")[2]
    names = (info.op or nodes.op_before_split(info.node), info.op in ops.CAST and exported)
    return casts_a_float and info.dtype == torch.float32 and "float" in names


def no_contraction(info: NodeInfo, flow: Flow) -> bool:
    equation = info.argument(0, "equation")
    if info.op != "einsum" or not isinstance(equation, str):
        return False
    inputs, arrow, output = equation.partition("->")
    terms = [set(filter(str.isalpha, term)) for term in inputs.split(",")]
    shared = {index for index in set().union(*terms) if sum(index in t for t in terms) > 1}
    return not (shared - set(output) if arrow else shared)


def long_sum(info: NodeInfo, flow: Flow) -> bool:
    return is_long_sum(flow.values[info.node], flow.uses)


def late_scale(info: NodeInfo, flow: Flow) -> bool:
    """Whether a matmul is divided by more than terms of random signs would call for."""
    value, uses = flow.values[info.node], flow.uses
    divisor = uses.shrunk.get(value, ONE).size / arithmetic.option(value.info, "alpha").size
    if divisor <= SHRINKS or value.op in ops.ATTENTION:
        return False
    terms = arithmetic.terms_summed(value.info)
    if value in uses.scores:
        return divisor > max(_MAX_HEAD_DIM, 2 * math.sqrt(terms))
    return divisor >= (max(64, terms / 2) if value.is_layer else max(32, 2 * math.sqrt(terms)))


def large_operand(info: NodeInfo, flow: Flow) -> bool:
    return not flow.large.isdisjoint(flow.values[info.node].operands)


def powers(info: NodeInfo, flow: Flow) -> bool:
    value = flow.values[info.node]
    return not value.is_layer and any(operand.form is Form.POWER for operand in value.operands)


def underflow(info: NodeInfo, flow: Flow) -> bool:
    value = flow.values[info.node]
    return value in flow.uses.divisors or value in flow.uses.logarithms


def residual_write(info: NodeInfo, flow: Flow) -> bool:
    return info.node in flow.residual_terms


RESIDUAL_WRITE = "the result is added to a residual stream, whose values can pass float16's range"

RULES: Rules = {
    angles: "the result is an angle on its way to sin or cos, and 16 bits would lose its phase",
    router_scores: "the result ranks a few choices, and 16 bits would flip a near tie",
    factorized: "the result is factorized or inverted, and 16 bits could change its rank",
    widened_operand: "the program itself upcasts an operand to float32",
    no_contraction: "this einsum multiplies no matrices, so 16 bits would add error and no speed",
    guarded: "it is inside autocast(enabled=False), though that block names another device",
    expanded_square: "it is the 2ab of a² + b² - 2ab, and its rounding error can exceed that sum",
    nearest: "the result picks the nearest of many vectors, and 16 bits would pick another",
    index: "the result becomes an integer, and 16 bits would round a large one to its neighbour",
    sampling_grid: "the result is a grid for grid_sample, and 16 bits would shift it by pixels",
    coordinates: "it transforms coordinates, and 16 bits would misplace points far from the origin",
    scaled_logits: "the result is scaled up into logits, which would magnify its rounding error",
    filter_difference: "the result is subtracted from a close value, leaving mostly rounding error",
    stencil: "it applies a fixed filter, which can cancel its input and leave only rounding error",
    logarithm: "the result goes into a logarithm, which magnifies rounding error near zero",
    divisor: "the result is a divisor, whose rounding error is magnified near zero",
    angles_ahead: "the result leaves at a graph break, and looks like an angle for sin or cos",
}
# These hold only for a dtype with less range than float32's.
RANGE_RULES: Rules = {
    long_sum: "it sums many terms that may not cancel, and the sum can pass float16's 65504",
    late_scale: "the result is scaled down only afterwards, and can pass float16's 65504 first",
    large_operand: "an operand is a long sum that was not scaled down, and can pass 65504",
    powers: "an operand is a square or an exponential, whose range float16 cannot hold",
    underflow: "the result is a divisor or goes into a logarithm, and float16 can make it 0 or inf",
}
