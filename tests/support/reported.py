"""Small models for the tests of reports."""

import torch
from torch import nn

import amp_fx


def explain(model, *args, kwargs=None, **options):
    """Lowered on any machine, and not repaired by the first call's check."""
    return amp_fx.explain(model, args, kwargs, **({"cost_model": False, "check": False} | options))


def linears(report):
    return {node.module: node for node in report.nodes if node.op == "linear"}


class Block(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.up, self.down, self.breaks = nn.Linear(8, 16), nn.Linear(16, 8), breaks

    def forward(self, x):
        hidden = self.up(x).relu()
        if self.breaks:
            torch._dynamo.graph_break()
        return x + self.down(hidden)


class Stack(nn.Module):
    """For each row of the input, a block does 512 FLOPs and the head 64."""

    def __init__(self, depth=3, breaks=False):
        super().__init__()
        self.blocks = nn.ModuleList(Block(breaks) for _ in range(depth))
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x).softmax(-1)


class Recurrent(nn.Module):
    """For each token, the LSTM does 1,024 FLOPs and the block 512."""

    def __init__(self):
        super().__init__()
        self.lstm, self.block = nn.LSTM(8, 8), Block(breaks=False)

    def forward(self, x):
        return self.block(self.lstm(x)[0])


def overflowing(breaks=False):
    """In float16, the result of blocks.1.down is the first to be infinite."""
    model = Stack(breaks=breaks)
    with torch.no_grad():
        model.blocks[1].up.weight.mul_(1e3)
        model.blocks[1].down.weight.mul_(1e4)
    return model
