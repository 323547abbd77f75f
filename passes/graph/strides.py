"""The order of a tensor in memory: reading it, and putting it back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.graph import examples, nodes


def dense_order(tensor: torch.Tensor) -> list[int] | None:
    """The dimensions from outermost to innermost, or None unless the tensor is surely dense."""
    if not compat.is_plain(tensor):
        return None
    natural = list(range(tensor.dim()))
    hints = [compat.size_hint(stride) or 0 for stride in tensor.stride()]
    for order in (natural, sorted(natural, key=lambda dim: -hints[dim])):
        expected: Any = 1
        for dim in reversed(order):
            size = tensor.shape[dim]
            if not (
                compat.known_equal(size, 1) or compat.known_equal(tensor.stride(dim), expected)
            ):
                break
            expected = expected * size
        else:
            return order
    return None


def only_merges_heads(result: fx.Node, op_of: Callable[[fx.Node], str | None]) -> bool:
    """Whether the program only puts attention's heads side by side, so that no stride can show."""

    def order(node: fx.Node) -> list[int] | None:
        return dense_order(examples.value_of(node))

    users = nodes.readers(result)
    if len(users) != 1 or op_of(users[0]) not in ("transpose", "permute"):
        return False
    merges = nodes.readers(users[0])  # each is a copy. As views, two would share memory.
    return (
        (order(result), order(users[0])) == ([0, 1, 2, 3], [0, 2, 1, 3])
        and len(merges) == 1
        and op_of(merges[0]) in ("contiguous", "reshape", "flatten")
        and order(merges[0]) == list(range(examples.value_of(merges[0]).dim()))
    )


def restore(value: fx.Proxy, traced: torch.Tensor) -> fx.Proxy:
    """Lay `value` out as `traced` is. Nothing is copied if it already is."""
    order = dense_order(traced)
    return value if order is None else in_order(value, order)


def in_order(value: fx.Proxy, order: list[int]) -> fx.Proxy:
    """Make `value` dense, with its dimensions in `order` from outermost to innermost."""
    if order == sorted(order):
        return value.contiguous()
    return value.permute(order).contiguous().permute([order.index(d) for d in range(len(order))])
