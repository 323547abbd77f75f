"""What the kernels accept. Each check returns the reason for a refusal, or None.

Nothing here needs Triton, so that a plan can give the reason on any machine.
"""

import torch
from torch import Tensor

from amp_fx.policy import formats

MAX_HEAD_SIZE = 256
MAX_SINGLE_BLOCK_NORM = 8192  # the backward pass holds five values of this size in registers
ACTIVATIONS = ("silu", "gelu", "gelu_tanh")  # of a gate, in the order of their numbers
MAX_PROJECTIONS = 3  # projections of one input whose gradients one launch quantizes
_FLOATS = "float32, bfloat16 or float16"


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    enable_gqa: bool,
    compute_dtype: torch.dtype,
    out_dtype: torch.dtype | None,
) -> str | None:
    if reason := _operands({"q": q, "k": k, "v": v}, {"attn_mask": mask}, out_dtype):
        return reason
    if compute_dtype not in formats.HALF:
        return f"compute_dtype must be torch.bfloat16 or torch.float16, not {compute_dtype!r}"
    if not 0 <= dropout_p <= 1:
        return f"dropout_p must be between 0 and 1, not {dropout_p}"
    if min(q.dim(), k.dim(), v.dim()) < (3 if enable_gqa else 2):
        return f"q, k and v need at least {3 if enable_gqa else 2} dimensions"
    if q.shape[-1] != k.shape[-1]:
        return f"q and k differ in head size: {q.shape[-1]} and {k.shape[-1]}"
    if k.shape[-2] != v.shape[-2]:
        return f"k and v differ in length: {k.shape[-2]} and {v.shape[-2]}"
    for size in (q.shape[-1], v.shape[-1]):
        if not 0 < size <= MAX_HEAD_SIZE:
            return f"the head size must be between 1 and {MAX_HEAD_SIZE}, not {size}"
    if enable_gqa and any(t.shape[-3] == 0 or q.shape[-3] % t.shape[-3] for t in (k, v)):
        return (
            f"the {q.shape[-3]} query heads are no multiple of the {k.shape[-3]} key heads "
            f"and the {v.shape[-3]} value heads"
        )
    leading = batch_shape(q, k, v, enable_gqa)
    if leading is None:
        shapes = ", ".join(str(list(t.shape)) for t in (q, k, v))
        hint = "" if enable_gqa else " (grouped query heads need enable_gqa=True)"
        return f"the batch and head dimensions of q, k and v do not broadcast: {shapes}{hint}"
    if mask is None:
        return None
    if mask.dtype != torch.bool and mask.dtype not in formats.MANAGED:
        return f"attn_mask must be bool, {_FLOATS}, not {formats.name_of(mask.dtype)}"
    scores = [*leading, q.shape[-2], k.shape[-2]]
    if _broadcast(scores, list(mask.shape)) != scores:
        return f"attn_mask of shape {list(mask.shape)} does not broadcast to the scores, {scores}"
    return None


def batch_shape(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> list[int] | None:
    """Return the result's batch and head sizes, or None if the inputs do not broadcast."""
    shape: list[int] | None = list(q.shape[:-2])
    for other in (k, v):
        if shape is not None:
            shape = _broadcast(shape, [*other.shape[:-3], 1] if enable_gqa else [*other.shape[:-2]])
    return shape


def norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
    out_dtype: torch.dtype | None,
) -> str | None:
    given = {"weight": weight, "bias": bias, "residual": residual}
    tensors = {"x": x} | {name: value for name, value in given.items() if value is not None}
    if reason := _operands(tensors, {}, out_dtype):
        return reason
    if x.dim() == 0:
        return "x needs at least one dimension"
    if not isinstance(eps, int | float | torch.SymFloat) or not eps >= 0:
        return f"eps must be a number that is not negative, not {eps!r}"
    for name, value in (("weight", weight), ("bias", bias)):
        if value is not None and (value.dim() == 0 or value.shape != x.shape[-value.dim() :]):
            return (
                f"{name} of shape {list(value.shape)} does not match the last dimensions of x, "
                f"of shape {list(x.shape)}"
            )
    if weight is not None and bias is not None and weight.dim() != bias.dim():
        return f"weight and bias differ in shape: {list(weight.shape)} and {list(bias.shape)}"
    if residual is not None and residual.shape != x.shape:
        return f"residual and x differ in shape: {list(residual.shape)} and {list(x.shape)}"
    return None


def _operands(
    floats: dict[str, Tensor], optional: dict[str, Tensor | None], out_dtype: torch.dtype | None
) -> str | None:
    tensors = floats | {name: value for name, value in optional.items() if value is not None}
    first = next(iter(tensors))
    for name, value in tensors.items():
        if not isinstance(value, Tensor):
            return f"{name} must be a tensor, not {type(value).__name__}"
        if value.is_nested or value.layout != torch.strided:
            return f"{name} must be a dense tensor, not a sparse or nested one"
        if name in floats and value.dtype not in formats.MANAGED:
            return f"{name} must be {_FLOATS}, not {formats.name_of(value.dtype)}"
        if value.device != tensors[first].device:
            return f"{name} is on device {value.device}, but {first} is on {tensors[first].device}"
    if out_dtype is not None and out_dtype not in formats.MANAGED:
        return f"out_dtype must be {_FLOATS}, not {out_dtype!r}"
    return None


def _broadcast(a: list[int], b: list[int]) -> list[int] | None:
    a, b = [1] * (len(b) - len(a)) + a, [1] * (len(a) - len(b)) + b
    pairs = list(zip(a, b, strict=True))
    if any(x != 1 and y != 1 and x != y for x, y in pairs):
        return None
    return [y if x == 1 else x for x, y in pairs]
