"""Run one training step of a transformer block as H100 code, and print what happened as JSON."""

import json
import re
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


def describe(kernel):
    """Inductor names a kernel after its origin nodes, not its work, so read its body."""
    pointers = {k: v for k, v in kernel.triton_meta["signature"].items() if v.startswith("*")}
    return {
        "body": kernel.fn.src,
        "reads": [kind for name, kind in pointers.items() if name.startswith("in_ptr")],
        "writes": [kind for name, kind in pointers.items() if "out_ptr" in name],
        "elements": int(re.search(r"xnumel = (\d+)", kernel.fn.src)[1]),
    }


def main(dtype, length):
    interpreter.install()
    fake_h100.install()
    torch.manual_seed(0)
    block, (x, probe) = Block(), torch.randn(2, 2, length, WIDTH)
    options = {"target": "cuda:sm_90", "dtype": dtype, "inner": fake_h100.backend}
    got = torch.compile(block, backend="amp_fx", options=options, fullgraph=True)(x)
    forward, want = list(fake_h100.kernels), block(x)
    grads = [torch.autograd.grad(out, list(block.parameters()), probe) for out in (got, want)]
    report = {
        "devices": sorted({kernel.device_props.type for kernel in fake_h100.kernels}),
        "forward": [describe(kernel) for kernel in forward],
        "launches": len(interpreter.launches),
        "output_error": error(got, want),
        "gradient_error": max(map(error, *grads)),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
