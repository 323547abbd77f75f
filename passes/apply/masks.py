"""Fit a float32 attention mask to 16 bits, for kernels that want it in the query's dtype.

A plain cast turns float32's minimum into -inf. A row that is masked everywhere in that way averages
the values in float32, and would then come out as zeros or NaN.
"""

import math
from typing import Any

import torch

from amp_fx.passes.graph.mask_sizes import SWALLOWS
from amp_fx.policy import formats


def fit(mask: Any, dtype: torch.dtype, averages: bool) -> tuple[Any, Any]:
    """Proxies of the fitted mask and, if one is needed, a boolean factor for the query's rows."""
    if not formats.is_narrow(dtype):
        finite = mask.clamp(min=torch.finfo(dtype).min)
        return finite.masked_fill(mask == -math.inf, -math.inf).to(dtype), None
    # No float16 bias can swallow a score. Softmax ignores a shift of a whole row, so move each
    # row's maximum to zero. That gives the exact result. To get float32's, which `averages` asks
    # for, zero the query where float32 would have lost the scores.
    top = mask.detach().amax(-1, True)
    shift = top.masked_fill(top == -math.inf, 0.0)
    return (mask - shift).to(dtype), shift > -SWALLOWS if averages else None
