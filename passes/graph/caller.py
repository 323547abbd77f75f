"""The caller's state: all that a plan needs to know of the program around a graph."""

import dataclasses

from torch import fx

from amp_fx.passes.graph import autocast, exits, stack
from amp_fx.passes.graph.autocast import AutocastScope
from amp_fx.passes.graph.exits import Exit
from amp_fx.passes.graph.module_names import ModuleNames


@dataclasses.dataclass(frozen=True)
class Caller:
    """Captured once, where the backend is entered, so that the graph can be planned again."""

    autocast: AutocastScope
    modules: ModuleNames
    exit: Exit | None = None  # of a graph from Dynamo
    is_outermost: bool = False  # the graph is of the function that the user compiled

    @classmethod
    def capture(cls, gm: fx.GraphModule) -> "Caller":
        return cls(autocast.ambient(), ModuleNames(gm), exits.of(gm), stack.is_outermost_frame())
