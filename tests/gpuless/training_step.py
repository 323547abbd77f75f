"""Run training steps of a small model as H100 code, and print what happened as JSON."""

import json
import sys

import torch
import torch.nn.functional as F
from torch import nn

from tests.gpuless import fake_h100, interpreter
from tests.support import error

WIDTH = 64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.first = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))

    def forward(self, x):
        x = x + self.first(x)
        normal = self.norm(x)
        return x + self.down(F.silu(self.gate(normal)) * self.up(normal))


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.carry = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        states = [self.read(x[:, 0]).tanh()]
        for t in range(1, x.size(1)):
            states.append((self.read(x[:, t]) + self.carry(states[-1])).tanh())
        return torch.stack(states, 1)


def describe(kernel):
    """Inductor names a kernel after its origin nodes, not its work, so read its body."""
    pointers = {k: v for k, v in kernel.triton_meta["signature"].items() if v.startswith("*")}
    return {
        "body": kernel.fn.src,
        "reads": [kind for name, kind in pointers.items() if name.startswith("in_ptr")],
        "writes": [kind for name, kind in pointers.items() if "out_ptr" in name],
    }


def step(model, x, probe, options):
    fake_h100.graphs.clear()
    interpreter.launches.clear()
    options = {"target": "cuda:sm_90", "cost_model": False, "check": False, **options}
    got, want = torch.compile(model, backend="amp_fx", options=options, fullgraph=True)(x), model(x)
    grads = [torch.autograd.grad(out, list(model.parameters()), probe) for out in (got, want)]
    forward, backward = fake_h100.graphs
    gradients = dict(zip(dict(model.named_parameters()), grads[0], strict=True))
    return {
        "devices": sorted({kernel.device_props.type for kernel in fake_h100.kernels}),
        "forward": [describe(kernel) for kernel in forward.kernels.values()],
        "launches": forward.launches + backward.launches,
        "cast_only": forward.cast_only_launches + backward.cast_only_launches,
        "interpreted": list(interpreter.launches),
        "unrounded": [n for n, g in gradients.items() if not torch.equal(g, rounded(g, options))],
        "output_error": error(got, want),
        "gradient_error": max(map(error, *grads)),
    }


def rounded(gradient, options):
    return gradient.to(torch.bfloat16 if options["dtype"] == "bf16" else torch.float16).float()


def convolutions():
    layers = [nn.Conv2d(8, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    layers += [nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.GroupNorm(4, 16), nn.SiLU()]
    return nn.Sequential(*layers, nn.Conv2d(16, 8, 3, padding=1))


MODELS = {
    "block": (Block, (20, WIDTH)),
    "gated": (Gated, (20, WIDTH)),
    "recurrence": (Recurrence, (12, WIDTH)),
    "convolutions": (convolutions, (8, 6, 6)),
}


def main(name, *settings):
    interpreter.install()
    fake_h100.install()
    torch.manual_seed(0)
    build, shape = MODELS[name]
    model = build()
    x, probe = torch.randn(2, 2, *shape)
    print(json.dumps([step(model, x, probe, json.loads(options)) for options in settings]))


if __name__ == "__main__":
    main(*sys.argv[1:])
