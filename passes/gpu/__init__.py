"""The GPU device: our tensor-core ops and Triton kernels, and passes that remove cast kernels."""

import math

from amp_fx.passes import experts
from amp_fx.passes.canonical import chunked_loss
from amp_fx.passes.device import AtenPass, AtenPassContext, Device
from amp_fx.passes.gpu import (
    low_inputs,
    quantized_linears,
    saturated_rows,
    triton_ops,
    weight_casts,
)
from amp_fx.policy.hardware import Rates, Target
from amp_fx.policy.tables import LOW_ROLES

_FLOAT32_RESULTS_SINCE = 80  # the compute capability that cuBLAS needs for `out_dtype`
# Measured for float32 cuBLAS on an H100 with up to 256 rows: it reaches half of the peak, does not
# overlap its reads with arithmetic, and from 9 rows on works in tiles of 32.
_SHARE_OF_PEAK, _VECTOR_ROWS, _TILE_ROWS = 0.5, 8, 32


def _float32_seconds(flops: int, traffic: int, rows: int, rates: Rates) -> float:
    padded = rows if rows <= _VECTOR_ROWS else math.ceil(rows / _TILE_ROWS) * _TILE_ROWS
    return flops * padded / rows / (rates.fp32 * _SHARE_OF_PEAK) + traffic / rates.memory


def _gpus(context: AtenPassContext) -> list[Target]:
    """The GPUs that the graph lowers work for."""
    targets = [context.options.target or Target.of(device) for device in context.devices]
    is_low = any(decision.role in LOW_ROLES for decision in context.decisions.values())
    return [target for target in targets if target.device == "cuda" and is_low]


def _key_of_gradients(context: AtenPassContext) -> str | None:
    oldest = min((gpu.generation or 0 for gpu in _gpus(context)), default=0)
    if oldest < _FLOAT32_RESULTS_SINCE or context.options.policy.mimics_autocast:
        return None
    return str(weight_casts.half_types())


GPU = Device(
    kernels=(
        experts.KERNEL,
        chunked_loss.KERNEL,
        low_inputs.KERNEL,
        *quantized_linears.KERNELS,
        triton_ops.KERNEL,
        saturated_rows.KERNEL,
    ),
    post_grad_passes=(
        AtenPass(weight_casts.write_float32, _key_of_gradients),
        AtenPass(weight_casts.batch, lambda context: "" if _gpus(context) else None),
    ),
    float32_seconds=_float32_seconds,
)
