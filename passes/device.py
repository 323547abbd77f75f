"""The interface between the passes and a kind of device: `Device`, `Kernel` and `AtenPass`."""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import fx

from amp_fx.autotune import Replacement
from amp_fx.options import Options
from amp_fx.passes.graph.nodes import NodeInfo, NodeInfos
from amp_fx.policy.formats import Format
from amp_fx.policy.hardware import Rates

if TYPE_CHECKING:
    from amp_fx.passes.context import Context
    from amp_fx.passes.graph.frozen import FrozenGraph
    from amp_fx.passes.plan import Decision, Plan

TAG = "amp_fx"  # a key of meta["custom"], which AOTAutograd copies from a node to its ATen nodes


class Feature(enum.Enum):
    """Something that a kernel can do, and that changes what is planned for a node."""

    FLOAT32_RESULT = enum.auto()  # it writes float32 from 16-bit operands, at full speed
    DOWNCASTS_WEIGHTS = enum.auto()  # it casts a float32 weight in registers
    UPCASTS_WEIGHTS = enum.auto()  # it computes in float32 from a 16-bit weight
    MASKED_ATTENTION_BACKWARD = enum.auto()  # its gradient is right for fully masked rows
    ATTENTION_DROPOUT = enum.auto()


@dataclasses.dataclass(frozen=True)
class Cost:
    """The cost of a kernel that quantizes. The cost model prices all others as the stock kernel."""

    # The kinds of `Target.matmul_rate` for the result, and for the input's and weight's gradients.
    matmuls: tuple[str, str, str] = ("half", "half", "half")
    # The bytes moved outside those matmuls, for each element: in forward, and in backward.
    input_bytes: tuple[int, int] = (1, 0)
    weight_bytes: tuple[int, int] = (1, 0)  # beyond reading it. A frozen weight costs nothing.
    result_bytes: tuple[int, int] = (0, 0)
    extra_seconds: float = 0.0  # of its additional launches
    min_gain: float = 0.0  # the share of the time that it must save, for the estimate's own error

    @property
    def instructions(self) -> str:
        """The instructions that the hardware must have."""
        return self.matmuls[0]


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One of amp_fx's kernels: its formats, its cost, and how it is put into a graph."""

    name: str
    accepts: Callable[[Format], bool]
    # It is put in either by a pass over Dynamo's graph, or by a matcher for each ATen op.
    install: Callable[[fx.GraphModule, NodeInfos, "Plan", "Context"], "Plan"] | None = None
    matchers: Mapping[Any, Callable[..., Replacement | None]] = dataclasses.field(
        default_factory=dict
    )
    # Under ``freeze=True``, it makes inputs of the weights as this kernel packs or quantizes them.
    freeze: Callable[["FrozenGraph", "Plan", Options], None] | None = None
    # The planner assigns nodes of these ops to the kernel, and inserts no casts for them, because
    # the kernel converts their operands. `refusal` says why it cannot run one of those nodes.
    ops: frozenset[str] = frozenset()
    refusal: Callable[[NodeInfo, Format, "Context"], str | None] = lambda *_: None
    cost: Cost = dataclasses.field(default_factory=Cost)
    # Each feature, with the test for whether it holds for a node.
    features: Mapping[Feature, Callable[[NodeInfo, "Context"], bool]] = dataclasses.field(
        default_factory=dict
    )


@dataclasses.dataclass(frozen=True)
class AtenPassContext:
    """What a pass over one of Inductor's graphs knows, and where it records its kernels."""

    options: Options
    decisions: Mapping[str, "Decision"]  # by tag
    devices: frozenset[torch.device]
    parameters: tuple[int, ...]  # the positions of the weights among Dynamo's inputs
    kernels: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)  # by tag

    def is_fixed(self, node: fx.Node) -> bool:
        """Whether the plan keeps this ATen node on its stock kernel."""
        decision = self.decisions.get(tag_of(node))
        return decision is not None and decision.is_fixed

    def record(self, node: fx.Node, kernel: str, reason: str) -> None:
        """Record the kernel chosen for a node. The forward kernel is reported."""
        first = self.kernels.setdefault(tag_of(node), {"kernel": kernel, "kernel_reason": reason})
        if kernel != first["kernel"]:
            first["kernel_reason"] += f"; its backward runs {kernel or 'the stock kernel'}"


def tag_of(node: fx.Node) -> str:
    """The name of the plan's node that an ATen node came from, or ""."""
    return node.meta.get("custom", {}).get(TAG, "")


class AtenPass(NamedTuple):
    """A pass over Inductor's joint graph or its post-grad graphs."""

    run: Callable[[fx.Graph, AtenPassContext], None]
    # Returns all that the pass depends on beyond the graph, for cache keys, or None to skip it.
    key: Callable[[AtenPassContext], str | None]


def roofline(flops: int, traffic: int, rows: int, rates: Rates) -> float:
    """The seconds of a float32 matmul that reaches the peak of either arithmetic or memory."""
    return max(flops / rates.fp32, traffic / rates.memory)


@dataclasses.dataclass(frozen=True)
class Device:
    """What amp_fx adds for one device type. Its rates are in ``policy/data/hardware.toml``."""

    kernels: tuple[Kernel, ...] = ()  # in the order in which they are put in
    joint_passes: tuple[AtenPass, ...] = ()
    post_grad_passes: tuple[AtenPass, ...] = ()
    float32_seconds: Callable[[int, int, int, Rates], float] = roofline

    def kernel_for(self, op: str | None, format: Format) -> Kernel | None:
        """The kernel to which the planner may assign this op in this format."""
        return next(
            (each for each in self.kernels if op in each.ops and each.accepts(format)), None
        )

    def offers(
        self, feature: Feature, info: NodeInfo, context: "Context", format: Format | None = None
    ) -> bool:
        """Whether some kernel has this feature for this node, in `format` if one is given."""
        return any(
            kernel.features[feature](info, context)
            for kernel in self.kernels
            if feature in kernel.features and (format is None or kernel.accepts(format))
        )
