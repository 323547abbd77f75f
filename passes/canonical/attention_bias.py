"""Combine the masks of a manual attention into the one additive bias that SDPA takes."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from amp_fx import compat
from amp_fx.passes.canonical.manual_attention import ManualAttention, Mask
from amp_fx.passes.graph import saturation
from amp_fx.passes.graph.examples import tensor

_MINIMUM = torch.finfo(torch.float32).min


class Bias(NamedTuple):
    """The bias and what must go with it, as proxies of the scores' rank."""

    added: Any = None
    masked_rows: Any = None  # the queries whose every score is replaced
    masked_keys: Any = None  # and the keys
    may_saturate: bool = False  # it is float32 and may absorb scores, which suits only a CPU


def build(
    found: ManualAttention, proxy: Callable[[Any], Any], dtype: torch.dtype, on_cpu: bool
) -> Bias:
    """Build the bias. If it can absorb no score, it is in `dtype` with each row's maximum at 0."""
    shape = tensor(found.first).shape
    added: Any = None
    masked: dict[Mask, Any] = {}
    for mask in found.masks:
        value, given = tensor(mask.node), proxy(mask.node)
        given = given[(None,) * (len(shape) - value.dim())] if value.dim() < len(shape) else given
        if mask.fill is None:
            given = given if value.dtype == torch.float32 else given.float()
            added = given if added is None else added + given
            continue
        given = given if mask.is_by_row else given[..., :1, :]
        given = given if value.dtype == torch.bool else given != 0
        masked[mask] = given if mask.true_is_masked else ~given
        added = torch.zeros_like(given, dtype=torch.float32) if added is None else added
        fill = _MINIMUM if mask.is_by_row else max(mask.fill, _MINIMUM)
        added = torch.where(masked[mask], -math.inf if mask.fill == -math.inf else fill, added)
    if not any(compat.same_shape(tensor(m.node).shape[-1:], shape[-1:]) for m in found.masks):
        keys = proxy(found.k).size(-1 if "k" in found.transposed else -2)
        added = added.expand(*[-1] * (len(shape) - 1), keys)

    rows = None
    if any(mask.fill != -math.inf for mask in masked):
        rows = _any_of(list(masked.values())).all(-1, True)
    by_key = [each.transpose(-2, -1) for mask, each in masked.items() if not mask.is_by_row]
    keys = _any_of(by_key) if by_key else None

    # A row of -inf must give NaN, as softmax does, where SDPA would give zeros.
    top = added.detach().amax(-1, True)
    large = [m for m in found.masks if m.fill is None and saturation.may_saturate(m.node)]
    if not large:
        added = (added - top).contiguous()
        added.node.meta[saturation.SHIFTED_KEY] = True
        return Bias(added if dtype == torch.float32 else added.to(dtype), rows, keys)
    if large[0].dtype != torch.float32:
        added = saturation.saturating(*saturation.shifted(added, large[0].dtype))
    return Bias(added.masked_fill(top == -math.inf, math.nan).contiguous(), rows, keys, not on_cpu)


def _any_of(masks: list[Any]) -> Any:
    return functools.reduce(operator.or_, masks)
