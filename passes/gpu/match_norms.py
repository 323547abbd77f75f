"""Find layer norm and RMS norm, with the residual add before them and the casts after them."""

from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.gpu.reading import LAYER_NORM, RMS_NORM, Match, Reader
from amp_fx.passes.graph import nodes, strides
from amp_fx.passes.graph.examples import is_float, is_number, tensor
from amp_fx.passes.graph.nodes import first_input
from amp_fx.policy import formats, ops

_MAX_READERS = 4  # of one 16-bit output, whose gradients are then summed in 16 bits


def match(node: fx.Node, reader: Reader) -> Match | None:
    """The norm that ends at `node`, if any does."""
    op = reader.op(node)
    found = _fused(node, reader) if op in (LAYER_NORM, RMS_NORM) else _manual_rms_norm(node, reader)
    if found is not None:
        for name in ("x", "weight", "bias"):
            found.arguments[name] = reader.past_upcasts(found.arguments[name], found.absorbed)
        _take_casts(found, reader)
        _take_residual(found, reader)
    return found


def _arguments(x: Any, weight: Any, bias: Any, dims: int, eps: Any) -> dict[str, Any]:
    affine = {"weight": weight, "bias": bias}
    return {"x": x, "residual": None, **affine, "dims": dims, "eps": eps, "out_dtype": None}


def _fused(node: fx.Node, reader: Reader) -> Match | None:
    op, x = str(reader.op(node)), first_input(node)
    shape, weight = nodes.argument(node, 1, "normalized_shape"), nodes.argument(node, 2, "weight")
    if tensor(x) is None or not isinstance(shape, list | tuple):
        return None
    if op == LAYER_NORM:
        bias, eps = nodes.argument(node, 3, "bias"), nodes.argument(node, 4, "eps", 1e-5)
    else:
        bias, eps = None, nodes.argument(node, 3, "eps")
        eps = torch.finfo(torch.float32).eps if eps is None else eps
    return Match(op, _arguments(x, weight, bias, len(shape), eps), [node], [node], node, [])


def _manual_rms_norm(last: fx.Node, reader: Reader) -> Match | None:
    """``x * rsqrt(mean(x ** 2) + eps)``, or ``x / sqrt(...)``, with casts anywhere in between."""
    op, inside, absorbed = reader.op(last), [last], list[fx.Node]()
    for x, factor in either_way(last, reader, ("mul", "div")):
        root = reader.past_casts(factor, inside)
        if reader.op(root) == ("rsqrt" if op == "mul" else "sqrt"):
            x = reader.past_upcasts(x, absorbed)
            break
        del inside[1:]
    else:
        return None
    padded = reader.past_casts(first_input(root), inside)
    pairs = [(a, b) for a, b in either_way(padded, reader, ("add",)) if is_number(b)]
    if not pairs or not is_float(x) or tensor(x).dim() == 0:
        return None
    mean, eps = reader.past_casts(pairs[0][0], inside), pairs[0][1]
    if reader.op(mean) != "mean" or nodes.argument(mean, 2, "keepdim") is not True:
        return None
    dim = nodes.argument(mean, 1, "dim")
    if (list(dim) if isinstance(dim, list | tuple) else [dim]) not in ([-1], [tensor(x).dim() - 1]):
        return None
    square = reader.past_casts(first_input(mean), inside)
    squared = [reader.past_upcasts(each, absorbed) for each in _squared(square, reader)]
    if set(squared) != {x}:
        return None
    inside += [root, padded, mean, square]
    found = Match(RMS_NORM, _arguments(x, None, None, 1, eps), [mean], inside, last, absorbed)
    if any(node in reader.infos and reader.infos[node].in_place for node in (last, square)):
        found.refusal = "it writes its input in place"
    _take_weight(found, reader)
    return found


def either_way(node: Any, reader: Reader, names: tuple[str, ...]) -> list[tuple[Any, Any]]:
    """The operands of a plain binary op, in each order that gives the same result."""
    if reader.op(node) not in names or len(node.args) != 2 or node.kwargs:
        return []
    a, b = node.args
    return [(a, b)] if reader.op(node) == "div" else [(a, b), (b, a)]


def _squared(node: Any, reader: Reader) -> list[Any]:
    op = reader.op(node)
    if op == "square" or (op == "pow" and nodes.argument(node, 1, "exponent") == 2):
        return [first_input(node)]
    return [a for a, _ in either_way(node, reader, ("mul",))]


def _take_weight(found: Match, reader: Reader) -> None:
    node, passed = found.result, []
    while len(users := nodes.readers(node)) == 1 and reader.is_cast(users[0]):
        node = users[0]
        passed.append(node)
    if len(users) != 1 or users[0] not in reader.infos or reader.infos[users[0]].in_place:
        return
    width = tensor(found.arguments["x"]).shape[-1]
    for unit, weight in either_way(users[0], reader, ("mul",)):
        is_row = is_float(weight) and weight is not node and tensor(weight).dim() == 1
        if unit is node and is_row and compat.known_equal(tensor(weight).shape[0], width):
            found.arguments["weight"], found.result = weight, users[0]
            found.inside += [*passed, *users]


def _take_casts(found: Match, reader: Reader) -> None:
    """Fuse the casts if every user downcasts the result, or a whole view of it."""
    chain = [found.result]
    while len(users := nodes.readers(chain[-1])) == 1 and _is_whole_view(users[0], reader):
        chain += users
    wanted = {tensor(user).dtype if reader.is_cast(user) else None for user in users}
    found.arguments["out_dtype"] = tensor(chain[0]).dtype
    if len(wanted) != 1 or not wanted <= set(formats.HALF):
        return
    # The program's own casts are separate tensors, which it may return or write to.
    shareable = len(users) <= _MAX_READERS and reader.infos.keys().isdisjoint(users)
    alone = len(users) == 1 and reader.can_bypass(users[0])
    is_free = all(map(reader.can_bypass, chain)) and reader.is_undisturbed([*chain, *users])
    if (shareable or alone) and is_free:
        found.arguments["out_dtype"] = wanted.pop()
        found.views, found.casts = chain[1:], users


def _is_whole_view(node: fx.Node, reader: Reader) -> bool:
    if reader.op(node) not in ops.ANY_VIEW - {"detach"} or not is_float(node):
        return False
    view, base = tensor(node), tensor(first_input(node))
    is_dense = strides.dense_order(view) is not None
    return is_dense and view.dtype == base.dtype and compat.known_equal(view.numel(), base.numel())


def _take_residual(found: Match, reader: Reader) -> None:
    total = found.arguments["x"]
    operands = next(iter(either_way(total, reader, ("add",))), None)
    if operands is None or total not in reader.infos or not all(map(is_float, operands)):
        return
    decision, value = reader.plan[total], tensor(total)
    # A hook on the sum would miss the part of its gradient that comes through the norm.
    if decision.mutable or decision.pinned or reader.why_kept(total):
        return
    if not all(compat.same_shape(tensor(operand).shape, value.shape) for operand in operands):
        return
    own = {*found.inside, *found.absorbed}
    # The sum is going to be made where the norm ends, so nothing else may need it before.
    copies = [cast for cast in found.absorbed if reader.past_casts(cast, []) is total]
    others = set(nodes.readers(total)) - own
    if any(not own.issuperset(nodes.readers(cast)) for cast in copies):
        return
    if any(reader.position[user] < reader.position[found.result] for user in others):
        return
    passed: list[fx.Node] = []
    x, residual = (reader.past_upcasts(operand, passed) for operand in operands)
    if torch.promote_types(tensor(x).dtype, tensor(residual).dtype) != value.dtype:
        (x, residual), passed = operands, []
    if reader.is_undisturbed([total, *passed, *own]):
        found.arguments |= {"x": x, "residual": residual}
        found.total = total
        found.absorbed += passed
