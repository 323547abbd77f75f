"""Which CPU kernels are candidates on this machine, under these options."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from amp_fx import choosing
from amp_fx.cpu_kernels import library
from amp_fx.options import Options
from amp_fx.passes.context import Context
from amp_fx.passes.identify import Step
from amp_fx.policy.hardware import Target, onednn_is_on

CPU = torch.device("cpu")
OURS = "amp_fx"
FORCED = choosing.Verdict(OURS, "kernels='amp_fx' asks for it")
_WITH_OUR_KERNELS = ("amx_fp16", "amx", "avx512_bf16")


@dataclasses.dataclass(frozen=True)
class Setup:
    """All that the choice depends on beyond the graph and the timings."""

    arch: str | None
    threads: int
    forced: bool = False  # ours take every node that they can, however small
    has_peers: bool = False

    @classmethod
    def now(cls, forced: bool = False) -> "Setup":
        return cls(Target.of(CPU).arch, torch.get_num_threads(), forced, choosing.has_peers())

    @property
    def has_kernels(self) -> bool:
        return self.arch in _WITH_OUR_KERNELS and library.available()

    def scaled(self, work: int) -> int:
        """The size of a sample that gives each thread what `work` gives one of two."""
        return work * max(1, self.threads // 2)

    def contest(
        self,
        kind: str,
        shape_class: str,
        candidates: Mapping[str, Callable[..., Any]],
        inputs: Callable[[], Sequence[Any]],
        **settings: Any,
    ) -> choosing.Verdict:
        if not self.forced:
            return choosing.fastest(kind, shape_class, CPU, candidates, inputs, **settings)
        return FORCED if OURS in candidates else choosing.Verdict(choosing.STOCK, "ours cannot run")


def chooses_kernels(options: Options) -> bool:
    timed = options.times_kernels and not options.policy.mimics_autocast
    if not (timed or (options.kernels == OURS and options.inner == "inductor")):
        return False
    from amp_fx.compat import lowering

    return (
        (options.target is None or options.target.device == "cpu")
        and onednn_is_on()
        and not (timed and torch.are_deterministic_algorithms_enabled())
        # A C++ wrapper exists to keep Python out of the call, and our ops are called through it.
        and not options.inductor.get("cpp_wrapper", lowering.setting("cpp_wrapper"))
    )


def has_kernels(step: Step, context: Context, options: Options | None = None) -> bool:
    """Whether the static table offers our kernels to a node. Nothing is built to find out."""
    return (
        step.device == CPU
        and chooses_kernels(options or context.options)
        and (context.target(CPU).arch or Target.of(CPU).arch) in _WITH_OUR_KERNELS
    )
