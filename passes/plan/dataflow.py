"""Dataflow rules: matrix work that must stay float32 for where its values come from or go.

Each rule is a function that says whether it holds for a node that the table marks low.
`residual_write` is the one that asks for less: only the node's result must be float32.
"""

import functools
import re
from collections.abc import Callable

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.graph import examples, nodes
from amp_fx.passes.graph.nodes import ITEM, NodeInfo, NodeInfos, source_line
from amp_fx.policy import ops

RULE_KEY = "amp_fx_rule"  # on a rewritten node: the dataflow rule that decided it
_MOVES = ops.EXACT | ops.CAST | {ITEM, "index", "repeat_interleave"}
_SCALES = _MOVES | {"add", "sub", "rsub", "mul", "div"}
_RANKS = _SCALES | {"softmax", "log_softmax", "sigmoid", "softplus", "sqrt", "tanh", "dropout"}
# With these a Gram matrix becomes a covariance, or the kernel of a Gaussian process.
_KERNELS = _SCALES | {"exp", "sqrt", "pow", "square", "reciprocal", "mean", "sum"}
_PASSES_ON = ops.ANY_VIEW | ops.CAST | {ITEM, "clone", "dropout"}
_NORMALIZES = {"layer_norm", "rms_norm", "pow", "square", "mean", "var", "var_mean", "std"}
_NORMALIZES |= {"norm", "linalg_vector_norm", "normalize"}
_MOST_EXPERTS = 512  # above this, the scores are a vocabulary's, and the matmul is too dear
_CAST_CALL = re.compile(r"\.(?:to|type|type_as)\(|\.float\(\)")
_FLOAT32_CALL = re.compile(r"\.(?:to|type)\([^()]*\btorch\.float(?:32)?\b|\.float\(\)")


class Flow:
    """Where the values of one graph go. Each question costs one sweep over the graph."""

    def __init__(self, infos: NodeInfos) -> None:
        self.infos = infos

    def _reaching(
        self, is_goal: Callable[[NodeInfo], bool], through: frozenset[str]
    ) -> set[fx.Node]:
        found: set[fx.Node] = set()
        for info in reversed(self.infos.values()):
            if info.in_place and info.first in found:  # later readers may name the written tensor
                found.add(info.node)
            if is_goal(info) or (info.node in found and info.op in through):
                found.update(info.floats)
        return found

    @functools.cached_property
    def angles(self) -> set[fx.Node]:
        return self._reaching(lambda info: info.op in ("sin", "cos", "polar"), _SCALES)

    @functools.cached_property
    def ranked(self) -> set[fx.Node]:
        return self._reaching(_selects, _RANKS)

    @functools.cached_property
    def factorized(self) -> set[fx.Node]:
        return self._reaching(lambda info: info.op in ops.FACTORIZATION, _KERNELS)

    @functools.cached_property
    def attention_scores(self) -> set[fx.Node]:
        return self._reaching(lambda info: info.op == "softmax", _SCALES)

    @functools.cached_property
    def residual_terms(self) -> set[fx.Node]:
        """The terms of the sums that a norm reads or, as from a block, that leave the graph."""
        read: set[fx.Node] = set()
        terms: set[fx.Node] = set()
        for info in reversed(self.infos.values()):
            if info.in_place and info.first in read:
                read.add(info.node)
            if info.op in _NORMALIZES or info.node.op == "output":
                read.update(info.floats)
            elif info.node in read and info.op in _PASSES_ON | {"add", "mul", "div"}:
                whole = [arg for arg in info.floats if _is_activation(arg, info)]
                if info.op == "add" and len(whole) == 2:
                    terms.update(whole)
                elif info.op not in _PASSES_ON and len(whole) != 1:  # a gate, not a scale or bias
                    continue
                passed = info.floats[:1] if info.op in _PASSES_ON else whole
                read.update(passed)
                if info.node in terms:
                    terms.update(passed)
        return terms


def _is_activation(arg: fx.Node, reader: NodeInfo) -> bool:
    """Whether an operand of a pointwise op has its result's size, as no bias or scale has."""
    value, result = examples.value_of(arg), examples.value_of(reader.node)
    if not isinstance(value, torch.Tensor) or not isinstance(result, torch.Tensor):
        return False
    return compat.same_shape(value.shape, result.shape)


def _selects(info: NodeInfo) -> bool:
    if info.op in ("max", "min", "sort"):  # only the indices are a choice
        return any(
            user.users and not examples.tensors_of(user)[0].is_floating_point()
            for user in info.node.users
            if len(info.results) == 2 and examples.tensors_of(user)
        )
    return info.op in ("topk", "argmax", "argmin", "argsort")


def states_float32(info: NodeInfo) -> bool:
    """Whether a cast asks for float32 in so many words.

    A float32 trace shows ``x.to(y.dtype)`` as a cast to float32 too, so the graph alone tells only
    for ``.float()``. For the other spellings, every cast on the source line must name float32.
    """
    op = info.op or nodes.op_before_split(info.node)
    casts_a_float = info.first in info.floats or info.node.op == "placeholder"
    if op not in ops.CAST or info.dtype != torch.float32 or not casts_a_float:
        return False
    if op == "float":
        return True
    _, line = source_line(info.node)
    return 0 < len(_CAST_CALL.findall(line)) == len(_FLOAT32_CALL.findall(line))


def angles(info: NodeInfo, flow: Flow) -> bool:
    return info.node in flow.angles and info.op not in ops.CONVOLUTION | ops.ATTENTION


def router_scores(info: NodeInfo, flow: Flow) -> bool:
    if info.node not in flow.ranked or info.op in ops.CONVOLUTION | ops.ATTENTION:
        return False
    shape = info.results[0].shape
    choices = compat.size_hint(shape[-1]) if shape else None
    return choices is not None and choices <= _MOST_EXPERTS


def factorized(info: NodeInfo, flow: Flow) -> bool:
    return info.node in flow.factorized and info.op not in ops.CONVOLUTION | ops.ATTENTION


def widened_operand(info: NodeInfo, flow: Flow) -> bool:
    if info.node.meta.get(RULE_KEY) == widened_operand.__name__:
        return True  # an earlier rewrite removed the cast, which did nothing
    mask = info.argument(3, "attn_mask") if info.op in ops.ATTENTION else None
    for operand in info.floats:
        source = flow.infos[operand]
        while (source.op in ops.ANY_VIEW or source.op == ITEM) and source.first is not None:
            source = flow.infos[source.first]
        if operand is not mask and states_float32(source):
            return True
    return False


def no_contraction(info: NodeInfo, flow: Flow) -> bool:
    equation = info.argument(0, "equation")
    if info.op != "einsum" or not isinstance(equation, str):
        return False
    inputs, arrow, output = equation.partition("->")
    terms = [set(filter(str.isalpha, term)) for term in inputs.split(",")]
    shared = {index for index in set().union(*terms) if sum(index in t for t in terms) > 1}
    return not (shared - set(output) if arrow else shared)


def residual_write(info: NodeInfo, flow: Flow) -> bool:
    return info.node in flow.residual_terms


RESIDUAL_WRITE = "the result is added to a residual stream, whose values can pass float16's range"

# Each rule, with the reason that a plan quotes.
RULES: dict[Callable[[NodeInfo, Flow], bool], str] = {
    angles: "the result is an angle on its way to sin or cos, and 16 bits would lose its phase",
    router_scores: "the result ranks a few choices, and rounding would flip a near tie",
    factorized: "the result is factorized or inverted, and rounding could change its rank",
    widened_operand: "the program itself widened an operand to float32",
    no_contraction: "this einsum multiplies no matrices, so 16 bits would add error and no speed",
}
# These hold only for a dtype with less range than float32's.
RANGE_RULES: dict[Callable[[NodeInfo, Flow], bool], str] = {}
