"""Which CPU kernels are candidates on this machine, under these options."""

import dataclasses

import torch

from amp_fx.options import Options
from amp_fx.passes.context import Context
from amp_fx.passes.identify import Step
from amp_fx.policy.hardware import Target

CPU = torch.device("cpu")
_WITH_OUR_KERNELS = ("amx_fp16", "amx", "avx512_bf16")


@dataclasses.dataclass(frozen=True)
class Setup:
    """All that the choice depends on beyond the graph and the timings."""

    arch: str | None
    threads: int

    @classmethod
    def now(cls) -> "Setup":
        return cls(Target.of(CPU).arch, torch.get_num_threads())

    @property
    def has_kernels(self) -> bool:
        from amp_fx.cpu_kernels import library

        return self.arch in _WITH_OUR_KERNELS and library.available()


def chooses_kernels(options: Options) -> bool:
    if not options.times_kernels or options.policy.mimics_autocast:
        return False
    from amp_fx.compat import lowering

    return (
        (options.target is None or options.target.device == "cpu")
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and not torch.are_deterministic_algorithms_enabled()
        # A C++ wrapper exists to keep Python out of the call, and our ops are called through it.
        and not options.inductor.get("cpp_wrapper", lowering.setting("cpp_wrapper"))
    )


def has_kernels(step: Step, context: Context) -> bool:
    """Whether the static table offers our kernels to a node. Nothing is built to find out."""
    return (
        step.device == CPU
        and chooses_kernels(context.options)
        and (context.target(CPU).arch or Target.of(CPU).arch) in _WITH_OUR_KERNELS
    )
