"""Put odd sizes through the 8-bit layers on the stub card, where PyTorch's CUDA checks fire."""

import itertools
import json
import sys

from tests.gpuless import stub_card

# isort: split
import torch
from torch import nn

from amp_fx.backend import amp_fx

OPS = {"fp8": torch.ops.amp_fx.fp8_linear, "int8": torch.ops.amp_fx.gpu_int8_linear}
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def eagerly(name):
    for rows, dtype, is_turned in itertools.product((1, 17, 32), DTYPES, (False, True)):
        x, weight, bias = (torch.empty(s, requires_grad=True) for s in ((rows, 48), (48, 48), 48))
        weights = [weight.T if is_turned else weight, weight[:16]]
        results = OPS[name](x, weights, [bias, None], dtype, "")
        torch.autograd.grad(results, (x, weight, bias), [*map(torch.empty_like, results)])


def compiled(name):
    """The launches of training at a dynamic size, and of inference with one row."""
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))
    run = torch.compile(model, backend=amp_fx, options={"dtype": name, "cost_model": False})
    x = torch.empty(21, 64, requires_grad=True)
    torch._dynamo.mark_dynamic(x, 0)
    training = stub_card.measure(lambda: run(x).backward(torch.empty(21, 64)))
    with torch.no_grad():
        decoding = stub_card.measure(lambda: run(torch.empty(1, 64)))
    return {"training": training.launches, "decoding": decoding.launches}


if __name__ == "__main__":
    torch.set_default_device("cuda")
    eagerly(sys.argv[1])
    print(json.dumps(compiled(sys.argv[1])))
