"""Whether an attention mask can be so large that adding a score to it changes nothing."""

import math

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.graph import examples, nodes
from amp_fx.policy import ops

SWALLOWS = 1e8  # in float32, adding a score to a bias of this size changes nothing
SHIFTED_KEY = "amp_fx_shifted"  # on a mask whose rows have their maximum at zero
_SMALL = 1e3
_KEEP_THE_SIZE = ops.ANY_VIEW | ops.CAST | {"index", "embedding", "clone", "cat", "repeat"}
_KEEP_THE_SIZE |= {"add", "sub", "masked_fill", "where", "triu", "tril", "full", "full_like"}
_BOUNDED = ("zeros", "zeros_like", "new_zeros", "sigmoid", "tanh")


def may_swallow(mask: fx.Node) -> bool:
    """False for a mask that is put together from learned weights, small constants and -inf."""
    pending, seen = [mask], set()
    while pending:
        node = pending.pop()
        value = examples.value_of(node)
        is_learned = isinstance(value, torch.nn.Parameter) and value.requires_grad
        if node in seen or node.meta.get(SHIFTED_KEY) or is_learned:
            continue
        seen.add(node)
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            if not isinstance(value, torch.Tensor) or value.dtype != torch.bool:
                return True
            continue
        info = nodes.of(node)
        if compat.was_written(value) and not _has_one_reader(info):
            return True
        if info.op in _BOUNDED:
            continue
        numbers = [n for n in info.constants() if isinstance(n, int | float | torch.SymFloat)]
        moves = info.op in ops.ANY_VIEW or info.op in ("index", "embedding", "repeat")
        is_small = moves or all(
            isinstance(n, int | float) and (abs(n) <= _SMALL or n == -math.inf) for n in numbers
        )
        if info.op not in _KEEP_THE_SIZE or not is_small:
            return True
        pending += info.floats if moves else node.all_input_nodes
    return False


def _has_one_reader(info: nodes.NodeInfo) -> bool:
    """As in ``zeros(...).masked_fill_(...)``, where no write can come by another way."""
    return len(info.node.users) == 1 and info.node.op != "placeholder"
