"""Which CPU kernels are candidates on this machine, under these options."""

import dataclasses

import torch

from amp_fx import autotune
from amp_fx.autotune import OURS
from amp_fx.cpu_kernels import library
from amp_fx.options import Options
from amp_fx.passes.context import Context
from amp_fx.passes.graph.nodes import NodeInfo
from amp_fx.policy.hardware import Target, onednn_is_on

_CPU = torch.device("cpu")


@dataclasses.dataclass(frozen=True)
class Setup:
    """All that the choice depends on beyond the graph and the timings."""

    arch: str | None
    threads: int
    forced: bool = False  # ours take every node that they can, however small
    has_peers: bool = False

    @classmethod
    def now(cls, forced: bool = False) -> "Setup":
        return cls(Target.of(_CPU).arch, torch.get_num_threads(), forced, autotune.has_peers())

    @property
    def has_kernels(self) -> bool:
        return self.arch in library.ARCHS and library.available()

    def scaled(self, work: int) -> int:
        """The size of a sample that gives each thread what `work` gives one of two."""
        return work * max(1, self.threads // 2)


def chooses_kernels(options: Options) -> bool:
    timed = options.times_kernels and not options.policy.mimics_autocast
    if not (timed or (options.kernels == OURS and options.inner == "inductor")):
        return False

    return (
        (options.target is None or options.target.device == "cpu")
        and onednn_is_on()
        and not (timed and torch.are_deterministic_algorithms_enabled())
    )


def has_kernels(info: NodeInfo, context: Context, options: Options | None = None) -> bool:
    """Whether the static table offers our kernels to a node. Nothing is built to find out."""
    return (
        info.device == _CPU
        and chooses_kernels(options or context.options)
        and (context.target(_CPU).arch or Target.of(_CPU).arch) in library.ARCHS
    )
