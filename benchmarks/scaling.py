"""How amp_fx scales: the passes with the size of the graph, and CPU attention with its length."""

import resource
import time

import torch
import torch.nn.functional as F
from torch import fx, nn

import amp_fx
from amp_fx.cpu_kernels import library
from amp_fx.cpu_kernels.attention import HEADS_INSIDE, attention
from amp_fx.passes.graph import examples


class Deep(nn.Module):
    """Five nodes a block, weights included."""

    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.empty(256, 256, device="meta") for _ in range(blocks))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for weight in self.weights:
            x = x + F.gelu(F.linear(F.layer_norm(x, (256,)), weight))
        return x


def passes() -> None:
    for nodes in (2_000, 6_000, 20_000):
        gm, x = fx.symbolic_trace(Deep(nodes // 5).to_empty(device="cpu")), torch.empty(512, 256)
        examples.ensure(gm, (x,))  # as Dynamo's graph has them
        start = time.process_time()
        amp_fx.rewrite(gm, (x,))
        seconds = time.process_time() - start
        print(f"passes, {nodes:6} nodes: {seconds:5.1f} s, {seconds / nodes * 1e6:.0f} us a node")


def attention_memory() -> None:
    """The peak only ever rises, so the lengths do too."""
    before = None
    for length in (64, 2048, 4096, 8192):
        q, k, v = (torch.randn(1, 12, length, 64, dtype=torch.bfloat16) for _ in range(3))
        leaves = [t.requires_grad_() for t in (q, k, v)]
        out, _ = attention(*leaves, None, torch.tensor(0), 0.1, True, None, HEADS_INSIDE)
        torch.autograd.grad(out, leaves, out)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        if before is not None:
            print(f"attention and its backward, 12 x {length} x 64: {peak - before:.0f} MB at peak")
        before = before or peak
        del q, k, v, leaves, out


if __name__ == "__main__":
    if library.available():
        attention_memory()
    passes()
