"""Run a piece on fake tensors, to learn what it hands on to the next."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from amp_fx import compat
from amp_fx.compat import pieces as compat_pieces
from amp_fx.passes.graph import autocast, strides


class Modes(NamedTuple):
    """The state of the thread that a graph may change."""

    grad_enabled: bool
    switches: autocast.Switches

    @classmethod
    def now(cls) -> "Modes":
        return cls(torch.is_grad_enabled(), autocast.current_switches())

    def switch_to(self, other: "Modes", before: fx.Node) -> None:
        """Insert the calls that change this state into `other`."""
        graph = before.graph
        with graph.inserting_before(before):
            if self.grad_enabled != other.grad_enabled:
                graph.call_function(compat_pieces.SET_GRAD_ENABLED, (other.grad_enabled,))
            for old, (device, enabled, dtype) in zip(self.switches, other.switches, strict=True):
                if old[1] != enabled:
                    graph.call_function(torch.set_autocast_enabled, (device, enabled))
                if old[2] != dtype:
                    graph.call_function(torch.set_autocast_dtype, (device, dtype))


@dataclasses.dataclass(frozen=True)
class Trace:
    """What a piece does. Inputs are named by their positions."""

    outputs: Sequence[Any]
    aliases: Sequence[int | None]  # for each output, the input whose memory it shares
    written: frozenset[int]
    modes: Modes  # at its end


class _Input(torch.autograd.Function):
    """A new fake that is laid out like its argument. Unlike a leaf, it may be written in place."""

    @staticmethod
    def forward(ctx: Any, like: torch.Tensor, mode: compat.FakeTensorMode) -> torch.Tensor:
        return compat_pieces.fake_like(like, mode).detach()


def run(gm: fx.GraphModule, inputs: Sequence[Any], mode: compat.FakeTensorMode) -> Trace:
    """Run `gm` on fakes that are laid out like `inputs`. This thread's state is restored."""
    start = Modes.now()
    with (
        torch.inference_mode(False),  # which has no version counters
        torch.set_grad_enabled(start.grad_enabled),
        autocast.switched_to(start.switches),
        compat.faking(mode),
        compat.without_guards(mode),
    ):
        with torch.enable_grad():
            fakes = [_Input.apply(v, mode) if isinstance(v, torch.Tensor) else v for v in inputs]
        tensors = {at: each for at, each in enumerate(fakes) if isinstance(each, torch.Tensor)}
        outputs, modes = gm(*fakes), Modes.now()
    memory = {compat.storage_id(each): at for at, each in tensors.items()}
    aliases = [
        memory.get(compat.storage_id(each)) if isinstance(each, torch.Tensor) else None
        for each in outputs
    ]
    written = frozenset(at for at, each in tensors.items() if compat.was_written(each))
    return Trace(outputs, aliases, written, modes)


def pin_strides(graph: fx.Graph, position: int, traced: torch.Tensor) -> bool:
    """Make an output have the strides that it was traced with, and return whether that can be.

    The next piece is compiled for those, and Inductor's decompositions may give others.
    """
    shape, steps = compat.shape_of(traced), [compat.size_hint(each) for each in traced.stride()]
    with compat.real_tensors():
        concrete = torch.empty_strided(shape, steps, device="meta")  # type: ignore[arg-type]
        order = sorted(range(traced.ndim), key=lambda dim: -concrete.stride()[dim])
        order = sorted(order) if concrete.is_contiguous() else order
        if not concrete.permute(order).is_contiguous():
            return False
    output = graph.output_node()
    results: Any = output.args[0]
    with graph.inserting_before(output):
        value = fx.Proxy(results[position], fx.proxy.GraphAppendingTracer(graph))
        pinned = strides.in_order(value, order).node
    output.args = ((*results[:position], pinned, *results[position + 1 :]),)
    return True
