"""What the ops share: autotuning, and the checks before a launch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.library import wrap_triton

from amp_fx import sources
from amp_fx.compat import gpu
from amp_fx.errors import AmpFxError

# An argument of each op that a graph holds. AOTAutograd's cache key leaves out an op's backward,
# but it has the graph's arguments.
SOURCE = sources.digest()


class Config(NamedTuple):
    warps: int
    stages: int = 1
    blocks: tuple[tuple[str, int], ...] = ()


def launch(
    kernel: Any,
    configs: Sequence[Config],
    programs: Callable[[dict[str, Any]], int],
    *args: Any,
    **constants: Any,
) -> None:
    """Run `kernel` with the fastest of `configs`, or with the first where nothing may be timed."""
    device = args[0].device
    if device.type != "cuda" and gpu.is_real(args[0]) and not gpu.triton_is_interpreted():
        raise AmpFxError(
            f"amp_fx's Triton kernels need tensors on a GPU, and these are on {device}. Without a "
            "GPU they run only in a Triton interpreter, which is not installed in this process."
        )
    if device.type == "meta":
        return
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        configs = configs[:1]
    run = wrap_triton(_tuned(kernel, tuple(configs)))[lambda meta: (programs(meta),)]
    on_gpu = device.type == "cuda" and gpu.is_real(args[0])
    with torch.cuda.device(device if on_gpu else -1):  # Triton launches on the current device
        run(*args, **constants)


@functools.cache
def _tuned(kernel: Any, configs: tuple[Config, ...]) -> Any:
    """Wrap `kernel` in Triton's autotuner. Lengths are not in its key, or each would be timed."""
    choices = [
        triton.Config(dict(c.blocks), num_warps=c.warps, num_stages=c.stages) for c in configs
    ]
    chosen = {name for config in configs for name, _ in config.blocks}
    key = [p.name for p in kernel.params if p.is_constexpr and p.name not in chosen]
    return triton.autotune(choices, key)(kernel)


def block_for(size: int, minimum: int, maximum: int) -> int:
    """Round up to a power of two. A symbolic size is guarded to a range, and not specialized."""
    block = minimum
    while block < maximum and size > block:
        block *= 2
    return block


def blocks_in(size: int, block: int) -> int:
    return (size + block - 1) // block


def with_adjacent_columns(tensor: Tensor) -> Tensor:
    return tensor if tensor.shape[-1] == 1 or tensor.stride(-1) == 1 else tensor.contiguous()


def strided(tensor: Tensor | None, dims: int = 1) -> tuple[Any, ...]:
    """Return a tensor and its first `dims` strides, as the kernels take them."""
    return tensor, *([0] * dims if tensor is None else tensor.stride()[:dims])
