"""The mask of dropout. Inductor's C++ draws its random numbers one at a time.

Ours are other numbers, so no timing chooses between the two.
"""

import math
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.autotune import OURS, Kernel, Verdict
from amp_fx.cpu_kernels.masks import dropout_mask
from amp_fx.passes.cpu.machine import Setup
from amp_fx.passes.cpu.operands import is_supported
from amp_fx.passes.graph import aten_graph as g
from amp_fx.passes.graph.aten_graph import CONVERT, aten, value

TARGETS = (aten.gt.Scalar,)
_BETWEEN = (CONVERT, aten.permute.default, aten.clone.default)
_MIN_ELEMENTS = 1 << 13  # below this, the call costs more than it saves


def match(node: fx.Node, setup: Setup) -> Kernel | None:
    """Replaces ``rand(size) > probability``, if nothing else reads the numbers."""
    probability, chain = node.args[1], [g.source(node)]
    while chain[0].target in _BETWEEN:
        chain.insert(0, g.source(chain[0]))
    if compat.qualified_name(chain[0].target) != "prims::inductor_random" or chain[0].kwargs:
        return None
    size, seed, distribution = tuple[Any, ...](chain[0].args)
    if distribution != "rand" or not (isinstance(probability, float) and 0 < probability < 1):
        return None
    if not is_supported(*chain) or any(len(each.users) > 1 for each in chain):
        return None
    is_small = math.prod(g.typical(value(node).shape)) < _MIN_ELEMENTS and not setup.forced
    if is_small or not setup.has_kernels:
        return None

    def install(_: str) -> None:
        kept = g.call(node, dropout_mask, size, seed, probability)
        for step in chain[1:]:
            if step.target is not CONVERT:
                assert callable(step.target)
                keywords: Any = step.kwargs
                kept = g.call(node, step.target, kept, *step.args[1:], **keywords)
        numbers = g.call(node, CONVERT, kept, torch.float32)
        g.replace(node, g.call(node, aten.gt.Scalar, numbers, 0.5))

    return Kernel("cpu_dropout_mask", install, Verdict(OURS, "it draws 32 numbers at a time"))
