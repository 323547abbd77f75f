"""Saturated rows: those of an attention mask so large that adding a score to it changes nothing."""

import math
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.graph import examples, nodes, weights
from amp_fx.policy import ops

SHIFTED_KEY = "amp_fx_shifted"  # on a mask whose rows have their maximum at zero
# On fused manual attention: its mask may absorb scores, or replace some of a key's.
SATURATES_KEY, REPLACES_KEY = "amp_fx_saturates", "amp_fx_replaces"
LOWEST_FILL = 1e38  # the size of the minimum of float32 and of bfloat16, roughly
_HUGE = 1e30  # it absorbs a score, and a GPU kernel can still multiply it by log2(e)
_SCORE = 8  # where numbers are this far apart, a score changes none
_SMALL = 1e3
_KEEP_THE_SIZE = ops.ANY_VIEW | ops.CAST | {"index", "embedding", "clone", "cat", "repeat"}
_KEEP_THE_SIZE |= {"add", "sub", "masked_fill", "where", "triu", "tril", "full", "full_like"}
_BOUNDED = ("zeros", "zeros_like", "new_zeros", "sigmoid", "tanh")


def shifted(mask: Any, dtype: torch.dtype) -> tuple[Any, Any]:
    """Each row of a mask less its maximum, and the rows that saturate in `dtype`, as proxies."""
    top = mask.detach().amax(-1, True)
    shift = top.masked_fill(top == -math.inf, 0.0)
    return mask - shift, shift.abs() >= _SCORE / torch.finfo(dtype).eps


def saturating(shifted: Any, saturated: Any) -> Any:
    """A `shifted` mask whose `saturated` rows absorb scores in float32, also after a downcast."""
    return shifted + torch.where(saturated, torch.where(shifted == 0, -_HUGE, -math.inf), 0.0)


def may_saturate(mask: fx.Node) -> bool:
    """Whether a mask may saturate. One made of learned weights, small constants and -inf cannot."""
    pending, seen = [mask], set()
    while pending:
        node = pending.pop()
        value = examples.value_of(node)
        if node in seen or node.meta.get(SHIFTED_KEY) or weights.is_trained(node):
            continue
        seen.add(node)
        if isinstance(value, torch.Tensor) and value.dtype == torch.bool:
            continue
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            return True
        # With one reader, no write can come by another way, as in `zeros(...).masked_fill_(...)`.
        if compat.was_written(value) and (len(node.users) != 1 or node.op == "placeholder"):
            return True
        info = nodes.of(node)
        if info.op in _BOUNDED:
            continue
        numbers = [n for n in info.constants() if isinstance(n, int | float | torch.SymFloat)]
        moves = info.op in ops.ANY_VIEW or info.op in ("index", "embedding", "repeat")
        is_small = moves or all(
            isinstance(n, int | float) and (abs(n) <= _SMALL or n == -math.inf) for n in numbers
        )
        if info.op not in _KEEP_THE_SIZE or not is_small:
            return True
        pending += info.floats if moves else node.all_input_nodes
    return False
