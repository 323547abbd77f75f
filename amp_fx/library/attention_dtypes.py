"""The dtype in which each layer's attention ran, read from the plans of the graphs that ran."""

import collections
import threading

import torch
from torch import nn

from amp_fx.observe.record import Record
from amp_fx.passes.graph import stack
from amp_fx.policy import formats, ops

_OPS = ops.ATTENTION | {"matmul", "bmm", "baddbmm", "einsum"}


class AttentionDtypes:
    """Observes graphs, and records the dtypes of attention by transformers' `layer_idx`."""

    def __init__(self, model: nn.Module) -> None:
        self._thread, self._indices = threading.get_ident(), _indices(model)
        self._seen = collections.defaultdict[int, set[torch.dtype | None]](set)

    def __call__(self, record: Record) -> None:
        decisions = [each for each in record.plan.walk() if each.op in _OPS]
        if not decisions or threading.get_ident() != self._thread:
            return
        # After a graph break, layers share a graph, which has the names of the first.
        running = stack.modules_in(stack.frames())[:1]
        inside = {index for module in running for index in _indices(module).values()}
        for decision in decisions:
            names = decision.module.split(".")
            ends = (".".join(names[start:]) for start in range(len(names)))
            named = [self._indices[end] for end in ends if end in self._indices][:1]
            for index in inside if len(inside) == 1 and named else named:
                self._seen[index].add(decision.dtype)

    def of_16_bit_layers(self) -> dict[int, torch.dtype]:
        """Return the dtype of each layer whose attention ran entirely in one 16-bit type."""
        return {
            i: dtype for i, seen in self._seen.items() for dtype in formats.HALF if seen == {dtype}
        }


def _indices(model: nn.Module) -> dict[str, int]:
    found: dict[str, int] = {}
    for name, module in stack.named(model):
        index = vars(module).get("layer_idx", found.get(name.rpartition(".")[0]))
        if isinstance(index, int):
            found[name] = index
    return found
