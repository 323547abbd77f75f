"""Match manual attention, ``dropout(softmax(mask(scale * q @ k.T))) @ v``, by its structure."""

import bisect
import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.graph import examples
from amp_fx.passes.graph.examples import is_float, tensor
from amp_fx.passes.graph.nodes import NodeInfos
from amp_fx.policy import ops

MASKING_FILL = -1e4  # a constant of at most this, put in the place of scores, is a mask
_STEPS = ops.CAST | {"mul", "div", "add", "masked_fill", "where"}
_MOST_STEPS = 16  # between a matmul and its softmax. A bound keeps the search linear.
_CONSTANTS = {torch.full: 1, torch.tensor: 0, torch.scalar_tensor: 0}  # where the value stands


class Mask(NamedTuple):
    """One mask of the scores: a tensor that is added, or a condition that selects a fill."""

    node: fx.Node
    fill: float | None = None  # what replaces a masked score. None: `node` is added.
    true_is_masked: bool = False
    dtype: torch.dtype = torch.float32  # the coarsest that the scores have from here on

    @property
    def is_by_row(self) -> bool:
        """Whether the mask may replace some scores of a key and leave others."""
        value = tensor(self.node)
        if self.fill is None or value.dim() < 2:
            return False
        is_one_row = compat.known_equal(value.shape[-2], 1)
        return not (is_one_row or compat.known_equal(value.stride(-2), 0))


@dataclasses.dataclass
class ManualAttention:
    """Attention that the program spells as matmuls and a softmax."""

    last: fx.Node  # the matmul with the values
    inside: list[fx.Node]  # all its nodes
    first: Any = None  # the matmul with the keys
    q: Any = None
    k: Any = None
    v: Any = None
    transposed: tuple[str, ...] = ()  # the operands whose last two dimensions must be swapped
    scale: float = 1.0
    # Factors that are known only at run time, and whether each divides or multiplies.
    factors: list[tuple[fx.Node, bool]] = dataclasses.field(default_factory=list)
    masks: list[Mask] = dataclasses.field(default_factory=list)  # in the order of use
    dropout: Any = 0.0
    proof: Any = None  # the `causal_masks.Proof` that stands in for its masks, if there is one


class Matcher:
    """Finds the manual attention of one graph."""

    def __init__(self, infos: NodeInfos) -> None:
        self._infos = infos
        self._position = {node: index for index, node in enumerate(infos)}
        self._writers: dict[fx.Node | None, list[fx.Node]] = {}
        self._steps: dict[Any, int] = {}  # from a matmul, for the values that may be scores
        for node, info in infos.items():
            if self._matmul(node) is not None:
                self._steps[node] = 0
            elif self._op(node) in _STEPS:
                before = (self._steps.get(self._latest(arg, node)) for arg in info.floats)
                steps = min((each for each in before if each is not None), default=_MOST_STEPS)
                self._steps |= {node: steps + 1} if steps < _MOST_STEPS else {}
            if info.in_place:
                self._writers.setdefault(info.first, []).append(node)

    def at(self, last: fx.Node) -> ManualAttention | None:
        """The attention that ends at this node, if any does."""
        if (second := self._matmul(last)) is None:
            return None
        found = ManualAttention(last, [last], v=second[1])
        node = self._past_casts(self._latest(second[0], last), found)
        if self._op(node) == "dropout":
            info = self._infos[node]
            given = (info.argument(2, "training"), node.kwargs.get("train"), True)
            training, rate = next(g for g in given if g is not None), info.argument(1, "p")
            if not isinstance(training, bool):
                return None
            found.dropout = (0.5 if rate is None else rate) if training else 0.0
            node = self._past_casts(self._enter(node, found), found)
        if self._op(node) != "softmax" or not is_float(node):
            return None
        if self._infos[node].argument(1, "dim") not in (-1, tensor(node).dim() - 1):
            return None
        found.first = self._scores(self._enter(node, found), found)
        if (first := self._matmul(found.first)) is None:
            return None
        found.inside.append(found.first)
        found.q, found.k, keys_are_transposed = first
        found.transposed = ("k",) * (not keys_are_transposed) + ("v",) * second[2]
        return found

    def _op(self, node: Any) -> str | None:
        info = self._infos.get(node) if isinstance(node, fx.Node) else None
        is_plain = info is not None and info.layer is None and "__r" not in str(node.target)
        return info.op if info is not None and is_plain else None

    def _latest(self, node: Any, reader: fx.Node) -> Any:
        """What `reader` sees of `node`, which statements such as ``x.mul_(2)`` may have changed."""
        writers = self._writers.get(node, []) if isinstance(node, fx.Node) else []
        count = bisect.bisect_left(writers, self._position[reader], key=self._position.__getitem__)
        return writers[count - 1] if count else node

    def _enter(self, node: fx.Node, found: ManualAttention, operand: Any = None) -> Any:
        found.inside.append(node)
        return self._latest(operand or self._infos[node].first, node)

    def _past_casts(self, node: Any, found: ManualAttention) -> Any:
        """Skip casts. One below the matmuls' precision is the program's choice, and stays."""
        while self._op(node) in ops.CAST and is_float(node) and is_float(self._infos[node].first):
            value, source = tensor(node), tensor(self._infos[node].first)
            is_lossless = value.dtype in (torch.float32, tensor(found.last).dtype)
            if not is_lossless or value.device != source.device:
                break
            node = self._enter(node, found)
        return node

    def _matmul(self, node: Any) -> tuple[fx.Node, fx.Node, bool] | None:
        """The operands of a batched matmul, and whether it is ``a @ b.T``."""
        op, transposed = self._op(node), False
        if op in ("matmul", "bmm", "mm") and len(node.args) == 2:
            operands = list(node.args)
        elif op == "einsum" and len(node.args) > 1 and isinstance(node.args[0], str):
            equation, *operands = node.args
            operands = list(operands[0]) if isinstance(operands[0], list | tuple) else operands
            terms = equation.replace(" ", "").replace("->", ",").split(",")
            if "->" not in equation or len(terms) != 3 or len({term[:-2] for term in terms}) != 1:
                return None
            a, b, out = (term[-2:] for term in terms)
            letters = terms[0].replace("...", "") + out[1:]
            if len(out) != 2 or not letters.isalpha() or len(set(letters)) != len(letters):
                return None
            transposed = b == out[1] + a[1]
            if a[0] != out[0] or not (transposed or b == a[1] + out[1]):
                return None
        else:
            return None
        if not all(is_float(operand) and tensor(operand).dim() >= 2 for operand in operands):
            return None
        summed = tensor(operands[0]).shape[-1], tensor(operands[1]).shape[-1 if transposed else -2]
        return (operands[0], operands[1], transposed) if compat.known_equal(*summed) else None

    def _scores(self, node: Any, found: ManualAttention) -> Any:
        """Walk from the softmax back to the matmul. No factor may follow an added mask."""
        for _ in range(_MOST_STEPS + 1):
            node = self._past_casts(node, found)
            is_binary = self._op(node) is not None and len(node.args) == 2 and not node.kwargs
            if is_binary and self._op(node) in ("mul", "div"):
                scores = self._factor(node, found)
            elif is_binary and self._op(node) == "add":
                scores = self._added(node, found)
            elif self._op(node) in ("masked_fill", "where") and len(node.args) == 3:
                scores = self._filled(node, found)
            else:
                return node
            if scores is None or (self._infos[node].in_place and scores is not node.args[0]):
                return None
            node = self._enter(node, found, scores)
        return None

    def _factor(self, node: fx.Node, found: ManualAttention) -> Any:
        (scores, factor), divides = node.args, self._op(node) == "div"
        if not divides and (tensor(scores) is None or tensor(scores).dim() == 0):
            scores, factor = factor, scores
        if isinstance(factor, int | float) and 0 < factor < math.inf:
            found.scale = found.scale / factor if divides else found.scale * factor
        elif isinstance(factor, fx.Node) and (tensor(factor) is None or not tensor(factor).dim()):
            found.factors.append((factor, divides))
        else:
            return None
        return scores

    def _added(self, node: fx.Node, found: ManualAttention) -> Any:
        if found.scale != 1 or found.factors or any(tensor(arg) is None for arg in node.args):
            return None

        def distance(arg: Any) -> float:
            is_whole = compat.same_shape(tensor(arg).shape, tensor(node).shape)
            return self._steps.get(self._latest(arg, node), math.inf) + _MOST_STEPS * (not is_whole)

        scores, mask = node.args if self._infos[node].in_place else sorted(node.args, key=distance)
        assert isinstance(mask, fx.Node)
        found.masks.insert(0, Mask(mask, dtype=self._coarsest(node, found)))
        return scores

    def _coarsest(self, node: fx.Node, found: ManualAttention) -> torch.dtype:
        later = itertools.takewhile(lambda each: self._op(each) != "softmax", found.inside[::-1])
        dtypes = [tensor(each).dtype for each in (node, *later) if is_float(each)]
        return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)

    def _filled(self, node: fx.Node, found: ManualAttention) -> Any:
        scores, mask, fill = tuple[Any, ...](node.args)
        true_is_masked = self._op(node) == "masked_fill"
        if not true_is_masked and node.op != "call_method":
            scores, mask = mask, scores
        if not true_is_masked and _constant(scores) is not None:
            scores, fill, true_is_masked = fill, scores, True
        value = _constant(fill)
        # A factor that is not known yet may change the sign of a fill, or shrink a finite one.
        is_known = all(_is_positive(factor) for factor, _ in found.factors) and value == -math.inf
        if (
            value is None
            or (found.factors and not is_known)
            or not value * found.scale <= MASKING_FILL
        ):
            return None
        found.masks.insert(
            0, Mask(mask, value * found.scale, true_is_masked, self._coarsest(node, found))
        )
        return scores


def _is_positive(factor: fx.Node) -> bool:
    """Whether a symbolic factor is positive, as ``k.size(-1) ** 0.5`` is with dynamic sizes."""
    value = examples.value_of(factor)
    return isinstance(value, torch.SymFloat) and compat.known_true(value > 0)


def _constant(value: Any) -> float | None:
    if isinstance(value, fx.Node) and value.target in _CONSTANTS and tensor(value) is not None:
        position = _CONSTANTS[value.target]
        is_fixed = tensor(value).dim() == 0 and not compat.was_written(tensor(value))
        value = value.args[position] if is_fixed and position < len(value.args) else None
    return float(value) if isinstance(value, int | float) else None
