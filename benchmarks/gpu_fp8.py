"""Time a training step of a decoder layer of Llama-8B's size in fp8, beside bf16 and two peers."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from amp_fx.backend import amp_fx
from amp_fx.compat import gpu
from benchmarks import gpu_timing
from benchmarks.common import PEER, missing, sharing_weights

TARGET = 1.4  # times the peer's speed
LLAMA_8B = {"width": 4096, "hidden": 14336, "heads": 32, "groups": 8}
TOKENS = (4, 2048)
Program = tuple[nn.Module, Callable[[Tensor], Tensor]]


class Layer(nn.Module):
    """A decoder layer. It returns a scalar, so that no large float32 result leaves the graph."""

    def __init__(self, width: int, hidden: int, heads: int, groups: int, length: int) -> None:
        super().__init__()
        self.size = size = width // heads
        linear = functools.partial(nn.Linear, bias=False)
        self.norms = nn.ModuleList(nn.RMSNorm(width, 1e-5) for _ in range(2))
        self.qkv = nn.ModuleList(linear(width, size * n) for n in (heads, groups, groups))
        self.out, self.down = linear(width, width), linear(hidden, width)
        self.gate, self.up = linear(width, hidden), linear(width, hidden)
        angles = torch.arange(length)[:, None] * 5e5 ** -torch.linspace(0, 1, size // 2).repeat(2)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def rotated(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * self.cos + torch.cat([-second, first], -1) * self.sin

    def forward(self, x: Tensor) -> Tensor:
        normal = self.norms[0](x)
        q, k, v = (each(normal).unflatten(-1, (-1, self.size)).transpose(1, 2) for each in self.qkv)
        heads = F.scaled_dot_product_attention(
            self.rotated(q), self.rotated(k), v, is_causal=True, enable_gqa=True
        )
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        normal = self.norms[1](x)
        return (x + self.down(F.silu(self.gate(normal)) * self.up(normal))).square().mean()


def _scaled_matmul(a: Tensor, b: Tensor, is_forward: bool = False) -> Tensor:
    """Compute ``a @ b.T`` with ``torch._scaled_mm``, after quantizing both row by row."""
    scales = [t.abs().amax(1, keepdim=True).float().clamp_min(1e-30) / 448 for t in (a, b)]
    a, b = (
        (t / s).to(torch.float8_e4m3fn).contiguous() for t, s in zip((a, b), scales, strict=True)
    )
    return gpu.scaled_mm(a, b.T, scales[0], scales[1].T, None, torch.bfloat16, is_forward)


class _PlainMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _scaled_matmul(x, weight, is_forward=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return _scaled_matmul(gradient, weight.T), _scaled_matmul(gradient.T, x.T)


class _PlainLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return _PlainMatmul.apply(x.flatten(0, -2), self.weight).unflatten(0, x.shape[:-1])


def with_scaled_mm(layer: nn.Module) -> nn.Module:
    for module in layer.modules():
        if type(module) is nn.Linear:
            module.__class__ = _PlainLinear
    return layer


def with_torchao(layer: nn.Module) -> nn.Module:
    from torchao import float8

    config = float8.Float8LinearConfig.from_recipe_name("rowwise")
    return float8.convert_to_float8_training(layer, config=config)


def peer(layer: nn.Module, device: str, backend: str = "inductor") -> Program:
    return layer, torch.autocast(device, torch.bfloat16)(torch.compile(layer, backend=backend))


def ours(layer: nn.Module, **options: Any) -> Program:
    return layer, torch.compile(layer, backend=amp_fx, options={"dtype": "fp8"} | options)


def measure(device: torch.device) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    if on_gpu and not gpu_timing.has_fp8():
        return {"status": "skipped, because this GPU has no fp8 path"}
    sizes = LLAMA_8B if on_gpu else {"width": 32, "hidden": 48, "heads": 2, "groups": 1}
    batch, length = TOKENS if on_gpu else (1, 16)
    with device:
        layer = Layer(**sizes, length=length)
        x = torch.randn(batch, length, sizes["width"], requires_grad=True)
    inner = "inductor" if on_gpu else "eager"
    emulated = {"target": "cuda:sm_90", "cost_model": False, "kernels": "triton", "inner": inner}
    options = {} if on_gpu else emulated
    programs = {
        PEER: peer(layer, device.type, inner),
        "amp_fx": ours(layer, **options),
        "amp_fx_inductor": ours(layer, **options | {"kernels": "inductor"}),
        "scaled_mm": peer(with_scaled_mm(sharing_weights(layer)), device.type, inner),
    }
    if on_gpu and not missing(["torchao"]):
        programs["torchao"] = peer(with_torchao(sharing_weights(layer)), device.type, inner)

    def gradients(model: nn.Module, run: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(run(x), [x, *model.parameters()])

    steps = {n: functools.partial(gradients, *program) for n, program in programs.items()}
    return gpu_timing.compare(steps, lambda: gradients(layer, layer), device, {"amp_fx": TARGET})


CASES = {"layer": gpu_timing.Case(measure, 14)}

if __name__ == "__main__":
    sys.exit(gpu_timing.main(__doc__, CASES))
