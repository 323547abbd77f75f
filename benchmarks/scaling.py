"""How amp_fx scales: the passes with the size of the graph, and CPU attention with its length."""

import resource
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from amp_fx.cpu_kernels import library
from amp_fx.cpu_kernels.attention import HEADS_INSIDE, attention
from amp_fx.options import Options
from amp_fx.passes import pipeline
from amp_fx.passes.graph import examples

Block = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]  # of x, scores and a mask


def _stream(x: Tensor, scores: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    return x + F.gelu(F.layer_norm(x, (64,)) @ scores), scores


def _masked(x: Tensor, scores: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    return x + (x @ x.mT / 8 + scores).masked_fill(mask, -torch.inf).softmax(-1) @ x, scores


def _residual_scores(x: Tensor, scores: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    scores = scores + x @ x.mT / 8
    return scores.softmax(-1) @ x, scores


def _returned_weights(x: Tensor, scores: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    weights = (x @ x.mT).softmax(-1)
    return weights @ x, scores + weights


SHAPES: dict[str, Block] = {
    "residual stream": _stream,
    "masked attention": _masked,
    "residual scores": _residual_scores,
    "chained softmaxes": lambda x, scores, mask: (x.softmax(-1) @ scores, scores),
    "returned weights": _returned_weights,
    "chain of views": lambda x, scores, mask: (x[:, :, 0:].mT, scores),
    "writes in place": lambda x, scores, mask: (x.add_(x.relu() @ scores), scores),
}


def planner_of(shape: str, blocks: int) -> Callable[[], int]:
    """A function that rewrites so many blocks as for Inductor on a GPU, and counts their nodes."""

    def program(x: Tensor, scores: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        x = x @ scores
        for _ in range(blocks):
            x, scores = SHAPES[shape](x, scores, mask)
        return x, scores

    gm, (x, scores) = fx.symbolic_trace(program), torch.empty(2, 2, 4, 64, 64)
    examples.ensure(gm, (x, scores, torch.ones(64, 64).bool()))  # as Dynamo's graph has them
    options, nodes = (
        Options.parse({"target": "cuda:sm_90", "cost_model": False}),
        len(gm.graph.nodes),
    )

    def plan() -> int:
        pipeline.run(gm, options)
        return nodes

    return plan


def passes() -> None:
    for shape in SHAPES:
        planner_of(shape, 2)()
        for blocks in (100, 400, 1600):
            plan, start = planner_of(shape, blocks), time.process_time()
            nodes, seconds = plan(), time.process_time() - start
            each = seconds / nodes * 1e6
            print(f"{shape:18}{nodes:6} nodes: {seconds:5.1f} s, {each:5.0f} us a node", flush=True)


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
