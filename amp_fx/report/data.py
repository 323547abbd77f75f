"""The parts of a report. They give each dtype by its name, such as ``"bfloat16"``."""

import dataclasses
import functools
import math
from collections.abc import Mapping

from torch import fx

from amp_fx.observe.probes import Stats
from amp_fx.observe.snapshot import Snapshot
from amp_fx.observe.verdict import Check
from amp_fx.passes.plan.decisions import SavedTensor
from amp_fx.policy import Policy, Rule
from amp_fx.report import code


@dataclasses.dataclass(frozen=True)
class Node:
    """A traced node, with the precision that it was given and the reason.

    Attributes:
        name: Its name in the FX graph.
        op: The op's name, such as ``"linear"``.
        module: The ``named_modules()`` name of the module that ran it.
        source: The innermost ``file:line`` outside torch.
        role: Its `Role`, by name.
        dtype: The dtype that it computes in, such as ``"bfloat16"``. For a quantized op, this is
            the storage dtype of its `format`.
        rule: What decided its role, such as the policy's table or one of your rules.
        reason: Why it was decided so.
        dtypes_in: The dtypes of its inputs.
        dtypes_out: The dtypes of its results.
        shape: The shape of its first result, with None for a size that is not known.
        inputs: The names of the nodes that it reads.
        kind: ``"input"``, ``"output"``, ``"compute"``, or ``"plumbing"`` for views and integer ops.
        module_type: The class name of `module`.
        flops: The forward FLOPs of a matrix op.
        seconds: The cost model's estimate of a matrix op's time.
        kernel: The amp_fx kernel that was chosen for it, or ``""`` for the stock kernel.
        kernel_reason: Why that kernel was chosen.
        bodies: The names of the subgraphs that it runs.
        numerics: The statistics of its result, with ``numerics=True``.
        gradient: The statistics of its result's gradient, if backward ran too.
        format: The name of the format to which it quantizes its own operands, or None.
        saved: The tensors that forward keeps for its gradient. `explain` lists them always, and
            `collect` with the option `save_dtype`.
    """

    name: str
    op: str
    module: str
    source: str
    role: str
    dtype: str | None
    rule: str
    reason: str
    dtypes_in: tuple[str, ...]
    dtypes_out: tuple[str, ...]
    shape: tuple[int | None, ...] | None
    inputs: tuple[str, ...]
    kind: str
    module_type: str
    flops: int
    seconds: float
    kernel: str
    kernel_reason: str
    bodies: tuple[str, ...] = ()
    numerics: Stats | None = None
    gradient: Stats | None = None
    format: str | None = None
    saved: tuple[SavedTensor, ...] = ()

    @property
    def is_8_bit(self) -> bool:
        """Whether amp_fx quantizes its operands. It is false for a program's own integer work."""
        return self.format is not None


@dataclasses.dataclass(frozen=True)
class Cast:
    """A cast that amp_fx added to a graph.

    Attributes:
        name: Its name in the rewritten graph.
        value: The name of the node whose result it casts.
        readers: The names of the nodes that read it.
        dtype_in: The dtype that it reads.
        dtype_out: The dtype that it writes.
        bytes: The bytes that it reads and writes if it is not fused.
        kernels: The kernels that it was fused into, with ``kernels=True``. It is empty if Inductor
            merged it with an equal cast, or removed it.
        numerics: The statistics of its result, with ``numerics=True``.
    """

    name: str
    value: str
    readers: tuple[str, ...]
    dtype_in: str
    dtype_out: str
    bytes: int
    kernels: tuple[str, ...] | None = None
    numerics: Stats | None = None


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One kernel launch in the code that Inductor generated.

    Attributes:
        name: The kernel's name in that code.
        phase: ``"forward"`` or ``"backward"``.
        nodes: The names of the nodes that it computes.
        casts: The names of the casts that were fused into it.
    """

    name: str
    phase: str
    nodes: tuple[str, ...]
    casts: tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """A graph that Dynamo captured, or the body of a higher-order op in one.

    Attributes:
        name: A name such as ``graph_0``, or ``graph_0/wrap_body_0`` for a subgraph.
        function: The name of the Python function that it was traced from.
        calls: How often it ran.
        served: The modules that ran it. The nodes of a shared graph have the names and the
            numerics of the first. A module that has the first NaN comes first.
        nodes: The traced nodes, in order.
        casts: The casts that amp_fx added.
        kernels: Each launch in Inductor's code, with ``kernels=True``.
        generated: That code, under the keys ``"forward"`` and ``"backward"``.
        check: What the first call's check found. A subgraph has None, and is checked in its graph.
        policy: The policy that it was planned with, which includes the check's rules.
        requested: The quantized format that the `dtype` option asks for, or None.
    """

    name: str
    function: str
    calls: int
    served: tuple[str, ...]
    nodes: tuple[Node, ...] = dataclasses.field(repr=False)
    casts: tuple[Cast, ...] = dataclasses.field(repr=False)
    snapshots: tuple[Snapshot, Snapshot] = dataclasses.field(repr=False)
    modules: tuple[fx.GraphModule, fx.GraphModule] | None = dataclasses.field(repr=False)
    kernels: tuple[Kernel, ...] = dataclasses.field(default=(), repr=False)
    generated: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    check: Check | None = dataclasses.field(default=None, repr=False)
    policy: Policy = dataclasses.field(default=Policy(), repr=False)
    requested: str | None = dataclasses.field(default=None, repr=False)

    @property
    def path(self) -> str:
        """A subgraph's path in its graph, such as ``/wrap_body_0``. It is empty for a graph."""
        return self.name[len(self.name.partition("/")[0]) :]

    @functools.cached_property
    def before(self) -> fx.GraphModule:
        """The graph as Dynamo traced it. One from `collect` has no example values."""
        return self.modules[0] if self.modules else self.snapshots[0].module()

    @functools.cached_property
    def after(self) -> fx.GraphModule:
        """The graph as amp_fx rewrote it."""
        return self.modules[1] if self.modules else self.snapshots[1].module()

    @functools.cached_property
    def code_before(self) -> str:
        """Python source that defines `before` as the class ``Graph``, with its constants unset."""
        return code.runnable(self.snapshots[0])

    @functools.cached_property
    def code_after(self) -> str:
        """Python source that defines `after` as the class ``Graph``, with its constants unset."""
        return code.runnable(self.snapshots[1])

    @functools.cached_property
    def diff(self) -> str:
        """The unified diff from `code_before` to `code_after`."""
        return code.diff(self.code_before, self.code_after)


@dataclasses.dataclass(frozen=True)
class Uncaptured:
    """Code that Dynamo did not capture, and that the backend therefore did not see.

    Attributes:
        kind: ``"graph break"``, ``"skipped function"``, ``"disabled function"`` or
            ``"recurrent layer"``.
        source: Its ``file:line``.
        cause: Why it was not captured.
        advice: What to change.
        module: The name of the module that ran it.
        flops: The forward FLOPs of the matrix ops that ran there.
        low_flops: The part of `flops` that ran in 16 bits, as it does under autocast.
    """

    kind: str
    source: str
    cause: str
    advice: str
    module: str = ""
    flops: int = 0
    low_flops: int = 0


@dataclasses.dataclass(frozen=True)
class NonFinite:
    """The place where a NaN or an infinity first appeared.

    Attributes:
        phase: ``"forward"`` or ``"backward"``.
        graph: The graph's name, or ``""`` for code outside the graphs.
        node: The node's name.
        op: The op's name.
        module: The name of the module that ran it.
        source: Its ``file:line``.
        cause: What happened, and whether float32 fails there too.
        advice: What to change.
    """

    phase: str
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
        node = f", node {self.node}" if self.node else ""
        return f"{self.phase}{node}{where}{at}: {self.cause}. {self.advice}"


@dataclasses.dataclass(frozen=True)
class Culprit:
    """An op whose own rounding error, overflow or underflow harms the outputs or the gradients.

    Attributes:
        module: The name of the module that ran it.
        source: Its ``file:line``.
        rule: A rule that keeps it in float32, and little else. Culprits that only help together
            share one.
        op: The op's name.
        graph: The graph's name.
        node: The node's name.
        phase: ``"forward"`` or ``"backward"``.
        cause: What happens, such as ``its result overflows in float16``.
        error: An estimate of the error that it alone adds.
        remaining: The error that was measured with `rule` and `needs` together, or None if its rule
            was not tried.
        needs: The rules of other culprits that were in force when its rule was tried.
        policy: The whole policy that gave `remaining`, or None if its rule was not tried.
    """

    module: str
    source: str
    rule: Rule
    op: str
    graph: str
    node: str
    phase: str
    cause: str
    error: float
    remaining: float | None
    needs: tuple[Rule, ...] = ()
    policy: Policy | None = dataclasses.field(default=None, repr=False)

    @property
    def advice(self) -> str:
        """The rules that were tried for it and the error that they left, as a sentence."""
        if self.remaining is None:
            return "No rule was tried for it."
        rules = " and ".join(f"[{keywords(rule)}]" for rule in (*self.needs, self.rule))
        rules = f"rules {rules} together" if self.needs else f"rule {rules}"
        still = "" if math.isfinite(self.remaining) else "still "
        return f"With the {rules}, the error is {still}{figure(self.remaining)}."

    def __str__(self) -> str:
        where = f" in {self.module}" if self.module else ""
        at = f" at {self.source}" if self.source else ""
        size = f", an error of about {self.error:.1e}" if math.isfinite(self.error) else ""
        return f"{self.op}{where}{at}: {self.cause}{size}. {self.advice}"


@dataclasses.dataclass(frozen=True)
class Tuning:
    """How the search of `tune` ended.

    Attributes:
        dtype: The formats that it lowered to.
        error: The chosen policy's error on the worst batch.
        confirmed: Whether `error` was measured through the real backend.
        stopped: Why the search was cut short, or None.
    """

    dtype: str
    error: float
    confirmed: bool
    stopped: str | None


def figure(error: float | None) -> str:
    return f"{error:.1e}" if error is not None and math.isfinite(error) else "not finite"


def keywords(rule: Rule) -> str:
    """Write a rule as the arguments of ``Policy.with_rule``, without its reason."""
    matchers = (f"{k}={v!r}, " for k, v in rule.fields().items() if k not in ("role", "reason"))
    return f"{''.join(matchers)}role={str(rule.role)!r}"
