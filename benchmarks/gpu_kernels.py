"""Time our attention beside SDPA's back ends, and our norms beside Inductor's and a plain copy."""

import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from amp_fx import triton_kernels
from benchmarks import gpu_timing
from benchmarks.common import OURS
from benchmarks.gpu_timing import Case

LOW, EPS = torch.bfloat16, 1e-5
ATTENTION_TARGET = 0.9  # of the best back end's speed
NORM_TARGET = 0.9  # of a copy's bandwidth
BACK_ENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def passes(
    function: Callable[..., Any], inputs: Sequence[Tensor]
) -> dict[str, Callable[[], object]]:
    outputs = function(*inputs)
    grads = [torch.randn_like(t) for t in (outputs if isinstance(outputs, tuple) else [outputs])]
    return {
        "forward": lambda: function(*inputs),
        "training": lambda: torch.autograd.grad(function(*inputs), inputs, grads),
    }


def attention(device: torch.device, width: int, length: int) -> dict[str, Any]:
    """Time causal attention on float32 inputs. The back ends' times include their casts."""
    shape = (32768 // length, 16, length, width) if device.type == "cuda" else (1, 1, 16, width)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for _ in range(3)]

    def sdpa(back_end: SDPBackend, *qkv: Tensor) -> Tensor:
        with sdpa_kernel(back_end):
            return F.scaled_dot_product_attention(*(t.to(LOW) for t in qkv), is_causal=True)

    ours = functools.partial(triton_kernels.attention, is_causal=True, compute_dtype=LOW)
    steps, unavailable = {OURS: passes(ours, inputs)}, {}
    for name, back_end in BACK_ENDS.items():
        try:
            steps[name] = passes(functools.partial(sdpa, back_end), inputs)
        except RuntimeError as error:  # this GPU or build lacks it
            unavailable[name] = str(error)

    report: dict[str, Any] = {"shape": shape, "unavailable": unavailable}
    flops = 2 * inputs[0].numel() * shape[2]  # two matmuls, over half of the scores
    for kind, factor in {"forward": 1.0, "training": 3.5}.items():
        times = gpu_timing.milliseconds({name: each[kind] for name, each in steps.items()}, device)
        ratio = min(ms for name, ms in times.items() if name != OURS) / times[OURS]
        report[kind] = {
            "tflops": {name: flops * factor / ms / 1e9 for name, ms in times.items()},
            "over_best_back_end": ratio,
            "meets_target": ratio >= ATTENTION_TARGET,
        }
    return report


def norm(device: torch.device, name: str, width: int) -> dict[str, Any]:
    """Time adding a 16-bit branch to a float32 residual, then normalizing and downcasting it."""
    on_gpu = device.type == "cuda"
    shape = ((1 << 27) // width if on_gpu else 2, width)
    x, residual = torch.randn(shape, device=device).to(LOW), torch.randn(shape, device=device)
    affine = torch.randn(2 if name == "layer_norm" else 1, width, device=device)
    inputs = [t.clone().requires_grad_() for t in (x, residual, *affine)]

    def ours(x: Tensor, residual: Tensor, *affine: Tensor) -> Any:
        return getattr(triton_kernels, name)(x, *affine, EPS, residual=residual, out_dtype=LOW)

    def stock(x: Tensor, residual: Tensor, *affine: Tensor) -> Any:
        total = x + residual
        return getattr(F, name)(total, [width], *affine, eps=EPS).to(LOW), total

    compiled = torch.compile(stock) if on_gpu else stock
    steps = {OURS: passes(ours, inputs), "inductor": passes(compiled, inputs)}
    spare = torch.empty_like(residual)
    report: dict[str, Any] = {"shape": shape}
    # The bytes of each element that must move. Forward: 2 + 4 in and out. Backward: 10 in, 6 out.
    for kind, size in {"forward": 12, "training": 28}.items():
        timed = {each: step[kind] for each, step in steps.items()}
        times = gpu_timing.milliseconds(timed | {"copy": lambda: spare.copy_(residual)}, device)
        rates = {n: x.numel() * (8 if n == "copy" else size) / ms / 1e6 for n, ms in times.items()}
        ratio = rates[OURS] / rates["copy"]
        report[kind] = {"gb_per_s": rates, "over_copy": ratio, "meets_target": ratio >= NORM_TARGET}
    return report


CASES = {
    "attention_64": Case(functools.partial(attention, width=64, length=2048), 4),
    "layer_norm_1024": Case(functools.partial(norm, name="layer_norm", width=1024), 8),
    "attention_128": Case(functools.partial(attention, width=128, length=4096), 6),
    "rms_norm_4096": Case(functools.partial(norm, name="rms_norm", width=4096), 8),
}

if __name__ == "__main__":
    sys.exit(gpu_timing.main(__doc__, CASES))
