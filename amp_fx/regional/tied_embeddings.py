"""Keep the merge of a tied embedding's two gradients, where a cut separates it from the head.

`passes/cpu/tied_weights.py` does that within one graph. Here the lookup runs before all pieces, as
an autograd function that also hands the table on, and so receives the head's gradient.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from amp_fx import compat
from amp_fx.compat import pieces as compat_pieces
from amp_fx.passes.graph import aliasing, examples, nodes, walks
from amp_fx.policy import ops


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, padding: int | None) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(ids)
        ctx.padding = padding
        return table.detach(), F.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, of_table: Tensor, of_rows: Tensor) -> tuple[Tensor, None, None]:
        # The rows of a repeated token are summed first, as autograd sums them.
        tokens, places = ctx.saved_tensors[0].flatten().unique(return_inverse=True)
        sums = of_rows.new_zeros(len(tokens), of_rows.shape[-1], dtype=torch.float32)
        sums.index_add_(0, places, of_rows.flatten(0, -2).float())
        if ctx.padding is not None:
            sums[tokens == ctx.padding % len(of_table)] = 0
        return of_table.index_add_(0, tokens, sums.to(of_table.dtype)), None, None


@dataclasses.dataclass(frozen=True)
class Lifted:
    """A graph that takes the looked-up rows as its last input."""

    gm: fx.GraphModule
    inputs: list[Any]
    table: int  # the positions of these two among the inputs
    ids: int
    padding: int | None

    def wrap(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        table, ids, padding = self.table, self.ids, self.padding

        def look_up_first(*args: Any) -> Any:
            given = [*args]
            given[table], rows = _Lookup.apply(args[table], args[ids], padding)
            return compiled(*given, rows)

        return look_up_first


def lift(gm: fx.GraphModule, inputs: Sequence[Any]) -> Lifted | None:
    """Return a copy of `gm` without the lookup, if it trains a tied embedding on a CPU."""
    lookups = gm.graph.find_nodes(op="call_function", target=F.embedding)
    if (node := next(filter(_is_tied, lookups), None)) is None:
        return None
    given = gm.graph.find_nodes(op="placeholder")
    clone, rows = compat.clone_graph_module(gm), examples.tensor(node)
    (lookup,) = (each for each in clone.graph.nodes if each.name == node.name)
    with clone.graph.inserting_after(clone.graph.find_nodes(op="placeholder")[-1]):
        lookup.replace_all_uses_with(new := clone.graph.placeholder("embedded"))
    clone.graph.erase_node(lookup)
    new.meta[examples.DYNAMO] = rows
    example = compat_pieces.fake_like(rows, compat.current_fake_mode())
    places = given.index(node.args[1]), given.index(_ids_of(node))
    return Lifted(clone, [*inputs, example], *places, nodes.argument(node, 2, "padding_idx"))


def _is_tied(node: fx.Node) -> bool:
    rows, options = examples.tensor(node), node.args[3:]
    if len(node.args) != 7 or options[0] is not None or any(options[2:]):
        return False  # it has max_norm, scale_grad_by_freq or sparse
    table: Any = node.args[1]
    if not (rows is not None and rows.requires_grad and rows.is_cpu and rows.ndim > 1):
        return False
    others = [user for user in table.users if user is not node]
    return (
        _ids_of(node).op == table.op == "placeholder"
        and len(others) == 1
        and _makes_a_new_gradient(others[0])
        and rows.dtype == examples.tensor(table).dtype
        and not any(compat.was_written(examples.tensor(n)) for n in (table, _ids_of(node)))
        and not aliasing.may_be_written(node)
    )


def _ids_of(node: fx.Node) -> fx.Node:
    """The indices of a lookup, before any view that leaves their shape as it is."""

    def changes_nothing(each: fx.Node) -> bool:
        if nodes.of(each).op not in ("view", "reshape", "contiguous"):
            return False
        before, after = examples.tensor(each.args[0]), examples.tensor(each)
        return before.dtype == after.dtype and compat.same_shape(before.shape, after.shape)

    return walks.back(nodes.first_input(node), changes_nothing)[-1]


def _makes_a_new_gradient(user: fx.Node) -> bool:
    """Whether the table goes to a matmul, whose gradient nothing else holds, and may be written."""
    info = nodes.of(user)
    if info.op in ops.CAST | ops.VIEW:
        return all(map(_makes_a_new_gradient, user.users))
    is_chunked_loss = "linear_cross_entropy" in (info.op or "")
    return info.op in ("linear", "matmul", "mm") or is_chunked_loss
