"""Which CPU kernels are candidates on this machine, under these options."""

import dataclasses
from collections.abc import Callable

import torch

from amp_fx import autotune
from amp_fx.autotune import OURS
from amp_fx.cpu_kernels import library
from amp_fx.options import Options
from amp_fx.passes.context import Context
from amp_fx.passes.graph.nodes import NodeInfo, NodeInfos
from amp_fx.policy import ops
from amp_fx.policy.formats import Format
from amp_fx.policy.hardware import Target, onednn_is_on

_CPU = torch.device("cpu")


@dataclasses.dataclass(frozen=True)
class Setup:
    """All that the choice of kernel depends on beyond the graph and the timings."""

    arch: str | None
    threads: int
    forced: bool = False  # our kernels take every node that they can, however small
    has_peers: bool = False

    @classmethod
    def now(cls, forced: bool = False) -> "Setup":
        return cls(Target.of(_CPU).arch, torch.get_num_threads(), forced, autotune.has_peers())

    @property
    def has_kernels(self) -> bool:
        return self.arch in library.ARCHS and library.available()

    def scaled(self, work: int) -> int:
        """Scale the size of a sample, which is given for two threads, to this many threads."""
        return work * max(1, self.threads // 2)


def accepts(format: Format) -> bool:
    return format.dtype in library.DTYPES


def chooses_kernels(options: Options) -> bool:
    """Whether these options let a kernel other than the stock one run on a CPU."""
    is_timed = options.times_kernels and not options.policy.mimics_autocast
    if not (is_timed or (options.kernels == OURS and options.inner == "inductor")):
        return False
    return (
        (options.target is None or options.target.device == "cpu")
        and onednn_is_on()
        and not (is_timed and torch.are_deterministic_algorithms_enabled())
    )


def has_kernels(info: NodeInfo, context: Context, options: Options | None = None) -> bool:
    """Whether the hardware table offers our kernels to a node. Nothing is built to find out."""
    return (
        info.device == _CPU
        and chooses_kernels(options or context.options)
        and context.target(_CPU).arch in library.ARCHS
    )


def downcasts_weights_of(*names: str) -> Callable[[NodeInfo, Context], bool]:
    """The test of `Feature.DOWNCASTS_WEIGHTS` for a kernel that runs these ops."""
    return lambda info, context: (
        info.op in names and has_kernels(info, context, context.options.planned)
    )


def warn_if_forced_in_vain(infos: NodeInfos, context: Context) -> None:
    options = context.options.planned
    devices = {info.device for info in infos.values() if info.op in ops.MATRIX and info.device}
    is_forced = options.kernels == OURS and any(map(context.runs_on_cpu, devices))
    if is_forced and not (chooses_kernels(options) and Setup.now().has_kernels):
        context.warn(
            "kernels='amp_fx' has no effect on this CPU graph. Our CPU kernels need "
            "AVX512-BF16, oneDNN, and Inductor."
        )
