"""Everything that a forward pass can change, put back before each run and at the end."""

import contextlib
from typing import Any

import torch

from amp_fx import compat
from amp_fx.errors import TuneError
from amp_fx.observe.state import Saved


class State(Saved):
    """Learns what is written from the reference run, and copies nothing else."""

    def __init__(self, *roots: Any) -> None:
        super().__init__(*roots)
        self.is_random = False
        self._owned: set[int] = set()
        self._known: set[int] = set()
        found, self.tensors = self.tensors, []
        for tensor in found:
            self.include(tensor)

    def include(self, tensor: torch.Tensor) -> None:
        if tensor.is_meta:
            raise TuneError("The model or a batch is on the meta device, so it has no values.")
        if id(tensor) not in self._known:
            self._known.add(id(tensor))
            self.tensors.append(tensor)
            self._owned.update(map(compat.storage_id, compat.plain_parts(tensor)))

    def may_be_written(self, tensor: torch.Tensor) -> None:
        if not self._owned.isdisjoint(map(compat.storage_id, compat.plain_parts(tensor))):
            super().may_be_written(tensor)

    def watching(self) -> contextlib.AbstractContextManager[Any]:
        def run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            self.before_op(op, args, kwargs)
            seeded = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
            self.is_random |= seeded and "attention" not in str(op)
            return op(*args, **kwargs)

        return compat.KernelHook(run)
