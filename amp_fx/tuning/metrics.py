"""The metrics that `tune` takes by name."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from amp_fx.errors import TuneError, unknown
from amp_fx.observe.metrics import CHUNK, error, floats_in, in_chunks

Distance = Callable[[Any, Any], Any]


@dataclasses.dataclass(frozen=True)
class Metric:
    name: str
    distance: Distance
    smooth: "Metric | None" = None  # ranks the nodes where this one moves in steps


def l2(got: Any, want: Any) -> float:
    if not floats_in(want):
        raise TuneError(
            "The model returns no floating-point tensor, so it has no L2 error. Pass "
            "metric=, a function of the outputs and of float32's outputs."
        )
    return error(got, want)


def kl(got: Any, want: Any) -> float:
    """Return KL(want || got) in nats, averaged over the positions."""
    ours, theirs = _logits(got), _logits(want)
    if ours.shape != theirs.shape:
        return math.inf
    total = 0.0
    for a, b in in_chunks(ours, theirs, max(1, CHUNK // theirs.shape[1])):
        a, b = a.log_softmax(-1), b.log_softmax(-1)
        total += (b.exp() * (b - a)).sum().item()
    return max(total, 0.0) / max(len(theirs), 1)


def top1(got: Any, want: Any) -> float:
    """Return the share of positions whose most likely class changes."""
    ours, theirs = _logits(got), _logits(want)
    if ours.shape != theirs.shape:
        return math.inf
    return (ours.argmax(-1) != theirs.argmax(-1)).sum().item() / max(len(theirs), 1)


def _logits(output: Any) -> torch.Tensor:
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    found = next((t for t in floats_in(output if named is None else named) if t.dim()), None)
    if found is None or found.shape[-1] < 2:
        raise TuneError(
            "The metrics 'kl' and 'top1' need logits: an output named logits, or a first floating "
            "output whose last dimension has two classes or more."
        )
    return found.reshape(-1, found.shape[-1])


_L2, _KL = Metric("L2 error", l2), Metric("KL divergence", kl)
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
