"""Put ``scaled_dot_product_attention`` in the place of written-out attention.

The planner, our kernels and the stock ones then see one op, whose memory is linear in the length.
Left written out, it would have casts in its middle, which keep Inductor from fusing it.
"""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from amp_fx import compat
from amp_fx.passes.canonical import inline
from amp_fx.passes.canonical.attention import Finder, Mask, Written
from amp_fx.passes.canonical.limits import SDPA, Judge
from amp_fx.passes.context import Context
from amp_fx.passes.graph import aliasing, editing, examples, mask_sizes, nodes, strides
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.nodes import ORIGINS_KEY, NodeInfos
from amp_fx.policy import formats

_LOWEST = -1e30  # it swallows a score, and a GPU kernel can still multiply it by log2(e)


def fuse(gm: fx.GraphModule, infos: NodeInfos, context: Context) -> tuple[bool, dict[str, str]]:
    """Whether the graph changed and, by node name, why an attention stayed written out."""
    options = context.options.planned
    # Other backends may differentiate twice, which no fused attention kernel can.
    is_wanted = options.inner == "inductor" and not options.policy.mimics_autocast
    if not (is_wanted or options.forces_triton):
        return False, {}
    finder = Finder(infos)
    candidates = list(filter(None, map(finder.at, infos)))
    if not candidates:
        return False, {}
    context = dataclasses.replace(context, options=options)
    fuser = _Fuser(gm, infos, context, judge := Judge(gm, infos, context))
    verdicts = [(found, judge.refusal(found, finder.position)) for found in candidates]
    refusals = {}
    for found, reason in verdicts:
        if reason is None:
            fuser.replace(found)
            continue
        for node in (found.first, found.last):  # a rule that names the whole op holds either way
            node.meta[ORIGINS_KEY] = tuple(dict.fromkeys((*infos[node].origins, SDPA)))
            refusals[node.name] = f"this attention stays written out, because {reason}"
    return any(reason is None for _, reason in verdicts), refusals


class _Fuser:
    def __init__(
        self, gm: fx.GraphModule, infos: NodeInfos, context: Context, judge: Judge
    ) -> None:
        self._gm, self._infos, self._context, self._judge = gm, infos, context, judge
        self._replaced: dict[fx.Node, fx.Node] = {}
        self._biases: dict[Any, tuple[Any, Any]] = {}

    def replace(self, found: Written) -> None:
        graph, last, info = self._gm.graph, found.last, self._infos[found.last]
        copies = info.differentiable and aliasing.may_be_written(last)
        with (
            inline.as_traced(info, self._judge.scopes[last]),
            editing.inserting(self._gm, last) as self._new,
        ):
            result = self._attend(found)
            if not strides.only_merges_heads(last, lambda node: nodes.of(node).op):
                result = strides.restore(result, tensor(last))
            if copies:  # attention's backward reads its result, and that of a matmul does not
                result = editing.lasting_copy(result)
        for node in self._new.nodes:
            node.meta[ORIGINS_KEY] = tuple(op for op in info.origins if op != SDPA)
        last.replace_all_uses_with(result.node)
        self._replaced[last] = result.node
        for node in found.inside:
            for check in list(node.users):
                graph.erase_node(check)
            graph.erase_node(node)

    def _proxy(self, node: Any) -> Any:
        return self._new.proxy(self._replaced.get(node, node))

    def _attend(self, found: Written) -> Any:
        batch = tensor(found.first).shape[:-2]
        operands = {name: self._operand(found, name) for name in "qkv"}
        scale: Any = found.scale
        for factor, divides in found.factors:
            combine, value = (
                operator.truediv if divides else operator.mul,
                examples.value_of(factor),
            )
            if tensor(factor) is None and (compat.hint(value) or 0) > 0:
                scale = combine(scale, self._proxy(factor))
            else:
                operands["q"] = combine(operands["q"], self._proxy(factor))
        bias, sees = self._bias(found)
        if sees is not None:
            q, is_filled = operands["q"], any(mask.fill is not None for mask in found.masks)
            # A score that a mask swallows still has a gradient. One that it replaces has none.
            operands["q"] = q * sees if is_filled else q - q.detach().masked_fill(sees, 0)

        shapes = {name: tensor(getattr(found, name)).shape[:-2] for name in operands}
        sizes = _batch_of(operands, shapes, batch)
        for name, operand in operands.items():
            if not compat.same_shape(shapes[name], batch):
                operand = operand.expand(*sizes(), -1, -1)
            operands[name] = _in_four_dimensions(operand, len(batch))
        if bias is not None and len(batch) > 2:
            bias = bias.expand(*sizes()[:-1], -1, -1, -1)
        bias = None if bias is None else _in_four_dimensions(bias, len(batch))
        arguments = (*operands.values(), bias, self._proxy(found.dropout))
        result = self._new.call(F.scaled_dot_product_attention, *arguments, scale=scale)
        if len(batch) > 2:
            return result.unflatten(0, sizes()[:-1])
        return result if len(batch) == 2 else result.flatten(0, 2 - len(batch))

    def _operand(self, found: Written, name: str) -> Any:
        node, is_turned = getattr(found, name), name in found.turned
        operand = self._proxy(node).transpose(-2, -1) if is_turned else self._proxy(node)
        is_dense = compat.known_equal(tensor(node).stride(-2 if is_turned else -1), 1)
        return operand if is_dense else operand.contiguous()

    def _bias(self, found: Written) -> tuple[Any, Any]:
        """The masks as one that is added and, if some rows must lose their scores, the others."""
        if not found.masks:
            return None, None
        info, scores = self._infos[found.last], tensor(found.first)
        assert info.device is not None
        state = self._judge.scopes[found.last].on(info.device.type)
        dtype = torch.float32 if state is not None and state.enabled else scores.dtype
        on_cpu, fp16 = self._context.runs_on_cpu(info.device), self._judge.may_be_fp16(found)
        fills = [mask.fill for mask in found.masks if mask.fill not in (None, -math.inf)]
        swallows = any(
            mask.fill is None and mask_sizes.may_swallow(mask.node) for mask in found.masks
        )
        # Fused kernels, but for ours, get the gradient of a row wrong if its scores are swallowed.
        zeroes = bool(fills) and (info.differentiable or fp16 or max(fills) > -mask_sizes.SWALLOWS)
        zeroes |= swallows and info.differentiable and not on_cpu
        shifts = zeroes or not (fills or swallows) or formats.is_narrow(dtype)

        def build() -> tuple[Any, Any]:
            bias: Any = None
            for mask in found.masks:
                bias = self._with_mask(bias, mask)
            rank = max(tensor(mask.node).dim() for mask in found.masks)
            if rank < scores.dim():
                bias = bias[(None,) * (scores.dim() - rank)]
            widths = [tensor(mask.node).shape[-1:] for mask in found.masks]
            if not any(compat.same_shape(width, scores.shape[-1:]) for width in widths):
                keys = self._proxy(found.k).size(-1 if "k" in found.turned else -2)
                bias = bias.expand(*[-1] * (scores.dim() - 1), keys)
            # A row of -inf must give NaN, as softmax does, where SDPA would give zeros.
            top = bias.detach().amax(-1, True)
            if shifts:
                bias = (bias - top).contiguous()
                bias.node.meta[mask_sizes.SHIFTED_KEY] = True
            else:
                if not on_cpu:
                    bias = bias.clamp(min=_LOWEST).masked_fill(bias == -math.inf, -math.inf)
                bias = bias.masked_fill(top == -math.inf, math.nan).contiguous()
            lowest_seen = max([-mask_sizes.SWALLOWS, *(fill / 2 for fill in fills)])
            bias = bias if dtype == torch.float32 else bias.to(dtype)
            return bias, top > lowest_seen if zeroes else None

        if any(
            compat.was_written(tensor(m.node)) or tensor(m.node).requires_grad for m in found.masks
        ):
            return build()
        key = (
            *found.masks,
            str(scores.shape),
            dtype,
            zeroes,
            shifts,
            self._judge.segment[found.last],
        )
        if key not in self._biases:
            self._biases[key] = build()
        return self._biases[key]

    def _with_mask(self, bias: Any, mask: Mask) -> Any:
        given, dtype = self._proxy(mask.node), tensor(mask.node).dtype
        if mask.fill is None:
            given = given if dtype == torch.float32 else given.float()
            return given if bias is None else bias + given
        given = given if dtype == torch.bool else given != 0
        bias = torch.zeros_like(given, dtype=torch.float32) if bias is None else bias
        fill = (
            max(mask.fill, torch.finfo(torch.float32).min) if mask.fill > -math.inf else mask.fill
        )
        return (
            torch.where(given, fill, bias) if mask.marks_hidden else torch.where(given, bias, fill)
        )


def _batch_of(
    operands: dict[str, Any], shapes: dict[str, Any], batch: Any
) -> Callable[[], list[Any]]:
    """The sizes of the batch, each read from an operand that has it, when they are needed."""
    given = dict(operands)

    def size(dim: int) -> Any:
        has = (
            n
            for n, shape in shapes.items()
            if compat.same_shape(shape[dim:][:1], batch[dim:][:1]) and len(shape) >= -dim
        )
        return given[next(has)].size(dim - 2)

    return lambda: [size(dim) for dim in range(-len(batch), 0)]


def _in_four_dimensions(operand: Any, batch_rank: int) -> Any:
    if batch_rank > 2:
        return operand.flatten(0, batch_rank - 2)
    return operand if batch_rank == 2 else operand[(None,) * (2 - batch_rank)]
