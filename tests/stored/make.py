"""Writes the files of this folder. Run it with the release whose files must keep loading."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import amp_fx
from amp_fx.triton_kernels import flash, fp8  # noqa: F401  (they define their ops)

FOLDER = Path(__file__).parent
GPU = {"target": "cuda:sm_90"}
LOW_INPUTS = amp_fx.Policy().with_rule(op="linear", role="low_inputs")
OPTIONS = {
    "bf16": {"dtype": "bf16"},
    "fp16": {"dtype": "fp16", **GPU},
    "low_inputs": {"dtype": "fp16", "policy": LOW_INPUTS, **GPU},
    "fp8": {"dtype": "fp8", **GPU},
    "gpu_int8": {"dtype": "int8", **GPU},
    "cpu_int8": {"dtype": "int8"},
}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv1d(8, 8, 1), nn.Linear(32, 32)

    def forward(self, x, mask):
        y = self.conv(x)
        fused = F.scaled_dot_product_attention(y, y, y, mask)
        manual = (y @ y.transpose(-1, -2) / 8 + mask).softmax(-1) @ y
        return self.linear(fused + manual)


def graphs():
    """Graphs with their arguments and their float32 results."""
    model, found = Attention().requires_grad_(False), {}
    args = torch.randn(2, 8, 32), torch.full((8, 8), -1e9).triu(1)
    for name, options in OPTIONS.items():
        gm = amp_fx.rewrite(torch.fx.symbolic_trace(model), args, cost_model=False, **options)
        found[name] = gm, args, model(*args)

    def inner(gm, inputs):
        found["inner"] = gm, inputs, (model(*args),)
        return gm

    options = {"cost_model": False, "inner": inner, **OPTIONS["fp16"]}
    torch.compile(model, backend="amp_fx", options=options)(*args)
    return found


def models():
    def model(**options):
        layers = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 4))
        return amp_fx.compile(layers, inner="eager", cost_model=False, **options)

    return {
        "int8": model(dtype="int8", **GPU),
        "fp16": model(dtype=torch.float16, dynamic=True, cache_dtype="bf16", **GPU),
    }


def packed():
    """Calls with packed weights, as packages that hold no kernels make them, and their results."""
    ops, x, weight = torch.ops.amp_fx, torch.randn(20, 72), torch.randn(70, 72)
    image, filters = torch.randn(2, 8, 5, 5), weight.view(70, 3, 3, 8).movedim(-1, 1)
    int8 = (x, ops.cpu_int8_pack(weight), None, torch.float32, "none", 70)
    found = {"cpu_int8_matmul int8": (int8, x @ weight.T)}
    for dtype in (torch.bfloat16, torch.float32):
        b, geometry = ops.cpu_pack(weight.T, dtype), ([1, 1], [0, 0], [1, 1])
        call = (x.to(dtype), b, None, dtype, torch.float32, "none", 70)
        found[f"cpu_matmul {dtype}"] = call, x @ weight.T
        after = (None, None, None, "none", torch.float32)
        call = (image.to(dtype), b, [70, 8, 3, 3], *geometry, True, *after)
        found[f"cpu_convolution {dtype}"] = call, F.conv2d(image, filters)
    return found


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.save(graphs(), FOLDER / "graphs.pt")
    torch.save(models(), FOLDER / "models.pt")
    torch.save(packed(), FOLDER / "packed.pt")
    policy = amp_fx.Policy().with_rule(module="0", role="low", dtype="int8", reason="why")
    policy = policy.with_rule(op="linear", source="net.py:3", device="cpu", role="fp32")
    policy.save(FOLDER / "policy.toml")
    torch.save(policy, FOLDER / "policy.pt")
    schemas = (str(each) for each in torch._C._jit_get_all_schemas())
    ours = sorted(each for each in schemas if each.startswith("amp_fx::"))
    (FOLDER / "schemas.txt").write_text("\n".join(ours) + "\n")
