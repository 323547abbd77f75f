"""``amp_fx::linear_cross_entropy``: an output head and its loss, computed in chunks of rows.

Forward takes the gradients too, while a chunk's logits are at hand, and backward only scales them.
The op is composite, so Inductor sees its matmuls and fuses the float32 softmax between them.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from amp_fx.compat import gpu
from amp_fx.custom_ops import float32_matmul
from amp_fx.policy import formats

# A GradScaler's scale arrives only in backward. The logits' gradients are at most 1 before it, so
# this scale takes its place in float16, and backward divides by it.
_FP16_SCALE = 2.0**15
_ALIGNMENT = 8  # cuBLAS's fast kernels need rows of a multiple of 16 bytes


class _Settings(NamedTuple):
    """The op's arguments that get no gradient."""

    scale: Tensor | None  # the logits are ``cap * tanh(scale * (x @ weight.T) + bias)``
    cap: Tensor | None  # None stands for no tanh either
    ignore_index: int
    label_smoothing: float
    reduction: str
    dtype: torch.dtype  # of the matmuls' operands
    sum_dtype: torch.dtype  # in which the chunks' gradients of the weight add up
    float32_logits: bool  # the `low_inputs` role
    chunks: int
    source: str  # a hash of this code, which AOTAutograd's cache key leaves out


def linear_cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, *rest: Any
) -> Tensor:
    """The float32 loss of the rows `x`, for one class index each. `rest` is a `_Settings`."""
    settings, inputs = _Settings(*rest), (x, weight, bias)
    with torch.autocast(x.device.type, enabled=False):
        if any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in inputs):
            return _unchunked(*inputs, target, settings)
        return _Chunked.apply(*inputs, target, settings, torch.is_grad_enabled())


def _matmul(left: Tensor, right: Tensor, to_float32: bool, settings: _Settings) -> Tensor:
    if not to_float32 or left.dtype == torch.float32:
        return left @ right
    if left.is_cuda:
        return float32_matmul.OP(left, right, False, settings.source)
    return left.float() @ right.float()  # our CPU kernel absorbs the casts


def _logits(product: Tensor, bias: Tensor | None, settings: _Settings) -> tuple[Tensor, Any]:
    """The float32 logits from the matmul's result, and the derivative of their tanh."""
    logits = product.float() if settings.scale is None else product.float() * settings.scale
    logits = logits if bias is None else logits + bias
    if settings.cap is None:
        return logits, None
    logits = logits.tanh()
    return logits * settings.cap, 1 - logits * logits


def _unchunked(x: Any, weight: Any, bias: Any, target: Tensor, settings: _Settings) -> Tensor:
    """The same loss in ops that have every derivative."""
    x, weight = x.to(settings.dtype), weight.to(settings.dtype)
    product = x.float() @ weight.float().T if settings.float32_logits else x @ weight.T
    return F.cross_entropy(
        _logits(product, bias, settings)[0],
        target,
        ignore_index=settings.ignore_index,
        reduction=settings.reduction,
        label_smoothing=settings.label_smoothing,
    )


def _chunks(x: Tensor, target: Tensor, settings: _Settings) -> Iterator[tuple[Tensor, Tensor]]:
    """Chunks of one size, which share their buffers and put no guard on a dynamic size.

    The last one is filled with ignored copies of the last row.
    """
    rows, x = x.shape[0], gpu.realized(x.to(settings.dtype))
    size = torch.sym_max((rows + settings.chunks - 1) // settings.chunks, 2)
    for chunk in range(settings.chunks):
        index = torch.arange(size, device=x.device) + chunk * size
        inside = index.clamp(max=rows - 1)
        labels = torch.where(index < rows, target[inside], settings.ignore_index)
        yield x[inside], labels


def _after(value: Tensor, earlier: Tensor) -> Tensor:
    """`value`, with a dependence on `earlier` that fixes their order in a compiled graph."""
    return value if gpu.is_real(value) else torch.where(earlier.isnan(), value, value)


def _loss_and_gradient(
    product: Tensor, bias: Tensor | None, labels: Tensor, settings: _Settings
) -> tuple[Tensor, Tensor]:
    """The loss of each row of a chunk, and its gradient with respect to what the tanh reads.

    Inductor writes the gradient over the logits only if its formula is short, every other reader
    of the logits comes before it, and none of those is a gather.
    """
    logits, slope = _logits(product, bias, settings)
    width, smoothing = logits.shape[1], settings.label_smoothing
    classes, counts = torch.arange(width, device=labels.device), labels != settings.ignore_index
    labels = torch.where(counts, classes.gather(0, labels * counts), -1)  # raises if out of range
    is_label, counts = classes == gpu.realized(labels[:, None]), counts[:, None]
    largest = logits.amax(-1, keepdim=True)
    exponentials = (logits - largest).exp()
    total = exponentials.sum(-1, keepdim=True)
    wanted, expected = torch.where(is_label, logits, 0).sum(-1, keepdim=True), is_label.float()
    if smoothing:
        wanted = (1 - smoothing) * wanted + (logits * (smoothing / width)).sum(-1, keepdim=True)
        expected = (1 - smoothing) * expected + counts * (smoothing / width)
    share = gpu.realized(_after(counts / total, wanted))  # an ignored NaN stays, as in PyTorch
    gradient = exponentials * share - expected
    losses = torch.where(counts, largest - wanted + total.log(), 0)
    return losses, gradient if slope is None else gradient * slope


def _addmm_(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Add a matmul to a matrix in place, and return a scalar to wait for."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif float32_matmul.has_kernel(left, right):
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    elif formats.has_fp16_range(left.dtype):
        total.addmm_(left.float(), right.float())
    else:
        total.add_(left @ right)
    return total.new_zeros(())


def _accumulated(
    total: Tensor | None, left: Tensor, right: Tensor, settings: _Settings
) -> tuple[Tensor, Tensor]:
    """``total + left @ right``, and a scalar that depends on it."""
    dtype = settings.sum_dtype
    if total is not None and total.is_cuda:
        total = total.to(dtype)
        return total, torch.ops.amp_fx.addmm_(total, left, right)
    has_kernel = left.is_cuda and not torch.version.hip and dtype == torch.float32
    term = _matmul(left, right, has_kernel or formats.has_fp16_range(left.dtype), settings)
    total = term if total is None else gpu.realized(total.to(dtype) + term)
    return total, total[0, 0]


def _gradient_scale(dtype: torch.dtype) -> float:
    return _FP16_SCALE if formats.has_fp16_range(dtype) else 1.0


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        settings: _Settings,
        grad_enabled: bool,
    ) -> Tensor:
        for_x, for_weight, for_bias = (grad_enabled and each for each in ctx.needs_input_grad[:3])
        classes, dtype = weight.shape[0], settings.dtype
        padding = -classes % _ALIGNMENT if x.is_cuda and isinstance(classes, int) else 0
        matrix = F.pad(weight.to(dtype), (0, 0, 0, padding)) if padding else weight.to(dtype)
        loss = x.new_zeros((), dtype=torch.float32)
        of_rows, of_weight, of_bias = list[Tensor](), None, None
        for rows, labels in _chunks(x, target, settings):
            rows = _after(rows, loss)  # or Inductor holds several chunks at once
            product = _matmul(rows, matrix.T, settings.float32_logits, settings)[:, :classes]
            losses, gradient = _loss_and_gradient(product, bias, labels, settings)
            gradient = (gradient * _gradient_scale(dtype)).to(dtype)
            if for_bias:
                term = gradient.sum(0, dtype=torch.float32)
                of_bias = term if of_bias is None else of_bias + term
                losses = _after(losses, of_bias[0])
            gradient = F.pad(gradient, (0, padding)) if padding else gradient
            if for_x:
                of_rows.append(_matmul(gradient, matrix, formats.has_fp16_range(dtype), settings))
                losses = _after(losses, of_rows[-1][0, 0])
            if for_weight:
                of_weight, done = _accumulated(of_weight, gradient.T, rows, settings)
                losses = _after(losses, done)
            loss = loss + losses.sum()
        count = (target != settings.ignore_index).sum()
        ctx.settings = settings
        ctx.save_for_backward(x, weight, bias, target, count, of_weight, of_bias, *of_rows)
        return loss / count if settings.reduction == "mean" else loss

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, _, count, of_weight, of_bias, *of_rows = ctx.saved_tensors
        settings, of_x = ctx.settings, None
        if torch.is_grad_enabled():
            return *_differentiable_gradients(ctx, gradient), None, None, None
        factor = gradient / count if settings.reduction == "mean" else gradient
        # With every target ignored, PyTorch's gradients are zero even if the loss is divided by 0.
        factor = torch.where(count > 0, factor / _gradient_scale(settings.dtype), 0)
        factor = factor if settings.cap is None else factor * settings.cap
        if of_bias is not None:
            of_bias = (of_bias * factor).to(bias.dtype)
        factor = factor if settings.scale is None else factor * settings.scale
        if of_rows:
            of_x = torch.cat(of_rows)[torch.arange(x.shape[0], device=x.device)]
            of_x = (of_x.float() * factor).to(x.dtype)
        if of_weight is not None:
            of_weight = (of_weight[: weight.shape[0]].float() * factor).to(weight.dtype)
        return of_x, of_weight, of_bias, None, None, None


def _differentiable_gradients(ctx: Any, gradient: Tensor) -> list[Tensor | None]:
    """The gradients under ``create_graph=True``, for which the logits are computed again, whole."""
    *inputs, target = ctx.saved_tensors[:4]
    # Without the views, a tied weight would also get the gradient that reaches it through `x`.
    inputs = [t if t is None else t.view_as(t) for t in inputs]
    wanted = [t for t, needed in zip(inputs, ctx.needs_input_grad, strict=False) if needed]
    with torch.autocast(target.device.type, enabled=False):
        loss = _unchunked(inputs[0], inputs[1], inputs[2], target, ctx.settings)
        found = iter(torch.autograd.grad(loss, wanted, gradient, create_graph=True))
    return [next(found) if needed else None for needed in ctx.needs_input_grad[:3]]


_LIBRARY = torch.library.Library("amp_fx", "FRAGMENT")
_LIBRARY.define("addmm_(Tensor(a!) total, Tensor left, Tensor right) -> Tensor")
_LIBRARY.impl("addmm_", _addmm_, "CompositeExplicitAutograd")
torch.library.register_fake("amp_fx::addmm_", lambda total, *_: total.new_empty(()), lib=_LIBRARY)
_LIBRARY.define(
    "linear_cross_entropy(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? scale, "
    "Tensor? cap, SymInt ignore_index, float label_smoothing, str reduction, ScalarType dtype, "
    "ScalarType sum_dtype, bool float32_logits, int chunks, str source) -> Tensor"
)
_LIBRARY.impl("linear_cross_entropy", linear_cross_entropy, "CompositeImplicitAutograd")
OP = torch.ops.amp_fx.linear_cross_entropy.default
