"""How far a model's outputs are from float32's."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from amp_fx import compat
from amp_fx.errors import TuneError

_CHUNK = 1 << 20  # elements that are widened to float64 at once


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    for leaf in compat.pytree.tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif isinstance(leaf, Mapping):
            yield from tensors_in(list(leaf.values()))
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            yield from tensors_in([getattr(leaf, f.name) for f in dataclasses.fields(leaf)])


def floats_in(value: Any) -> list[torch.Tensor]:
    found = (torch.view_as_real(t) if t.is_complex() else t for t in tensors_in(value))
    return [t.to_dense() if t.is_sparse else t for t in found if t.is_floating_point()]


def is_finite(value: Any) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in floats_in(value))


def _in_chunks(got: torch.Tensor, want: torch.Tensor, rows: int) -> Iterator[list[torch.Tensor]]:
    for pair in zip(got.split(rows), want.split(rows), strict=True):
        yield [(t.cpu() if t.is_mps else t).detach().double() for t in pair]  # MPS has no float64


def relative_l2(got: Any, want: Any) -> float:
    """Over all the floating tensors together."""
    ours, theirs = floats_in(got), floats_in(want)
    if not theirs:
        raise TuneError(
            "The model returns no floating-point tensor, so it has no relative L2 error. Pass "
            "metric=, a function of the outputs and of float32's outputs."
        )
    if [t.shape for t in ours] != [t.shape for t in theirs]:
        return math.inf
    distance = size = 0.0
    for pair in zip(ours, theirs, strict=True):
        for a, b in _in_chunks(pair[0].reshape(-1), pair[1].reshape(-1), _CHUNK):
            distance += (a - b).square().sum().item()
            size += b.square().sum().item()
    return math.sqrt(distance / size) if size else math.inf if distance else 0.0


def _logits(output: Any) -> torch.Tensor:
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    found = next((t for t in floats_in(output if named is None else named) if t.dim()), None)
    if found is None or found.shape[-1] < 2:
        raise TuneError(
            "The metrics 'kl' and 'top1' need logits: an output named logits, or a first floating "
            "output whose last dimension has two classes or more."
        )
    return found.reshape(-1, found.shape[-1])


def kl(got: Any, want: Any) -> float:
    """KL(want || got) in nats, averaged over the positions."""
    ours, theirs = _logits(got), _logits(want)
    if ours.shape != theirs.shape:
        return math.inf
    total = 0.0
    for a, b in _in_chunks(ours, theirs, max(1, _CHUNK // theirs.shape[1])):
        a, b = a.log_softmax(-1), b.log_softmax(-1)
        total += (b.exp() * (b - a)).sum().item()
    return max(total, 0.0) / max(len(theirs), 1)


def top1(got: Any, want: Any) -> float:
    """The share of positions whose most likely class changes."""
    ours, theirs = _logits(got), _logits(want)
    if ours.shape != theirs.shape:
        return math.inf
    return (ours.argmax(-1) != theirs.argmax(-1)).sum().item() / max(len(theirs), 1)
