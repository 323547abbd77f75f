"""The parts of a report. Dtypes are names, such as ``"bfloat16"``."""

import dataclasses
import functools
from collections.abc import Mapping

from torch import fx

from amp_fx.observe.probes import Stats
from amp_fx.observe.snapshot import Snapshot
from amp_fx.policy import formats
from amp_fx.report import code

LOW = tuple(map(formats.name_of, formats.LOW))


@dataclasses.dataclass(frozen=True)
class Node:
    name: str
    op: str
    module: str
    source: str  # file:line
    role: str
    dtype: str | None  # what it computes in
    rule: str
    reason: str
    dtypes_in: tuple[str, ...]
    dtypes_out: tuple[str, ...]
    shape: tuple[int | None, ...] | None
    inputs: tuple[str, ...]
    kind: str  # "input", "output", "compute", or "plumbing" for views and work on integers
    module_type: str
    flops: int
    seconds: float  # the cost model's estimate
    kernel: str  # amp_fx's own kernel, or "" for the stock lowering
    kernel_reason: str
    bodies: tuple[str, ...] = ()  # the subgraphs that it runs
    numerics: Stats | None = None
    gradient: Stats | None = None


@dataclasses.dataclass(frozen=True)
class Cast:
    name: str
    value: str  # the node whose result it converts
    readers: tuple[str, ...]
    dtype_in: str
    dtype_out: str
    bytes: int  # read and written, if nothing absorbs it
    kernels: tuple[str, ...] | None = None  # those that absorbed it, if kernels were asked for
    numerics: Stats | None = None


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One launch in the code that Inductor generated."""

    name: str
    phase: str  # "forward" or "backward"
    nodes: tuple[str, ...]
    casts: tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """A graph that Dynamo captured, or the body of a higher-order op in one."""

    name: str
    function: str
    calls: int
    served: tuple[str, ...]  # the modules that ran it
    nodes: tuple[Node, ...] = dataclasses.field(repr=False)
    casts: tuple[Cast, ...] = dataclasses.field(repr=False)
    snapshots: tuple[Snapshot, Snapshot] = dataclasses.field(repr=False)
    modules: tuple[fx.GraphModule, fx.GraphModule] | None = dataclasses.field(repr=False)
    kernels: tuple[Kernel, ...] = dataclasses.field(default=(), repr=False)
    generated: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)  # by phase

    @functools.cached_property
    def before(self) -> fx.GraphModule:
        """The graph as Dynamo traced it."""
        return self.modules[0] if self.modules else self.snapshots[0].module()

    @functools.cached_property
    def after(self) -> fx.GraphModule:
        """The graph as amp_fx rewrote it."""
        return self.modules[1] if self.modules else self.snapshots[1].module()

    @functools.cached_property
    def code_before(self) -> str:
        """Python source that defines `before` as the module class ``Graph``."""
        return code.runnable(self.snapshots[0])

    @functools.cached_property
    def code_after(self) -> str:
        return code.runnable(self.snapshots[1])

    @functools.cached_property
    def diff(self) -> str:
        return code.diff(self.code_before, self.code_after)


@dataclasses.dataclass(frozen=True)
class Uncaptured:
    """Code that Dynamo did not capture."""

    kind: str  # "graph break", "skipped function", "disabled function" or "recurrent layer"
    source: str
    cause: str
    advice: str
    module: str = ""
    flops: int = 0  # of the matrix work that ran there
    low_flops: int = 0  # the part of it that ran in 16 bits, as under autocast


@dataclasses.dataclass(frozen=True)
class NonFinite:
    """Where a NaN or an infinity first appeared."""

    phase: str  # "forward" or "backward"
    graph: str
    node: str
    op: str
    module: str
    source: str
    cause: str
    advice: str

    def __str__(self) -> str:
        where = f" in {self.module}" if self.module else ""
        at = f" at {self.source}" if self.source else ""
        return f"{self.phase}, node {self.node}{where}{at}: {self.cause}. {self.advice}"
