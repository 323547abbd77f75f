"""The cost model: a node is lowered only where the gain exceeds the cost of its casts.

A kernel takes as long as its arithmetic or its memory traffic, whichever is longer, at the static
rates of the target. A node with dynamic sizes is decided for the largest that its graph serves:
16 bits lose little on a small request, and float32 loses much on a large one.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch
from torch import fx

from amp_fx.compat.lazy import sympy
from amp_fx.options import Freeze
from amp_fx.passes.context import Context
from amp_fx.passes.device import Cost, Feature, Kernel
from amp_fx.passes.graph import aliasing, examples, matmuls, weights
from amp_fx.passes.graph.autocast import AutocastScope
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.nodes import ITEM, NodeInfo, NodeInfos
from amp_fx.passes.plan import costs
from amp_fx.passes.plan.heads import Heads
from amp_fx.passes.plan.roles import Choice, writes_float32
from amp_fx.policy import Role, formats, ops
from amp_fx.policy.hardware import NOMINAL_RATES, Rates
from amp_fx.policy.tables import LOW_ROLES, Authority

Evaluate = Callable[["sympy.Expr"], int | None]
# The bytes that a cast moves for each element.
_OWN_KERNEL, _EXTRA_OUTPUT = 6, 2
_EMULATED = 4  # a 16-bit type with no instructions is at least this much slower than float32
_SMALL_HEAD = "it is a head of a few columns, which gains nothing from 16 bits"
_BACKWARD = 2  # the backward of a matmul is two matmuls


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A node's estimated seconds, with its backward if it has one."""

    fp32: float
    half: float
    casts: float

    @property
    def pays(self) -> bool:
        return self.half + self.casts < self.fp32

    def describe(self, dtype: torch.dtype) -> str:
        return (
            f"an estimated {_duration(self.fp32)} in float32, against {_duration(self.half)} in "
            f"{formats.name_of(dtype)} and {_duration(self.casts)} of casts"
        )


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} us"


class CostModel:
    def __init__(self, infos: NodeInfos, context: Context) -> None:
        self._infos, self._context, self._sizes = infos, context, costs.Sizes()
        self._choices: dict[fx.Node, Choice] = {}
        self._flops: dict[fx.Node, int] = {}
        self._estimates: dict[fx.Node, Estimate] = {}
        self._before: dict[fx.Node, Choice] = {}

    def weigh(
        self, choices: dict[fx.Node, Choice], scopes: dict[fx.Node, AutocastScope], heads: Heads
    ) -> dict[fx.Node, Choice]:
        """Return `choices` with float32 for each node that would be slower in 16 bits."""
        self._before, self._choices = choices, dict(choices)
        for node, info in self._infos.items():
            flops = self._sizes.hint(costs.flops(info, self._sizes))
            choice = choices[node]
            is_weighed = self._is_weighed(info, choice, scopes[node])
            is_head = is_weighed and heads.is_small(info)
            if is_head:
                self._choices[node] = Choice(Role.FP32, Authority.COST_MODEL, _SMALL_HEAD)
            if not flops or info.device is None:  # a size that depends on data is taken to be large
                continue
            rates = self._context.target(info.device).rates()
            self._flops[node] = flops
            self._estimates[node] = self._estimate(info, rates or NOMINAL_RATES, self._sizes.hint)
            if rates is None or is_head:
                continue
            if choice.is_stored_low:
                self._weigh_upcast(info, choice, rates)
            elif is_weighed and self.has_one_format(info):
                reason = f"{choice.reason}; its weight is frozen, in one format for all sizes"
                self._choices[node] = dataclasses.replace(choice, reason=reason)
            elif is_weighed and not self._casts_in_registers(info):
                assert choice.dtype is not None
                estimate = self._estimate(info, rates, self._sizes.largest)
                numbers = estimate.describe(choice.dtype)
                if costs.flops(info, self._sizes).free_symbols:
                    numbers += ", for a large request, since its sizes are dynamic"
                self._choices[node] = (
                    dataclasses.replace(choice, reason=f"{choice.reason}; {numbers}")
                    if estimate.pays
                    else Choice(
                        Role.FP32, Authority.COST_MODEL, f"lowering does not pay: {numbers}"
                    )
                )
        return self._choices

    def has_one_format(self, info: NodeInfo) -> bool:
        """Whether a layer's frozen weight serves all requests, so that no size may decide."""
        if not self._context.freezes or info.op in ops.ATTENTION:
            return False
        if info.op in ops.CONVOLUTION and self._context.options.freeze is Freeze.KEEP_WEIGHTS:
            return False  # float32 reads the original, so there is still one copy
        held = filter(None, map(weights.behind, matmuls.factors(info)[0]))
        return any(map(weights.can_freeze, held))

    def _weigh_upcast(self, info: NodeInfo, choice: Choice, rates: Rates) -> None:
        """A 16-bit model on hardware that is slow in its dtype may be faster in float32."""
        assert info.device is not None
        target, options = self._context.target(info.device), self._context.options
        is_ours = options.cost_model and choice.by is Authority.TABLE
        if not is_ours or options.policy.mimics_autocast or choice.dtype in target.fast_dtypes():
            return
        flops = self._sizes.largest(costs.flops(info, self._sizes)) or 0
        elements = (self._sizes.largest(costs.traffic(info, self._sizes, torch.float32)) or 0) // 4
        in_registers = self._context.device(info).offers(
            Feature.UPCASTS_WEIGHTS, info, self._context
        )
        casts = 0 if in_registers else elements * (_OWN_KERNEL + 2) / rates.memory
        if flops / rates.fp32 + casts < flops / min(rates.half, rates.fp32 / _EMULATED):
            reason = (
                f"{target} has no fast {formats.name_of(choice.dtype)}, so its operands are upcast"
            )
            self._choices[info.node] = Choice(Role.FP32, Authority.COST_MODEL, reason)

    def result_dtype(self, info: NodeInfo) -> torch.dtype:
        """The result dtype of a quantized node that the cost model kept out of 16 bits."""
        before = self._before[info.node]
        return torch.float32 if before.is_stored_low or before.dtype is None else before.dtype

    def quantization_loss(self, info: NodeInfo, kernel: Kernel) -> str | None:
        """The estimates as text, if a quantized kernel would not speed this linear layer up."""
        assert info.device is not None
        rates = self._context.target(info.device).rates()
        if rates is None or info.node not in self._estimates or self.has_one_format(info):
            return None
        now = self._seconds_as_chosen(info, rates)
        then = self._quantized_seconds(info, kernel.cost, self._sizes.largest)
        if then < now * (1 - kernel.cost.min_gain):
            return None
        margin = ", too close to count on" if then < now else ""
        return f"an estimated {_duration(then)} against {_duration(now)}{margin}"

    def pays_if_frozen(self, info: NodeInfo, kernel: Kernel) -> bool:
        """Whether a quantized kernel would pay if it did not quantize weights on each call."""
        assert info.device is not None
        now = self._seconds_as_chosen(
            info, self._context.target(info.device).rates() or NOMINAL_RATES
        )
        then = self._quantized_seconds(info, kernel.cost, self._sizes.largest, is_frozen=True)
        could_freeze = not info.differentiable and not self._context.caller.freezing
        return could_freeze and then < now * (1 - kernel.cost.min_gain)

    def _seconds_as_chosen(self, info: NodeInfo, rates: Rates) -> float:
        estimate = self._estimate(info, rates, self._sizes.largest)
        is_low = self._choices[info.node].role is Role.LOW
        return estimate.half + estimate.casts if is_low else estimate.fp32

    def _quantized_seconds(
        self, info: NodeInfo, cost: Cost, value: Evaluate, is_frozen: bool = False
    ) -> float:
        found = matmuls.operands(info)
        assert info.device is not None and found is not None
        target, weight = self._context.target(info.device), weights.behind(found.right)
        memory, (m, k, n) = (target.rates() or NOMINAL_RATES).memory, self._shape(info, value)
        is_frozen = is_frozen or (weight is not None and _is_frozen(weight, info, self._context))
        passes, least = 1 + info.differentiable, (m * k + k * n + 2 * m * n) / memory
        moved = m * k * sum(cost.input_bytes[:passes]) + m * n * sum(cost.result_bytes[:passes])
        if not is_frozen:
            moved += k * n * (tensor(found.right).itemsize + sum(cost.weight_bytes[:passes]))
        matmul_seconds = sum(
            max(2 * m * k * n / target.matmul_rate(kind, shape), least)
            for kind, shape in zip(cost.matmuls, _shapes(info, m, k, n), strict=False)
        )
        return matmul_seconds + moved / memory + passes * cost.extra_seconds

    def _shape(self, info: NodeInfo, value: Evaluate) -> tuple[int, int, int]:
        """The M, K and N of a matrix op, with all of its batches in M."""
        shape = info.results[0].shape
        outputs, n = (value(self._sizes.product(sizes)) or 1 for sizes in (shape, shape[-1:]))
        return outputs // n, (value(costs.flops(info, self._sizes)) or 0) // (2 * outputs), n

    def flops(self, info: NodeInfo) -> int:
        return self._flops.get(info.node, 0)

    def seconds(self, info: NodeInfo, choice: Choice, dtype: torch.dtype | None) -> float:
        """The estimated time of a matrix op as chosen. Unless quantized, it computes in `dtype`."""
        if (estimate := self._estimates.get(info.node)) is None:
            return 0.0
        if choice.format and choice.kernel:
            return self._quantized_seconds(info, choice.kernel.cost, self._sizes.hint)
        if dtype not in formats.HALF:
            return estimate.fp32
        is_slow = choice.role is Role.LOW_INPUTS and not writes_float32(info, dtype, self._context)
        return (estimate.fp32 if is_slow else estimate.half) + estimate.casts

    def _casts_in_registers(self, info: NodeInfo) -> bool:
        assert info.device is not None
        devices = (info.device.type, self._context.target(info.device).device)
        return self._context.options.planned.forces_triton and "cuda" in devices

    def _is_weighed(self, info: NodeInfo, choice: Choice, scope: AutocastScope) -> bool:
        if info.device is None:
            return False
        options = self._context.options
        devices = {info.device.type, self._context.target(info.device).device}
        states = (scope.on(device) for device in devices)
        return (
            options.cost_model
            and not options.policy.mimics_autocast
            and choice.role in LOW_ROLES
            and choice.by in (Authority.TABLE, Authority.DATAFLOW)
            and not any(state is not None and state.dtype_is_chosen for state in states)
        )

    def _estimate(self, info: NodeInfo, rates: Rates, value: Evaluate) -> Estimate:
        assert info.device is not None
        passes = 1 + _BACKWARD * info.differentiable
        flops = value(costs.flops(info, self._sizes)) or 0
        float32_bytes = value(costs.traffic(info, self._sizes, torch.float32)) or 0
        half_bytes, cast_bytes = float32_bytes // 2, 0
        device = self._context.device(info)
        in_registers = device.offers(Feature.DOWNCASTS_WEIGHTS, info, self._context)
        for arg in matmuls.float_arguments(info):
            read = (costs.elements_read(info, t, self._sizes) for t in examples.tensors_of(arg))
            elements = sum(value(each) or 0 for each in read)
            is_low = self._before[info.node].is_stored_low
            cost = 0 if is_low else self._cast_bytes(arg, info, elements)
            if cost and in_registers and weights.behind(arg):
                half_bytes = float32_bytes  # it is still read as float32
            else:
                cast_bytes += cost
        for weight in info.layer.parameters() if info.layer is not None else ():
            cast_bytes += weight.numel() * _OWN_KERNEL * (1 + info.differentiable)
        rows = value(costs.rows(info, self._sizes)) if flops else 1
        half_rates = [rates.half] * passes
        if flops and info.op in ops.MATMUL:
            target, shapes = (
                self._context.target(info.device),
                _shapes(info, *self._shape(info, value)),
            )
            half_rates = [target.matmul_rate("half", shape) for shape in shapes]
        return Estimate(
            fp32=passes * device.float32_seconds(flops, float32_bytes, rows or 1, rates),
            half=sum(max(flops / rate, half_bytes / rates.memory) for rate in half_rates),
            casts=cast_bytes / rates.memory,
        )

    def _cast_bytes(self, arg: fx.Node, reader: NodeInfo, elements: int) -> int:
        """The memory traffic of casting one operand down, and its gradient up."""
        source, alone = self._infos[arg], len(arg.users) == 1
        while source.first is not None and (source.op == ITEM or aliasing.is_view(source)):
            alone = alone and (source.op == ITEM or len(source.first.users) == 1)
            source = self._infos[source.first]
        role = self._choices[source.node].role
        if role is Role.LOW or (source.dtype in formats.HALF and role is Role.KEEP):
            return 0
        is_input = source.node.op in ("placeholder", "get_attr")
        casts_on_each_call = self._before[reader.node].kernel is not None
        if is_input and _is_frozen(source.node, reader, self._context) and not casts_on_each_call:
            return 0
        if is_input or source.op in ops.MATRIX:
            gradient = reader.differentiable and self._infos[arg].differentiable
            return elements * _OWN_KERNEL * (1 + gradient)
        return 0 if alone else elements * _EXTRA_OUTPUT  # Inductor fuses it into its source


def _shapes(info: NodeInfo, m: int, k: int, n: int) -> list[tuple[int, int, int]]:
    """The shape of a matmul, and those of the two in its backward if it has one."""
    return [(m, k, n), (m, n, k), (n, m, k)][: 1 + _BACKWARD * info.differentiable]


def _is_frozen(weight: fx.Node, reader: NodeInfo, context: Context) -> bool:
    """Whether ``freeze=True`` or Inductor's freezing converts this weight once."""
    if context.freezes:
        return weights.can_freeze(weight)
    is_inference = context.caller.freezing and not reader.differentiable
    return is_inference and weights.inductor_can_freeze(weight)
