"""Inductor's hook for graph passes. Importing this imports Inductor."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass


@dataclasses.dataclass(frozen=True)
class GraphPasses(CustomGraphPass):
    """A user's passes, then ours, as the one pass that a hook takes."""

    theirs: Sequence[Callable[[fx.Graph], None]]
    ours: Sequence[Callable[[fx.Graph], None]]
    key: str

    def __call__(self, graph: fx.Graph) -> None:
        for run in (*self.theirs, *self.ours):
            run(graph)

    def uuid(self) -> Any:
        """None turns caching off, as a user's pass without an id does by itself."""
        ids = [run.uuid() if isinstance(run, CustomGraphPass) else None for run in self.theirs]
        return None if None in ids else (*ids, self.key)
