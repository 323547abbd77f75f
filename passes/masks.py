"""Fit a float32 attention mask to 16 bits, for kernels that want it in the query's dtype.

A plain cast turns float32's minimum into -inf. A row that is masked everywhere in that way averages
the values in float32, and would then come out as zeros or NaN.
"""

import math
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes import examples, identify
from amp_fx.policy import ops

SWALLOWS = 1e8  # in float32, adding a score to a bias of this size changes nothing
SHIFTED_KEY = "amp_fx_shifted"  # on a mask whose rows have their maximum at zero
_SMALL = 1e3
_KEEP_THE_SIZE = ops.ANY_VIEW | ops.CAST | {"index", "embedding", "clone", "cat", "repeat"}
_KEEP_THE_SIZE |= {"add", "sub", "masked_fill", "where", "triu", "tril", "full", "full_like"}
_BOUNDED = ("zeros", "zeros_like", "new_zeros", "sigmoid", "tanh")


def fit(mask: Any, dtype: torch.dtype, averages: bool) -> tuple[Any, Any]:
    """Proxies of the fitted mask and, if one is needed, a boolean factor for the query's rows."""
    if dtype == torch.bfloat16:
        finite = mask.clamp(min=torch.finfo(dtype).min)
        return finite.masked_fill(mask == -math.inf, -math.inf).to(dtype), None
    # No float16 bias can swallow a score. Softmax ignores a shift of a whole row, so move each
    # row's maximum to zero. That gives the exact result. To get float32's, which `averages` asks
    # for, zero the query where float32 would have lost the scores.
    top = mask.detach().amax(-1, True)
    shift = top.masked_fill(top == -math.inf, 0.0)
    return (mask - shift).to(dtype), shift > -SWALLOWS if averages else None


def may_swallow(mask: fx.Node) -> bool:
    """False for a mask that is put together from learned weights, small constants and -inf."""
    pending, seen = [mask], set()
    while pending:
        node = pending.pop()
        value = examples.value_of(node)
        is_learned = isinstance(value, torch.nn.Parameter) and value.requires_grad
        if node in seen or node.meta.get(SHIFTED_KEY) or is_learned:
            continue
        seen.add(node)
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            if not isinstance(value, torch.Tensor) or value.dtype != torch.bool:
                return True
            continue
        step = identify.of(node)
        if compat.was_written(value) and not _has_one_reader(step):
            return True
        if step.op in _BOUNDED:
            continue
        numbers = [n for n in step.constants() if isinstance(n, int | float | torch.SymFloat)]
        moves = step.op in ops.ANY_VIEW or step.op in ("index", "embedding", "repeat")
        is_small = moves or all(
            isinstance(n, int | float) and (abs(n) <= _SMALL or n == -math.inf) for n in numbers
        )
        if step.op not in _KEEP_THE_SIZE or not is_small:
            return True
        pending += step.floats if moves else node.all_input_nodes
    return False


def _has_one_reader(step: identify.Step) -> bool:
    """As in ``zeros(...).masked_fill_(...)``, where no write can come by another way."""
    return len(step.node.users) == 1 and step.node.op != "placeholder"
