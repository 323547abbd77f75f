"""Adapt masks and operands, so that fused attention gives masked rows their float32 results.

A plain cast makes float32's minimum -inf. A row that is masked everywhere in that way averages
the values in float32, and would then come out as zeros or NaN. These functions run on proxies.
"""

import math
import operator
from typing import Any

import torch
from torch import fx

from amp_fx.passes.graph import saturation
from amp_fx.policy import formats

STEPS = ("to", operator.add, operator.sub)  # along first arguments, from a result to its input
_LARGEST_KEY = 1e30  # its scores stay finite


def fit(mask: Any, dtype: torch.dtype, by_query: bool) -> tuple[Any, Any]:
    """A float32 mask in `dtype` and, if `by_query`, the rows whose query must be zero.

    Softmax ignores a shift of a whole row, so each row is cast with its maximum at zero.
    """
    shifted, saturated = saturation.shifted(mask, torch.float32)
    fitted = shifted if by_query else saturation.saturating(shifted, saturated)
    return fitted if dtype == torch.float32 else fitted.to(dtype), saturated if by_query else None


def zero_queries(query: Any, saturated: Any) -> Any:
    """Zero the queries of saturated rows. A score that a mask absorbs still has a gradient."""
    return query - query.detach() * saturated


def zero_queries_arguments(query: fx.Node) -> tuple[Any, Any]:
    """The arguments of the `zero_queries` that made this node."""
    return query.args[0], query.all_input_nodes[1].args[1]


def visible(mask: Any, dtype: torch.dtype) -> Any:
    """One where a mask lets a query see a key, and zero where it does not."""
    return (mask.detach() > -saturation.LOWEST_FILL).to(dtype)


def without_leaks(query: Any, key: Any, sees: Any, dtype: torch.dtype) -> tuple[Any, Any]:
    """Operands for a mask that replaces scores, which a kernel can only add to them.

    The keys become finite, so that -inf masks them. A row that sees one which would have made its
    score NaN or +inf gets a query of NaN instead.
    """
    q, k = query.detach(), key.detach()
    above, below = ~(k < math.inf), ~(k > -math.inf)  # NaN is both
    is_nonfinite = (above | below).any(-1).to(dtype)
    meets = torch.einsum("bhqk,bhk->bhq", sees, is_nonfinite)[..., None] > 0
    above, below = above.any(-2, True), below.any(-2, True)
    is_nan = (above & below).any(-1, True)
    harms = ((above & (q > 0)) | (below & (q < 0)) | (is_nan & (q != 0))).any(-1, True)
    limit = torch.finfo(dtype).max if formats.has_fp16_range(dtype) else _LARGEST_KEY
    return query.masked_fill(meets & harms, math.nan), key.nan_to_num().clamp(-limit, limit)
