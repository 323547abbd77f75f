"""The cost model: a node is lowered only where the gain exceeds the cost of its casts.

A kernel takes as long as its arithmetic or its memory traffic, whichever is longer, at the static
rates of the target. A node with dynamic sizes is decided for the largest that its graph serves:
16 bits lose little on a small request, and float32 loses much on a large one.
"""

import dataclasses
import math
from collections.abc import Callable

import sympy
import torch
from torch import fx

from amp_fx import compat, dtypes
from amp_fx.passes import aliasing, costs, examples, sites
from amp_fx.passes.context import Context
from amp_fx.passes.identify import ITEM, Step, Steps
from amp_fx.passes.regions import Region
from amp_fx.passes.roles import Choice
from amp_fx.policy import Role, ops
from amp_fx.policy.hardware import NOMINAL_RATES, Rates

Evaluate = Callable[[sympy.Expr], int | None]
_LOW_ROLES = (Role.LOW, Role.LOW_INPUTS)
# The bytes that a cast moves for each element.
_OWN_KERNEL, _EXTRA_OUTPUT = 6, 2
_BACKWARD = 2  # the backward of a product is two more
# cuBLAS in float32, on an H100 with up to 256 rows: it reaches half of the peak, does not hide its
# reads behind that, and from 9 rows on works in tiles of 32.
_OF_THE_PEAK, _VECTOR_ROWS, _TILE_ROWS = 0.5, 8, 32


@dataclasses.dataclass(frozen=True)
class Estimate:
    """Seconds, with backward if the node has one."""

    fp32: float
    half: float
    casts: float

    @property
    def pays(self) -> bool:
        return self.half + self.casts < self.fp32

    def describe(self, dtype: torch.dtype) -> str:
        return (
            f"an estimated {_duration(self.fp32)} in float32, against {_duration(self.half)} in "
            f"{dtypes.name_of(dtype)} and {_duration(self.casts)} of casts"
        )


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} us"


class CostModel:
    def __init__(self, steps: Steps, context: Context) -> None:
        self._steps, self._context, self._sizes = steps, context, costs.Sizes()
        self._choices: dict[fx.Node, Choice] = {}
        self._flops: dict[fx.Node, int] = {}
        self._estimates: dict[fx.Node, Estimate] = {}

    def weigh(
        self, choices: dict[fx.Node, Choice], regions: dict[fx.Node, Region]
    ) -> dict[fx.Node, Choice]:
        """`choices`, with float32 for each node that the table lowers at a loss."""
        self._choices = dict(choices)
        for node, step in self._steps.items():
            flops = self._sizes.hint(costs.flops(step, self._sizes))
            if not flops or step.device is None:  # a size that depends on data is taken to be large
                continue
            rates, choice = self._context.target(step.device).rates(), choices[node]
            self._flops[node] = flops
            self._estimates[node] = self._estimate(step, rates or NOMINAL_RATES, self._sizes.hint)
            if rates is not None and self._may_veto(step, choice, regions[node]):
                assert choice.dtype is not None
                estimate = self._estimate(step, rates, self._sizes.largest)
                numbers = estimate.describe(choice.dtype)
                if costs.flops(step, self._sizes).free_symbols:
                    numbers += ", for a large request, since its sizes are dynamic"
                self._choices[node] = (
                    dataclasses.replace(choice, reason=f"{choice.reason}; {numbers}")
                    if estimate.pays
                    else Choice(Role.FP32, "cost model", f"lowering does not pay: {numbers}")
                )
        return self._choices

    def flops(self, step: Step) -> int:
        return self._flops.get(step.node, 0)

    def seconds(self, step: Step, dtype: torch.dtype | None) -> float:
        """The estimated time of a matrix op that computes in `dtype`."""
        from amp_fx.passes import cpu, wide_matmul

        estimate = self._estimates.get(step.node)
        if estimate is None or dtype not in dtypes.HALF:
            return 0.0 if estimate is None else estimate.fp32
        emulated = self._choices[step.node].role is Role.LOW_INPUTS and not (
            wide_matmul.serves(step, dtype, self._context)
            or cpu.serves_low_inputs(step, dtype, self._context)
        )
        return (estimate.fp32 if emulated else estimate.half) + estimate.casts

    def _may_veto(self, step: Step, choice: Choice, region: Region) -> bool:
        assert step.device is not None
        options = self._context.options
        devices = {step.device.type, self._context.target(step.device).device}
        states = (region.on(device) for device in devices)
        return (
            options.cost_model
            and not options.policy.mimics_autocast
            and not (options.planned.forces_triton and "cuda" in devices)  # they cast in registers
            and choice.role in _LOW_ROLES
            and choice.rule in ("table", "dataflow: residual_write")
            and not any(state is not None and state.dtype_is_chosen for state in states)
        )

    def _estimate(self, step: Step, rates: Rates, value: Evaluate) -> Estimate:
        from amp_fx.passes import cpu

        assert step.device is not None
        passes = 1 + _BACKWARD * step.differentiable
        flops = value(costs.flops(step, self._sizes)) or 0
        wide_bytes = value(costs.traffic(step, self._sizes, torch.float32)) or 0
        half_bytes, cast_bytes = wide_bytes // 2, 0
        in_registers = cpu.rounds_weights(step, self._context)
        for arg in costs.operand_nodes(step):
            elements = sum(
                value(self._sizes.product(t.shape)) or 0 for t in examples.tensors_of(arg)
            )
            cost = self._cast_bytes(arg, step, elements)
            if cost and in_registers and self._is_weight(arg):
                half_bytes = wide_bytes  # it is still read as float32
            else:
                cast_bytes += cost
        for weight in step.layer.parameters() if step.layer is not None else ():
            cast_bytes += weight.numel() * _OWN_KERNEL * (1 + step.differentiable)
        fp32 = max(flops / rates.fp32, wide_bytes / rates.memory)
        if self._context.target(step.device).device == "cuda":
            rows = value(costs.rows(step, self._sizes)) or 1
            padded = rows if rows <= _VECTOR_ROWS else math.ceil(rows / _TILE_ROWS) * _TILE_ROWS
            fp32 = flops * padded / rows / (rates.fp32 * _OF_THE_PEAK) + wide_bytes / rates.memory
        return Estimate(
            fp32=passes * fp32,
            half=passes * max(flops / rates.half, half_bytes / rates.memory),
            casts=cast_bytes / rates.memory,
        )

    def _is_weight(self, arg: fx.Node) -> bool:
        source = self._steps[arg]
        while source.first is not None and aliasing.is_view(source):
            source = self._steps[source.first]
        return isinstance(examples.value_of(source.node), torch.nn.Parameter)

    def _cast_bytes(self, arg: fx.Node, reader: Step, elements: int) -> int:
        """The traffic that rounding one operand adds, and widening its gradient."""
        source, alone = self._steps[arg], len(arg.users) == 1
        while source.first is not None and (source.op == ITEM or aliasing.is_view(source)):
            alone = alone and (source.op == ITEM or len(source.first.users) == 1)
            source = self._steps[source.first]
        role = self._choices[source.node].role
        if role is Role.LOW or (source.dtype in dtypes.HALF and role is Role.KEEP):
            return 0
        is_input = source.node.op in ("placeholder", "get_attr")
        if is_input and _is_frozen(source, reader):
            return 0
        if is_input or source.op in ops.MATRIX:
            gradient = reader.differentiable and self._steps[arg].differentiable
            return elements * _OWN_KERNEL * (1 + gradient)
        return 0 if alone else elements * _EXTRA_OUTPUT  # Inductor fuses it into its source


def _is_frozen(source: Step, reader: Step) -> bool:
    is_weight = source.node.op == "get_attr" or sites.owner_of(source.node) is not None
    return is_weight and not reader.differentiable and compat.freezing_is_on()
