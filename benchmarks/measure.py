"""Measure one workload: its speed, its error, its saved activations and its compile time."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

import amp_fx
from amp_fx import autotune, timing
from amp_fx.backend import amp_fx as backend
from amp_fx.compat import cpu as compat_cpu
from amp_fx.compat import graph_passes
from amp_fx.observe.metrics import relative_l2
from amp_fx.passes import pipeline
from amp_fx.policy.hardware import Target
from benchmarks import openvino_runner
from benchmarks.common import OURS, PEER
from benchmarks.workloads import Workload

FP32_PEER = "fp32_inductor"
BF16_PEER = "bf16_weights_inductor"  # the whole model in 16 bits, which only inference can afford
OPENVINO = "openvino"
Step = Callable[[], list[torch.Tensor]]


def make_steps(
    workload: Workload, device: torch.device, options: Mapping[str, Any], peer: str = PEER
) -> dict[str, Step]:
    """Make a step for each set-up. A step returns the output or, in training, the gradients."""
    dtype = options.get("dtype") or Target.of(device).current_dtype()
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
        **({"eager_autocast": step(program, True)} if peer == PEER else {}),
        peer: step(torch.compile(program), peer == PEER),
        OURS: step(torch.compile(program, backend=backend, options=dict(options)), False),
    }


def in_16_bits(workload: Workload, dtype: torch.dtype) -> Step:
    """Cast a workload's weights and inputs to `dtype`, and compile it with plain Inductor."""
    workload.model.to(dtype)
    args = tree_map_only(
        torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, workload.args
    )
    program = torch.no_grad()(torch.compile(workload.program))
    return lambda: [program(*args)]


def with_freeze(workload: Workload, options: Mapping[str, Any]) -> Step:
    """Compile a workload's model in place with ``freeze=True``, and without Inductor's freezing."""
    amp_fx.compile(workload.model, freeze=True, **options)
    program = torch._inductor.config.patch(freezing=False)(torch.no_grad()(workload.program))
    return lambda: [program(*workload.args)]


def saved_bytes(step: Step, workload: Workload) -> int:
    """Count the bytes that a forward pass saves for backward, other than the model's own."""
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


@contextlib.contextmanager
def own_time() -> Iterator[dict[str, float]]:
    """Count the seconds that amp_fx spends in its passes, autotuning and building kernels."""
    spent, open_now = {"passes_s": 0.0, "timing_s": 0.0, "build_s": 0.0}, []

    def counted(function: Callable[..., Any], kind: str) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            open_now.append(kind)
            try:
                return function(*args, **kwargs)
            finally:
                elapsed = time.perf_counter() - start
                spent[open_now.pop()] += elapsed
                for outer in open_now[-1:]:
                    spent[outer] -= elapsed

        return run

    parts = [(pipeline, "run", "passes_s"), (graph_passes.GraphPasses, "__call__", "passes_s")]
    parts += [(autotune.benchmarking, "fastest", "timing_s"), (compat_cpu, "build", "build_s")]
    with contextlib.ExitStack() as stack:
        for owner, name, kind in parts:
            stack.enter_context(mock.patch.object(owner, name, counted(getattr(owner, name), kind)))
        yield spent


def measure(
    workload: Workload,
    device: torch.device,
    rounds: int,
    options: Mapping[str, Any],
    peer: str = PEER,
    openvino: bool = False,
    copy: Workload | None = None,
    frozen: Workload | None = None,
) -> dict[str, Any]:
    """Further copies of the workload run with 16-bit weights (`copy`) and as ours (`frozen`)."""
    steps = make_steps(workload, device, options, peer)
    if frozen is not None:
        steps[OURS] = with_freeze(frozen, options)
    if copy is not None:
        dtype = options.get("dtype") or Target.of(device).current_dtype()
        steps[BF16_PEER] = in_16_bits(copy, dtype)
    if openvino and not workload.model.training:
        steps[OPENVINO] = openvino_runner.make_step(workload)
    with own_time() as spent:
        first_call = {name: timing.wall_seconds(step, device) for name, step in steps.items()}
    # A step's time depends on the heap that the one before it leaves. So each rival is interleaved
    # with amp_fx alone, and each follows the other as often as it follows itself.
    times: dict[str, list[float]] = {}
    speedups = {}
    for rival in sorted(steps.keys() - {OURS}, key=lambda name: (name == peer, name)):
        count = max(2, rounds // 12) if rival.startswith("eager") else rounds
        times |= timing.wall_times({name: steps[name] for name in (rival, OURS)}, device, count)
        speedups[rival] = timing.speedup(times[OURS], over=times[rival])._asdict()
    results: dict[str, dict[str, float]] = {}
    for name, step in steps.items():
        median = statistics.median(times[name])
        results[name] = {"ms": median * 1e3}
        results[name]["saved_bytes"] = saved_bytes(step, workload) if workload.model.training else 0
        if name in (peer, OURS):
            results[name]["compile_s"] = first_call[name] - median
    results[OURS] |= spent

    # Inductor draws other dropout masks than eager does, so error is measured without dropout.
    without_dropout(workload)
    reference = steps["eager_fp32"]()
    for name, step in steps.items():
        results[name]["error"] = relative_l2(step(), reference)
    return {"training": workload.model.training, "results": results, "speedup_over": speedups}
