"""Check that fusing a manual attention keeps its result, obeys the same rules, and is faster."""

import itertools
import math

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.canonical.manual_attention import ManualAttention
from amp_fx.passes.context import Context
from amp_fx.passes.device import Feature
from amp_fx.passes.graph import aliasing, autocast, examples, nodes, saturation, strides
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.nodes import NodeInfos
from amp_fx.passes.plan import dataflow, roles
from amp_fx.policy import Role, formats

SDPA = "scaled_dot_product_attention"
_MAX_HEAD_DIM, _ALIGNMENT = 256, 8  # CUDA's SDPA falls back to float32 matmuls for other sizes


class FusionChecks:
    """Says why a manual attention of one graph may not be fused."""

    def __init__(self, gm: fx.GraphModule, infos: NodeInfos, context: Context) -> None:
        self._infos, self._context = infos, context
        self._barriers = aliasing.barriers(infos)
        counts = itertools.accumulate((node in self._barriers for node in infos), initial=0)
        self._barriers_before = dict(zip(infos, counts, strict=False))
        self.scopes = autocast.track(gm.graph, context.scope)
        self._flow, self.segment = dataflow.Flow(infos), aliasing.segments(infos)

    def refusal(self, found: ManualAttention) -> str | None:
        """The reason that a report quotes, or None if the attention may be fused."""
        reasons = (self._by_dataflow, self._by_policy, self._by_fills, self._by_kernel)
        return next(filter(None, (reason(found) for reason in reasons)), None)

    def _by_dataflow(self, found: ManualAttention) -> str | None:
        inside = set(found.inside)
        for node in found.inside[1:]:
            if node in _inputs(found) or not inside.issuperset(nodes.readers(node)):
                return f"its intermediate value {node.name} is also read elsewhere"
            if not compat.same_shape(tensor(node).shape, tensor(found.first).shape):
                return "a mask has more elements than the scores"
        between = self._barriers_before[found.last] - self._barriers_before[found.first]
        if between > len(self._barriers & inside):
            return "a tensor is written in place, or grad mode changes, in the middle of it"
        return None

    def _by_policy(self, found: ManualAttention) -> str | None:
        for node in found.inside:
            info, is_matmul = self._infos[node], node in (found.first, found.last)
            kept = roles.untouchable(info, self.scopes[node], self._context)
            if kept and is_matmul:
                return f"it runs as traced: {kept.reason}"
            rule = roles.user_rule(info, self._context, Role.LOW if is_matmul else None)
            if rule and (rule.op not in (None, SDPA) or rule.role in (Role.KEEP, Role.LOW_INPUTS)):
                return f"the rule [{rule}] holds for {node.name}"
        first, last = self._infos[found.first], self._infos[found.last]
        if (
            self._context.module_of(first) != self._context.module_of(last)
            and self._context.options.policy.rules
        ):
            return "its matmuls are in two modules, whose rules may differ"
        if first.dtype != last.dtype:
            return "its matmuls differ in dtype"
        for matmul in (first, last):
            if holds := dataflow.first_to_hold(dataflow.RULES, matmul, self._flow):
                return dataflow.RULES[holds]
        return None

    def _by_fills(self, found: ManualAttention) -> str | None:
        """SDPA adds its mask, which acts as a fill only where the key is zero or the mask huge."""
        for mask in found.masks:
            if not mask.is_by_row or mask.fill is None or mask.fill == -math.inf:
                continue
            is_alone, is_huge = len(found.masks) == 1, mask.fill <= -saturation.LOWEST_FILL
            if not (is_huge or (is_alone and mask.fill <= torch.finfo(mask.dtype).min)):
                return "a large score could outweigh its fill. A fill of -inf would be fused"
            if not is_alone and self._infos[found.last].differentiable:
                return "a row that a finite fill and a second mask cover would get other gradients"
        return None

    def _by_kernel(self, found: ManualAttention) -> str | None:
        info, options = self._infos[found.last], self._context.options
        assert info.device is not None
        values = [tensor(node) for node in _inputs(found) if tensor(node) is not None]
        if not all(compat.is_plain(t) and t.device == info.device for t in values if t.dim()):
            return "an input is a tensor subclass, or is inside a torch.func transform"
        scores, result = tensor(found.first), tensor(found.last)
        sizes = [compat.size_hint(n) for n in (*scores.shape, *result.shape, *values[0].shape)]
        dropout = examples.value_of(found.dropout)
        if not all(sizes) or (dropout is not None and compat.hint(dropout) is None):
            return "a size or a number in it is zero or depends on data"
        if (
            not compat.same_shape(scores.shape[:-1], result.shape[:-1])
            or strides.dense_order(result) is None
        ):
            return "its values have a larger batch than its scores"
        head_dims = values[0].shape[-1], result.shape[-1]
        hints = [compat.size_hint(size) or 0 for size in head_dims]
        if max(hints) > _MAX_HEAD_DIM:
            return f"no fused kernel is fast for a head dimension above {_MAX_HEAD_DIM}"
        if found.dropout and self._context.fallback_random:
            return "fallback_random asks for the masks of eager mode"
        if not self._context.runs_on_cpu(info.device):
            if self._context.target(info.device).device != "cuda":
                return "amp_fx does not know this device's attention kernels"
            is_aligned = not any(size % _ALIGNMENT for size in hints) or options.forces_triton
            return None if is_aligned else f"its head dimension is no multiple of {_ALIGNMENT}"
        added = [tensor(mask.node) for mask in found.masks if mask.fill is None]
        if not compat.known_equal(*head_dims) or any(mask.requires_grad for mask in added):
            return "the CPU's kernels need one head dimension, and a mask that has no gradient"
        if found.dropout or (added and info.differentiable):
            device, feature = self._context.device(info), Feature.MASKED_ATTENTION_BACKWARD
            if self._may_be_fp16(found) or not device.offers(feature, info, self._context):
                return "only amp_fx's CPU kernel can train it with dropout or an added mask"
        return None

    def _may_be_fp16(self, found: ManualAttention) -> bool:
        info, options = self._infos[found.last], self._context.options
        state = self.scopes[found.last].on(self._context.target_of(info).device)
        default = options.dtype
        if state is not None and (state.dtype_is_chosen or default is None):
            default = state.dtype
        chosen = (info.dtype, default, *(rule.dtype for rule in options.policy.rules))
        return any(map(formats.has_fp16_range, chosen))


def _inputs(found: ManualAttention) -> list[fx.Node]:
    others = [*(mask.node for mask in found.masks), *(factor for factor, _ in found.factors)]
    return [found.q, found.k, found.v, *others]
