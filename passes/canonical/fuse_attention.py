"""Replace manual attention by ``scaled_dot_product_attention``.

The planner, our kernels and the stock ones then see one op, whose memory is linear in the length.
Left unfused, it would have casts in its middle, which keep Inductor from fusing it.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from amp_fx import compat
from amp_fx.passes.canonical import causal_masks, inline
from amp_fx.passes.canonical.fusion_checks import SDPA, FusionChecks
from amp_fx.passes.canonical.manual_attention import ManualAttention, Mask, Matcher
from amp_fx.passes.context import Context
from amp_fx.passes.graph import aliasing, editing, examples, nodes, saturation, strides
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.known_tensors import KnownTensors
from amp_fx.passes.graph.nodes import ORIGINS_KEY, NodeInfos

_CHAINED = "its scores are the result of another attention"
_MINIMUM = torch.finfo(torch.float32).min


def fuse(
    gm: fx.GraphModule, infos: NodeInfos, known: KnownTensors | None, context: Context
) -> tuple[bool, dict[str, str]]:
    """Fuse each manual attention. Returns whether any was, and by node name why one was not.

    Masks that `known` proves to be causal become ``is_causal``.
    """
    options = context.options.planned
    # Other backends may differentiate twice, which no fused attention kernel can.
    is_wanted = options.inner == "inductor" and not options.policy.mimics_autocast
    if not (is_wanted or options.forces_triton):
        return False, {}
    matcher = Matcher(infos)
    candidates = list(filter(None, map(matcher.at, infos)))
    if not candidates:
        return False, {}
    context = dataclasses.replace(context, options=options)
    fuser = _Fuser(gm, infos, context, checks := FusionChecks(gm, infos, context))
    verdicts, taken = [], set[fx.Node]()
    for found in candidates:
        if proof := known and causal_masks.prove_manual(found, known, context):
            found.masks, found.proof = [], proof
        is_chained = not taken.isdisjoint(found.inside)
        verdicts.append((found, _CHAINED if is_chained else checks.refusal(found)))
        taken.update(() if verdicts[-1][1] else found.inside)
    refusals = {}
    for found, reason in verdicts:
        if reason is None:
            fuser.replace(found)
            continue
        for node in {found.first, found.last} - taken:  # a rule for the whole op holds either way
            node.meta[ORIGINS_KEY] = tuple(dict.fromkeys((*infos[node].origins, SDPA)))
            refusals[node.name] = f"this manual attention is not fused, because {reason}"
    return any(reason is None for _, reason in verdicts), refusals


class _Bias(NamedTuple):
    """SDPA's additive bias and what must go with it, as proxies of the scores' rank."""

    added: Any = None
    masked_rows: Any = None  # the queries whose every score is replaced
    masked_keys: Any = None  # and the keys
    may_saturate: bool = False  # it is float32 and may absorb scores, which suits only a CPU


class _Fuser:
    def __init__(
        self, gm: fx.GraphModule, infos: NodeInfos, context: Context, checks: FusionChecks
    ) -> None:
        self._gm, self._infos, self._context, self._checks = gm, infos, context, checks
        self._replaced: dict[fx.Node, fx.Node] = {}
        self._biases: dict[Any, _Bias] = {}

    def replace(self, found: ManualAttention) -> None:
        graph, last, info = self._gm.graph, found.last, self._infos[found.last]
        copies = info.differentiable and aliasing.may_be_written(last)
        with (
            inline.as_traced(info, self._checks.scopes[last]),
            editing.inserting(self._gm, last) as self._new,
        ):
            result = self._attend(found)
            if not strides.only_merges_heads(last, lambda node: nodes.of(node).op):
                result = strides.restore(result, tensor(last))
            elif not _has_batch_outermost(found):  # the kernel's result has the query's order
                result = result.contiguous()
            if copies:  # attention's backward reads its result, and that of a matmul does not
                result = editing.lasting_copy(result)
        memory = compat.storage_id(tensor(result.node))
        for node in self._new.nodes:
            node.meta[ORIGINS_KEY] = tuple(op for op in info.origins if op != SDPA)
            if (value := tensor(node)) is not None and compat.storage_id(value) == memory:
                # The example values of the views after it must still show that they are views.
                shared = compat.retyped(value, value.dtype, view_of=tensor(last))
                node.meta[str(examples.key_of(node))] = shared
        last.replace_all_uses_with(result.node)
        self._replaced[last] = result.node
        editing.erase_export_checks(found.inside)
        for node in found.inside:
            graph.erase_node(node)

    def _proxy(self, node: Any) -> Any:
        return self._new.proxy(self._replaced.get(node, node))

    def _attend(self, found: ManualAttention) -> Any:
        batch = tensor(found.first).shape[:-2]
        operands = {name: self._operand(found, name) for name in "qkv"}
        scale: Any = found.scale
        for factor, divides in found.factors:
            combine = operator.truediv if divides else operator.mul
            if tensor(factor) is None and (compat.hint(examples.value_of(factor)) or 0) > 0:
                scale = combine(scale, self._proxy(factor))
            else:
                operands["q"] = combine(operands["q"], self._proxy(factor))
        shapes = {name: tensor(getattr(found, name)).shape[:-2] for name in operands}
        sizes = _batch_of(operands, shapes, batch)
        for name, operand in operands.items():
            if not compat.same_shape(shapes[name], batch):
                operands[name] = operand.expand(*sizes(), -1, -1)
        bias = self._bias(found)
        # A score that a mask replaces depends on neither operand, whatever they hold.
        for name, masked in (("q", bias.masked_rows), ("k", bias.masked_keys)):
            if masked is not None:
                operands[name] = torch.where(masked, 0.0, operands[name])
        added = bias.added
        if added is not None and len(batch) > 2:
            added = added.expand(*sizes()[:-1], -1, -1, -1)
        arguments = [
            None if each is None else _in_four_dimensions(each, len(batch))
            for each in (*operands.values(), added)
        ]
        dropout = self._proxy(found.dropout)
        result = self._new.call(F.scaled_dot_product_attention, *arguments, dropout, scale=scale)
        if found.proof is not None:
            result.node.update_kwarg("is_causal", found.proof.is_causal)
            found.proof.use(result.node)
        result.node.meta[saturation.SATURATES_KEY] = bias.may_saturate
        result.node.meta[saturation.REPLACES_KEY] = any(mask.is_by_row for mask in found.masks)
        if len(batch) > 2:
            return result.unflatten(0, sizes()[:-1])
        return result if len(batch) == 2 else result.flatten(0, 2 - len(batch))

    def _operand(self, found: ManualAttention, name: str) -> Any:
        node, is_transposed = getattr(found, name), name in found.transposed
        operand = self._proxy(node).transpose(-2, -1) if is_transposed else self._proxy(node)
        is_dense = compat.known_equal(tensor(node).stride(-2 if is_transposed else -1), 1)
        return operand if is_dense else operand.contiguous()

    def _bias(self, found: ManualAttention) -> _Bias:
        """The additive bias of an attention's masks. Layers share it where they can."""
        if not found.masks:
            return _Bias()
        info, scores = self._infos[found.last], tensor(found.first)
        assert info.device is not None
        state = self._checks.scopes[found.last].on(info.device.type)
        on_cpu = self._context.runs_on_cpu(info.device)
        in_float32 = on_cpu or (state is not None and state.enabled)
        dtype = torch.float32 if in_float32 else scores.dtype
        values = [tensor(mask.node) for mask in found.masks]
        is_private = any(compat.was_written(t) or t.requires_grad for t in values)
        where = found.last if is_private else self._checks.segment[found.last]
        if (key := (*found.masks, str(scores.shape), dtype, where)) not in self._biases:
            self._biases[key] = _combine_masks(found, self._proxy, dtype, on_cpu)
        return self._biases[key]


def _combine_masks(
    found: ManualAttention, proxy: Callable[[Any], Any], dtype: torch.dtype, on_cpu: bool
) -> _Bias:
    """Build the bias. If it can absorb no score, it is in `dtype` with each row's maximum at 0."""
    shape = tensor(found.first).shape
    added: Any = None
    masked: dict[Mask, Any] = {}
    for mask in found.masks:
        value, given = tensor(mask.node), proxy(mask.node)
        given = given[(None,) * (len(shape) - value.dim())] if value.dim() < len(shape) else given
        if mask.fill is None:
            given = given if value.dtype == torch.float32 else given.float()
            added = given if added is None else added + given
            continue
        given = given if mask.is_by_row else given[..., :1, :]
        given = given if value.dtype == torch.bool else given != 0
        masked[mask] = given if mask.true_is_masked else ~given
        added = torch.zeros_like(given, dtype=torch.float32) if added is None else added
        fill = _MINIMUM if mask.is_by_row else max(mask.fill, _MINIMUM)
        added = torch.where(masked[mask], -math.inf if mask.fill == -math.inf else fill, added)
    if not any(compat.same_shape(tensor(m.node).shape[-1:], shape[-1:]) for m in found.masks):
        keys = proxy(found.k).size(-1 if "k" in found.transposed else -2)
        added = added.expand(*[-1] * (len(shape) - 1), keys)

    rows = None
    if any(mask.fill != -math.inf for mask in masked):
        rows = functools.reduce(operator.or_, masked.values()).all(-1, True)
    by_key = [each.transpose(-2, -1) for mask, each in masked.items() if not mask.is_by_row]
    keys = functools.reduce(operator.or_, by_key) if by_key else None

    # A row of -inf must give NaN, as softmax does, where SDPA would give zeros.
    top = added.detach().amax(-1, True)
    large = [m for m in found.masks if m.fill is None and saturation.may_saturate(m.node)]
    if not large:
        added = (added - top).contiguous()
        added.node.meta[saturation.SHIFTED_KEY] = True
        return _Bias(added if dtype == torch.float32 else added.to(dtype), rows, keys)
    if large[0].dtype != torch.float32:
        added = saturation.saturating(*saturation.shifted(added, large[0].dtype))
    return _Bias(added.masked_fill(top == -math.inf, math.nan).contiguous(), rows, keys, not on_cpu)


def _has_batch_outermost(found: ManualAttention) -> bool:
    q = tensor(found.q)
    hints = [compat.size_hint(stride) or 0 for stride in q.stride()]
    return q.dim() == 4 and (hints[0] >= max(hints) or compat.known_equal(q.shape[0], 1))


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
