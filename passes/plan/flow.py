"""Where the values of one graph come from and where they go: all that the dataflow rules read."""

import functools
from collections.abc import Callable

from torch import fx

from amp_fx import compat
from amp_fx.passes.graph import autocast, examples
from amp_fx.passes.graph.exits import Exit
from amp_fx.passes.graph.nodes import ITEM, NodeInfo, NodeInfos
from amp_fx.passes.plan import cancellation, facts, ranges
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
    def values(self) -> dict[fx.Node, facts.Value]:
        return facts.gather(self.infos)

    @functools.cached_property
    def uses(self) -> Uses:
        return Uses(self.values.values())

    @functools.cached_property
    def cancelled(self) -> set[facts.Value]:
        return {matmul for value in self.values.values() for matmul in cancellation.filters(value)}

    @functools.cached_property
    def cross_terms(self) -> set[facts.Value]:
        return {p for value in self.values.values() for p in cancellation.cross_terms(value)}

    @functools.cached_property
    def large(self) -> set[facts.Value]:
        return ranges.large(self.values.values(), self.uses)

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
