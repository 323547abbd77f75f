"""The GPU: our Triton kernels, and the Inductor passes that remove cast kernels."""

import math

import torch

from amp_fx.passes.context import Context
from amp_fx.passes.device import AtenPass, AtenPassContext, Device
from amp_fx.passes.gpu import (
    eight_bit,
    kernels,
    lost_rows,
    low_inputs,
    stored_ops,  # noqa: F401  (defines its ops)
    weight_casts,
    weight_gradients,
    wide_matmul,
)
from amp_fx.passes.graph.nodes import NodeInfo
from amp_fx.policy.hardware import Rates, Target
from amp_fx.policy.tables import LOW_ROLES

_FLOAT32_PRODUCTS_SINCE = 80  # the compute capability that cuBLAS needs for them
# cuBLAS in float32, on an H100 with up to 256 rows: it reaches half of the peak, does not hide its
# reads behind that, and from 9 rows on works in tiles of 32.
_OF_THE_PEAK, _VECTOR_ROWS, _TILE_ROWS = 0.5, 8, 32


def _cards(lowering: AtenPassContext) -> list[Target]:
    """Those that the graph lowers work for."""
    targets = [lowering.options.target or Target.of(device) for device in lowering.devices]
    is_low = any(decision.role in LOW_ROLES for decision in lowering.decisions.values())
    return [target for target in targets if target.device == "cuda" and is_low]


def _key_of_gradients(lowering: AtenPassContext) -> str | None:
    oldest = min((card.generation or 0 for card in _cards(lowering)), default=0)
    if oldest < _FLOAT32_PRODUCTS_SINCE or lowering.options.policy.mimics_autocast:
        return None
    return str(weight_gradients.half_types())


class Gpu(Device):
    products_with_float32_results = staticmethod(low_inputs.lower)
    eight_bit_layers = staticmethod(eight_bit.lower)
    triton_kernels = staticmethod(kernels.choose)
    gradients_of_lost_rows = staticmethod(lost_rows.restore_gradients)
    float32_weight_gradients = AtenPass(weight_gradients.widen, _key_of_gradients)
    batch_weight_casts = AtenPass(weight_casts.batch, lambda job: "" if _cards(job) else None)

    def writes_float32(self, info: NodeInfo, dtype: torch.dtype | None, context: Context) -> bool:
        return wide_matmul.serves(info, dtype, context)

    def why_not_scaled(self, info: NodeInfo, dtype: torch.dtype, context: Context) -> str | None:
        return eight_bit.why_not(info, dtype, context)

    def float32_seconds(self, flops: int, traffic: int, rows: int, rates: Rates) -> float:
        padded = rows if rows <= _VECTOR_ROWS else math.ceil(rows / _TILE_ROWS) * _TILE_ROWS
        return flops * padded / rows / (rates.fp32 * _OF_THE_PEAK) + traffic / rates.memory


GPU = Gpu()
