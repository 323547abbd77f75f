"""Find attention: SDPA, and ``softmax(q @ k.T) @ v`` written out, with scale, mask and dropout."""

import math
import operator
from typing import Any

import torch
from torch import fx

from amp_fx import dtypes
from amp_fx.passes.gpu.reading import ATTENTION, Match, Reader, is_float, is_number, tensor
from amp_fx.policy import Role, ops

_MASK_FITTING = ("to", "masked_fill", "clamp", operator.sub)  # the steps of passes/masks.py
_HIDES = -1e4  # a constant of at most this, put in the place of scores, is a mask


def match(node: fx.Node, reader: Reader) -> Match | None:
    """The attention that ends at `node`, if any does."""
    if reader.op(node) == "scaled_dot_product_attention":
        found: Match | None = _fused(node, reader)
    else:
        found = _written_out(node, reader)
    if found is not None:
        _choose_dtypes(found, reader)
    return found


def _blank(last: fx.Node) -> Match:
    arguments = dict.fromkeys(("q", "k", "v", "attn_mask"))
    arguments |= {"dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False}
    arguments |= dict.fromkeys(("compute_dtype", "out_dtype", "fill"))
    return Match(ATTENTION, arguments, [last], [last], last, [])


def _fused(node: fx.Node, reader: Reader) -> Match:
    found = _blank(node)
    arguments = found.arguments
    names = {"q": "query", "k": "key", "v": "value"}
    for position, name in enumerate(list(arguments)[:8]):
        arguments[name] = reader.argument(node, position, names.get(name, name), arguments[name])
    if reader.plan[node].mask is not None:  # our kernel takes the float32 mask as it is
        for name, fitting in (("attn_mask", _MASK_FITTING), ("q", (operator.mul,))):
            while arguments[name] not in reader.steps and arguments[name].target in fitting:
                found.absorbed.append(arguments[name])
                arguments[name] = arguments[name].args[0]
    # The steps that put the traced strides back come after the new op instead.
    while reader.plan[node].relayout and len(users := list(found.inside[-1].users)) == 1:
        if users[0] in reader.steps or reader.op(users[0]) not in ("permute", "contiguous"):
            break
        found.inside.append(users[0])
    found.result = found.inside[-1]
    return found


def _written_out(last: fx.Node, reader: Reader) -> Match | None:
    second = _product(last, reader)
    if second is None:
        return None
    found = _blank(last)
    arguments, inside = found.arguments, found.inside
    node, arguments["v"], values_are_turned = second
    node = reader.past_casts(node, inside)
    if reader.op(node) == "dropout":
        inside.append(node)
        training = reader.argument(node, 2, "training", node.kwargs.get("train", True))
        arguments["dropout_p"] = reader.argument(node, 1, "p", 0.5) if training else 0.0
        node = reader.past_casts(reader.source(node), inside)
    if reader.op(node) not in ("softmax", "_safe_softmax") or not is_float(node):
        return None
    if reader.argument(node, 1, "dim") not in (-1, tensor(node).dim() - 1):
        return None
    inside.append(node)
    node = _past_mask(reader.past_casts(reader.source(node), inside), found, reader)
    node = _past_scale(node, found, reader)
    first = _product(node, reader)
    if first is None:
        return None
    arguments["q"], arguments["k"], keys_are_turned = first
    inside.append(node)
    found.core.append(node)
    found.turned = ("k",) * (not keys_are_turned) + ("v",) * values_are_turned
    return found


def _product(node: Any, reader: Reader) -> tuple[fx.Node, fx.Node, bool] | None:
    """The operands of a batched matrix product, and whether it is ``a @ b.T``."""
    op, turned = reader.op(node), False
    if op in ("matmul", "bmm", "mm") and len(node.args) == 2:
        operands = list(node.args)
    elif op == "einsum" and node.args and isinstance(node.args[0], str):
        equation, *operands = node.args
        operands = list(operands[0]) if isinstance(operands[0], list | tuple) else operands
        terms = equation.replace(" ", "").replace("->", ",").split(",")
        if "->" not in equation or len(terms) != 3 or len({term[:-2] for term in terms}) != 1:
            return None
        a, b, out = (term[-2:] for term in terms)
        letters = terms[0].replace("...", "") + out[1:]
        if len(out) != 2 or not letters.isalpha() or len(set(letters)) != len(letters):
            return None
        turned = b == out[1] + a[1]
        if a[0] != out[0] or not (turned or b == a[1] + out[1]):
            return None
    else:
        return None
    if not all(is_float(operand) and tensor(operand).dim() >= 2 for operand in operands):
        return None
    return operands[0], operands[1], turned


def _past_mask(node: Any, found: Match, reader: Reader) -> Any:
    op = reader.op(node)
    if op not in ("add", "masked_fill", "where") or node.kwargs:
        return node
    if op == "add" and len(node.args) == 2 and all(map(is_float, node.args)):
        first_is_scores = _product(_past_scale(node.args[0], _blank(node), reader), reader)
        scores, mask = node.args if first_is_scores else node.args[::-1]
        found.arguments["attn_mask"] = reader.past_widening(mask, found.absorbed)
    elif op != "add" and len(node.args) == 3:
        scores, mask, fill = node.args
        if op == "where" and node.op != "call_method":
            scores, mask = mask, scores
        if not isinstance(fill, int | float) or not fill <= _HIDES:
            return node
        found.arguments |= {"attn_mask": mask, "fill": None if fill == -math.inf else float(fill)}
        found.hides = op == "masked_fill"
    else:
        return node
    found.inside.append(node)
    return scores


def _past_scale(node: Any, found: Match, reader: Reader) -> Any:
    node, scale = reader.past_casts(node, found.inside), 1.0
    while reader.op(node) in ("mul", "div") and len(node.args) == 2 and not node.kwargs:
        scores, factor = node.args
        divides = reader.op(node) == "div"
        if not divides and is_number(scores):
            scores, factor = factor, scores
        if not is_number(factor) or factor == 0:
            break
        if isinstance(factor, fx.Node):
            found.factors.append((factor, divides))
        else:
            scale = scale / factor if divides else scale * factor
        found.inside.append(node)
        node = reader.past_casts(scores, found.inside)
    found.arguments["scale"] = scale
    return node


def _choose_dtypes(found: Match, reader: Reader) -> None:
    arguments = found.arguments
    planned = {_compute_dtype(node, reader) for node in found.core}
    compute = planned.pop()
    if planned or compute not in dtypes.HALF:
        found.refusal = "its matrix work is not planned in one 16-bit type"
        return
    arguments["compute_dtype"] = compute
    for name in "qkv":
        given = reader.past_widening(arguments[name], found.absorbed)
        # Inductor fuses a cast into the pointwise op before it, which then writes half the bytes.
        if reader.is_cast(given) and tensor(given).dtype == compute and reader.can_bypass(given):
            made_by = reader.base(reader.source(given))
            if not made_by.op.startswith("call") or reader.op(made_by) in ops.MATRIX:
                found.absorbed.append(given)
                given = reader.source(given)
        arguments[name] = given
    users = reader.readers(found.result)
    if len(users) == 1 and reader.is_cast(users[0]) and reader.can_bypass(users[0]):
        is_returned = all(user.op == "output" for user in reader.final_readers(users[0]))
        if is_returned and tensor(users[0]).dtype == torch.float32:
            found.inside.append(users[0])
            found.result = users[0]
    arguments["out_dtype"] = tensor(found.result).dtype


def _compute_dtype(node: fx.Node, reader: Reader) -> torch.dtype | None:
    decision = reader.plan[node]
    return reader.steps[node].dtype if decision.role is Role.KEEP else decision.dtype
