"""The parts of a report. Dtypes are names, such as ``"bfloat16"``."""

import dataclasses
import functools
import math
from collections.abc import Mapping

from torch import fx

from amp_fx.observe.probes import Stats
from amp_fx.observe.snapshot import Snapshot
from amp_fx.policy import Role, Rule, formats
from amp_fx.report import code

LOW = tuple(map(formats.name_of, formats.LOW))
QUANTIZED = tuple(map(formats.name_of, formats.QUANTIZED))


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

    @property
    def is_8_bit(self) -> bool:
        """Whether amp_fx rounds its operands to 8 bits. A program's own int8 work is not that."""
        return self.dtype in QUANTIZED and self.role == Role.LOW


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

    @property
    def path(self) -> str:
        """Of a subgraph, such as ``/wrap_body_0``, or else empty."""
        return self.name[len(self.name.partition("/")[0]) :]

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
    graph: str  # "" if it was outside the graphs
    node: str
    op: str
    module: str
    source: str
    cause: str
    advice: str

    def __str__(self) -> str:
        where = f" in {self.module}" if self.module else ""
        at = f" at {self.source}" if self.source else ""
        node = f", node {self.node}" if self.node else ""
        return f"{self.phase}{node}{where}{at}: {self.cause}. {self.advice}"


@dataclasses.dataclass(frozen=True)
class Culprit:
    """An op whose own rounding, overflow or underflow harms the outputs or the gradients."""

    module: str
    source: str
    rule: Rule  # keeps it in float32, with any other culprit that needs the same rule
    op: str
    graph: str
    node: str
    phase: str
    cause: str
    error: float  # an estimate of what it alone adds
    remaining: float | None  # measured with its rule and those tried before, if it was tried

    def __str__(self) -> str:
        where = f" in {self.module}" if self.module else ""
        at = f" at {self.source}" if self.source else ""
        size = f", an error of about {self.error:.1e}" if math.isfinite(self.error) else ""
        left = ""
        if self.remaining is not None:
            left = f"{self.remaining:.1e}" if math.isfinite(self.remaining) else "not finite"
            left = f" With it the error is {left}."
        return f"{self.op}{where}{at}: {self.cause}{size}. Rule: [{self.rule}].{left}"
