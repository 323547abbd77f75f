"""The memory that tensors take, from the profiler's record of each allocation."""

import itertools
from collections.abc import Callable

import torch
from torch._C import _profiler


def peak_bytes(run: Callable[[], object], device: torch.device) -> int | None:
    """Return the peak memory of `run` on a CPU or a CUDA device, or None if it is unknown.

    Unlike ``max_memory_allocated``, it resets no peak of the user's. The legacy profiler writes
    nothing to standard error, and does not attach to the GPU.
    """
    if torch.autograd._profiler_enabled() or device.type not in ("cpu", "cuda"):
        return None
    flags = (False, True, False, False, False)  # of which the second is "profile memory"
    config = _profiler.ProfilerConfig(
        _profiler.ProfilerState.CPU, *flags, _profiler._ExperimentalConfig()
    )
    torch.autograd._enable_profiler_legacy(config)
    try:
        run()
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    events = [event for thread in threads for event in thread if event.kind() == "memory_alloc"]
    events = sorted(events, key=events[0].cpu_elapsed_us) if events else []
    sizes = (
        e.cpu_memory_usage() if device.type == "cpu" else e.cuda_memory_usage() for e in events
    )
    return max(itertools.accumulate(sizes, initial=0))
