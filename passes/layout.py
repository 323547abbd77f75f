"""Keep strides as they were traced.

A cast turns an expanded or stepped tensor into a dense one. An op may then lay its result out in
another order, and a later ``.view`` would fail.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes import examples
from amp_fx.passes.context import Context
from amp_fx.passes.identify import Step
from amp_fx.policy import ops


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


def may_change(step: Step, recast: Sequence[fx.Node], context: Context) -> bool:
    """Whether a node's result could get other strides once the `recast` inputs are cast."""
    if step.in_place or step.dtype is None or step.device is None:
        return False
    if step.op in ops.ATTENTION and not context.runs_on_cpu(step.device):
        return True  # each dtype has its own choice of kernels, and they differ in layout
    if recast and step.op in ops.CONVOLUTION and step.results[0].dim() == 5:
        return True  # not every 3-d kernel keeps channels last
    loose = [
        t for t in map(examples.value_of, recast) if compat.is_plain(t) and dense_order(t) is None
    ]
    if step.op in ops.PROMOTING:  # pointwise ops follow the order of strides, which a cast keeps
        return any(compat.known_equal(stride, 0) for t in loose for stride in t.stride())
    return bool(loose)


def needs_folding(step: Step, context: Context) -> bool:
    """Whether a linear layer's input must be made contiguous, to be one matrix with many rows.

    PyTorch makes that copy itself if the weight requires grad. Under no_grad a cast of the weight
    does not, and it is then copied once for each batch entry of a far slower bmm.
    """
    weight = step.argument(1, "weight" if step.op == "linear" else "other")
    if step.op not in ("linear", "matmul") or step.first is None or not step.node.args:
        return False
    rows, matrix = examples.value_of(step.first), examples.value_of(weight)
    if not compat.is_plain(rows) or matrix.dim() != 2:
        return False
    if context.options.policy.mimics_autocast and not matrix.requires_grad:
        return False  # autocast runs the bmm, whose bits may differ
    outer = list(range(rows.dim() - 1))
    if examples.OURS not in step.node.meta:  # in a symbolic_trace graph, a size of 1 may yet grow
        outer = [dim for dim in outer if not compat.known_equal(rows.shape[dim], 1)]
    return not all(
        compat.known_equal(rows.stride(a), rows.stride(b) * rows.shape[b])
        for a, b in itertools.pairwise(outer)
    )


def only_merges_heads(result: fx.Node, op_of: Callable[[fx.Node], str | None]) -> bool:
    """Whether the program only puts attention's heads side by side, so that no stride can show."""

    def readers(node: fx.Node) -> list[fx.Node]:
        return [user for user in node.users if op_of(user) != "_assert_tensor_metadata"]

    def order(node: fx.Node) -> list[int] | None:
        return dense_order(examples.value_of(node))

    users = readers(result)
    if len(users) != 1 or op_of(users[0]) not in ("transpose", "permute"):
        return False
    return (order(result), order(users[0])) == ([0, 1, 2, 3], [0, 2, 1, 3]) and all(
        op_of(user) in ("contiguous", "reshape", "flatten")
        and order(user) == list(range(examples.value_of(user).dim()))
        for user in readers(users[0])
    )


def restore(value: fx.Proxy, traced: torch.Tensor) -> fx.Proxy:
    """Lay `value` out as `traced` is. Nothing is copied if it already is."""
    order = dense_order(traced)
    if order is None:
        return value
    if order == sorted(order):
        return value.contiguous()
    return value.permute(order).contiguous().permute([order.index(d) for d in range(len(order))])
