"""Inductor's hook for graph passes. Importing this imports Inductor."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass


@dataclasses.dataclass(frozen=True)
class GraphPasses(CustomGraphPass):
    """One custom pass for Inductor's hook, which runs the user's passes and then amp_fx's."""

    theirs: Sequence[Callable[[fx.Graph], None]]
    ours: Sequence[Callable[[fx.Graph], None]]
    key: str

    def __call__(self, graph: fx.Graph) -> None:
        for run in (*self.theirs, *self.ours):
            run(graph)

    def uuid(self) -> Any:
        """Return the cache key, or None, which disables caching, if a user's pass has none."""
        ids = [run.uuid() if isinstance(run, CustomGraphPass) else None for run in self.theirs]
        return None if None in ids else (*ids, self.key)
