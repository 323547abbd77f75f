"""How one workload is measured: speed in interleaved rounds, error, saved memory, compile time."""

import contextlib
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from benchmarks.workloads import Workload

PEER = "autocast_inductor"
OURS = "amp_fx"
Step = Callable[[], list[torch.Tensor]]


def make_steps(
    workload: Workload, device: torch.device, options: Mapping[str, Any]
) -> dict[str, Step]:
    """One callable for each contender. It returns the output or, in training, the gradients."""
    dtype = options.get("dtype") or torch.get_autocast_dtype(device.type)
    weights = list(workload.model.parameters())

    def step(program: Callable[..., torch.Tensor], autocast: bool) -> Step:
        def run() -> list[torch.Tensor]:
            region = torch.autocast(device.type, dtype) if autocast else contextlib.nullcontext()
            with torch.set_grad_enabled(workload.model.training), region:
                out = program(*workload.args)
            if not workload.model.training:
                return [out]
            scale = 1024.0 if dtype == torch.float16 else 1.0  # as GradScaler would
            return list(torch.autograd.grad(out * scale, weights))

        return run

    program = workload.program
    return {
        "eager_fp32": step(program, False),
        "eager_autocast": step(program, True),
        PEER: step(torch.compile(program), True),
        OURS: step(torch.compile(program, backend="amp_fx", options=dict(options)), False),
    }


def seconds(step: Step, device: torch.device, calls: int = 1) -> float:
    """The mean wall time of a call."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    synchronize()
    return (time.perf_counter() - start) / calls


def interleaved(
    steps: Mapping[str, Step], device: torch.device, rounds: int
) -> dict[str, list[float]]:
    """One time for each step in each round. The order reverses, so that none always runs first."""
    calls = max(1, round(0.1 / min(seconds(step, device, 2) for step in steps.values())))
    times: dict[str, list[float]] = {name: [] for name in steps}
    for number in range(rounds):
        for name in list(steps)[:: -1 if number % 2 else 1]:
            times[name].append(seconds(steps[name], device, calls))
    return times


def speedup(times: Mapping[str, list[float]], over: str) -> dict[str, float]:
    """The quartiles of the ratios within each round."""
    ratios = [theirs / ours for theirs, ours in zip(times[over], times[OURS], strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return {"median": median, "q1": low, "q3": high}


def relative_error(got: list[torch.Tensor], want: list[torch.Tensor]) -> float:
    distance = sum((a.double() - b).square().sum().item() for a, b in zip(got, want, strict=True))
    return (distance / sum(b.double().square().sum().item() for b in want)) ** 0.5


def saved_bytes(step: Step, workload: Workload) -> int:
    """The memory that a forward pass keeps for backward, apart from the model's own."""
    own = {t.untyped_storage().data_ptr() for t in workload.model.state_dict().values()}
    saved = {}

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        step()
    return sum(size for pointer, size in saved.items() if pointer not in own)


def without_dropout(workload: Workload) -> None:
    for layer in workload.model.modules():
        if isinstance(layer, torch.nn.Dropout) and layer.training:
            layer.p = 0.0


def measure(
    workload: Workload, device: torch.device, rounds: int, options: Mapping[str, Any]
) -> dict[str, Any]:
    steps = make_steps(workload, device, options)
    first_call = {name: seconds(step, device) for name, step in steps.items()}
    # A step's time depends on the heap that the one before it leaves. So the two compiled ones
    # take turns by themselves, and each follows the other as often as it follows itself.
    times = interleaved(steps, device, max(2, rounds // 8))
    speedups = {name: speedup(times, name) for name in steps if name != OURS}
    times |= interleaved({name: steps[name] for name in (PEER, OURS)}, device, rounds)
    speedups[PEER] = speedup(times, PEER)
    results: dict[str, dict[str, float]] = {}
    for name, step in steps.items():
        median = statistics.median(times[name])
        results[name] = {"ms": median * 1e3, "saved_bytes": saved_bytes(step, workload)}
        if name in (PEER, OURS):
            results[name]["compile_s"] = first_call[name] - median

    # Inductor draws other dropout masks than eager does, so error is measured without dropout.
    without_dropout(workload)
    reference = steps["eager_fp32"]()
    for name, step in steps.items():
        results[name]["error"] = relative_error(step(), reference)
    return {"training": workload.model.training, "results": results, "speedup_over": speedups}
