"""What a kind of device adds to the plan and to Inductor. `cpu` and `gpu` each export one."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import fx

from amp_fx.options import Options
from amp_fx.passes.graph.nodes import NodeInfo
from amp_fx.policy.hardware import Rates

if TYPE_CHECKING:
    from amp_fx.passes.context import Context
    from amp_fx.passes.plan import Decision

TAG = "amp_fx"  # in a node's meta["custom"], which reaches the ATen nodes that come from it


class Device:
    """The questions that the plan asks. These are the answers of a device with no kernels of ours.

    Its fast formats and its rates are data, in ``policy/data/hardware.toml``.
    """

    def writes_float32(self, info: NodeInfo, dtype: torch.dtype | None, context: "Context") -> bool:
        """Whether a product in `dtype` with a float32 result has a kernel at full speed."""
        return False

    def casts_weights_in_kernel(self, info: NodeInfo, context: "Context") -> bool:
        """Whether a kernel can round this node's weight in registers, with no cast of its own."""
        return False

    def upcasts_weights_in_kernel(self, info: NodeInfo, context: "Context") -> bool:
        """Whether a float32 kernel can read this node's 16-bit weight as it is."""
        return False

    def has_attention(self, info: NodeInfo, context: "Context") -> bool:
        """Whether our kernel is there for the attention that PyTorch's cannot train."""
        return False

    def drops_in_attention(self, info: NodeInfo, context: "Context") -> bool:
        """Whether that kernel takes this call, which has dropout."""
        return False

    def why_not_scaled(self, info: NodeInfo, dtype: torch.dtype, context: "Context") -> str | None:
        """Why this linear layer cannot run in an 8-bit format that the hardware has."""
        return "amp_fx has no kernel for that on this device"

    def float32_seconds(self, flops: int, traffic: int, rows: int, rates: Rates) -> float:
        return max(flops / rates.fp32, traffic / rates.memory)


@dataclasses.dataclass(frozen=True)
class AtenPassContext:
    """What a pass over one of Inductor's graphs knows, and where it notes its kernels."""

    options: Options
    decisions: Mapping[str, "Decision"]  # by tag
    devices: frozenset[torch.device]
    parameters: tuple[int, ...]  # the positions of the weights among Dynamo's inputs
    kernels: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)  # by tag

    def is_fixed(self, node: fx.Node) -> bool:
        """Whether the plan keeps the node that this one comes from on its stock kernel."""
        decision = self.decisions.get(tag_of(node))
        return decision is not None and decision.is_fixed

    def note(self, tag: str, kernel: str, reason: str) -> None:
        """Forward comes first, and its kernel is the one that the plan names."""
        noted = self.kernels.setdefault(tag, {"kernel": kernel, "kernel_reason": reason})
        if kernel != noted["kernel"]:
            noted["kernel_reason"] += f"; its backward runs {kernel or 'the stock kernel'}"


def tag_of(node: fx.Node) -> str:
    return node.meta.get("custom", {}).get(TAG, "")


class AtenPass(NamedTuple):
    run: Callable[[fx.Graph, AtenPassContext], None]
    # None where it does not apply. Else all that it depends on beyond the graph, for cache keys.
    key: Callable[[AtenPassContext], str | None]
