"""Where the values of one graph come from and where they go: all that the dataflow rules read."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

from torch import fx

from amp_fx import compat
from amp_fx.passes.graph import autocast, examples
from amp_fx.passes.graph.nodes import ITEM, NodeInfo, NodeInfos
from amp_fx.passes.graph.stack import Exit
from amp_fx.passes.plan import arithmetic, facts
from amp_fx.passes.plan.facts import Form, Value
from amp_fx.passes.plan.uses import Uses
from amp_fx.policy import formats, ops

_MOVES = ops.EXACT | ops.CAST | {ITEM, "index", "repeat_interleave"}
_SCALES = _MOVES | {"add", "sub", "rsub", "mul", "div"}
_RANKS = _SCALES | {"softmax", "log_softmax", "sigmoid", "softplus", "sqrt", "tanh", "dropout"}
# With these a Gram matrix becomes a covariance, or the kernel of a Gaussian process.
_KERNELS = _SCALES | {"exp", "sqrt", "pow", "square", "reciprocal", "mean", "sum"}
_PASSES_ON = ops.ANY_VIEW | ops.CAST | {ITEM, "clone", "dropout"}
_NORMALIZES = {"layer_norm", "rms_norm", "pow", "square", "mean", "var", "var_mean", "std"}
_NORMALIZES |= {"norm", "linalg_vector_norm", "normalize"}
_LONG = 512  # so many terms pass 65504 if each is the product of two values near 11
_VERY_LONG = 16384  # so many pass it if their mean is 4, and need no further sign
_AVERAGED = 128  # fewer are enough where a later division shows that the sum is large
SHRINKS = 8  # a division by this much is meant to bring a sum back


class Flow:
    """The dataflow analyses of one graph. Each is one sweep, which runs when it is first read."""

    def __init__(self, infos: NodeInfos, exit: Exit | None = None) -> None:
        self.infos, self.exit = infos, exit or Exit()

    def _reaching(
        self, is_goal: Callable[[NodeInfo], bool], through: frozenset[str]
    ) -> set[fx.Node]:
        """The nodes whose values reach a goal by way of the ops in `through` alone."""
        found: set[fx.Node] = set()
        for info in reversed(self.infos.values()):
            if info.in_place and info.first in found:  # later readers may name the written tensor
                found.add(info.node)
            passes = info.node in found and info.op in through
            if is_goal(info) or (passes and not self.values[info.node].is_stream):
                found.update(info.floats)
        return found

    @functools.cached_property
    def values(self) -> dict[fx.Node, Value]:
        return facts.gather(self.infos)

    @functools.cached_property
    def uses(self) -> Uses:
        return Uses(self.values.values())

    @functools.cached_property
    def cancelled(self) -> set[Value]:
        """The filters in ``x - blur(x)`` or ``blur(x²) - blur(x)²``: one signal, two filters."""
        found: set[Value] = set()
        for a, b in _opposed_terms(self.values.values()):
            if a.filters != b.filters and a.sources == b.sources:
                found.update(a.filters)
        return found

    @functools.cached_property
    def cross_terms(self) -> set[Value]:
        """The terms of ``a² - 2ab``, where a square is set against a matmul of the same tensor."""
        found: set[Value] = set()
        for matmul, square in _opposed_terms(self.values.values()):
            if square.square_of and any(v.sources == square.square_of for v in matmul.operands):
                found |= {matmul, square}
        return found

    @functools.cached_property
    def large(self) -> set[Value]:
        """The long sums, and what is made from them until it is scaled down."""
        found: set[Value] = set()
        for value in self.values.values():
            if value.operands:
                inherits = not found.isdisjoint(value.operands) and not value.is_layer
                is_large = inherits or is_long_sum(value, self.uses)
                is_large &= not any(operand.is_inverse for operand in value.operands)
            elif value.op == "sum" and (terms := value.first) is not None:
                grows = terms.least >= 0 and terms.form not in (Form.PROBABILITIES, Form.FRACTION)
                is_long = grows and arithmetic.terms_summed(value.info) >= _LONG
                is_large = terms in found or is_long
            else:
                kept = (
                    part for part, gain in value.parts if gain.is_known and gain.size * SHRINKS > 1
                )
                is_large = not found.isdisjoint(kept)
            if is_large:
                found.add(value)
        return found

    @functools.cached_property
    def guarded(self) -> set[fx.Node]:
        """What runs inside one of this graph's disabled autocast blocks, for whichever device."""
        scopes = autocast.track(next(iter(self.infos)).graph, autocast.outside_blocks())
        return {node for node, scope in scopes.items() if scope.guard}

    @functools.cached_property
    def under_autocast(self) -> set[fx.Node]:
        """The values that are 16-bit because autocast lowered a matmul."""
        found: set[fx.Node] = set()
        for node, info in self.infos.items():
            is_lowered = any(self.infos[arg].dtype != info.dtype for arg in info.floats)
            follows = info.op not in ops.CAST and not found.isdisjoint(info.floats)
            if info.dtype in formats.HALF and (follows or (is_lowered and info.op in ops.MATRIX)):
                found.add(node)
        return found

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


def _opposed_terms(values: Iterable[Value]) -> Iterator[tuple[Value, Value]]:
    """The terms that each sum sets against each other, in both orders. They may cancel."""
    for value in (each for each in values if each.terms):
        sides = [part.summands(gain.number < 0) for part, gain in value.parts]
        if value.operands:  # a matmul with an addend
            sides.append(value.summands()[:1])
        for left, right in itertools.permutations(sides, 2):
            for (a, negated), (b, other) in itertools.product(left, right):
                if negated != other:
                    yield a, b


def _is_activation(arg: fx.Node, reader: NodeInfo) -> bool:
    """Whether an operand of a pointwise op has its result's size, as no bias or scale has."""
    value, result = examples.tensor(arg), examples.tensor(reader.node)
    return value is not None and result is not None and compat.same_shape(value.shape, result.shape)


def _selects(info: NodeInfo) -> bool:
    if info.op in ("max", "min", "sort"):  # only the indices are a choice
        return any(
            user.users and not examples.tensors_of(user)[0].is_floating_point()
            for user in info.node.users
            if len(info.results) == 2 and examples.tensors_of(user)
        )
    return info.op in ("topk", "argmax", "argmin", "argsort")
