"""The metrics that `tune` takes by name."""

import dataclasses
from collections.abc import Callable
from typing import Any

from amp_fx.errors import TuneError, unknown
from amp_fx.observe.metrics import kl, relative_l2, top1

Distance = Callable[[Any, Any], Any]


@dataclasses.dataclass(frozen=True)
class Metric:
    name: str
    distance: Distance
    smooth: "Metric | None" = None  # ranks the nodes where this one moves in steps


_L2, _KL = Metric("relative L2 error", relative_l2), Metric("KL divergence", kl)
_NAMED = {"l2": _L2, "kl": _KL, "top1": Metric("top-1 disagreement", top1, _KL)}
_SPELLINGS = {"relativel2": "l2", "rell2": "l2", "kldiv": "kl", "top1disagreement": "top1"}


def parse(metric: object) -> Metric:
    if metric is None:
        return _L2
    if callable(metric):
        name = getattr(metric, "__name__", "")
        return Metric(name if name.isidentifier() else "error", metric, _L2)
    key = "".join(filter(str.isalnum, str(metric).lower()))
    if found := _NAMED.get(_SPELLINGS.get(key, key)):
        return found
    raise TuneError(unknown("metric", metric, _NAMED, see="l2, kl, top1, or metric(got, want)"))
