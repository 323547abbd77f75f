"""The device code of layer norm and RMS norm, with a residual add before and a cast after.

Tensors are [row, column], with adjacent columns. A row that fits one block is read once. A wider
one is read in blocks, once for its statistics and once more for its output.

An integer argument that equals 1 arrives as a constant, and so has no methods.
"""

# mypy: ignore-errors
# fmt: off

import triton
import triton.language as tl

from amp_fx.triton_kernels.fp8_kernels import load_block, magnitude, scale_for, to_fp8


@triton.jit
def load_input(X, x_row, RESIDUAL, residual_row, SUM, row, column, inside, ADDS: tl.constexpr):
    """Load ``x + residual``, cast as the sum is stored, since that is what backward reads."""
    x = load_block(X, x_row, row, column, inside)
    if ADDS:
        x += load_block(RESIDUAL, residual_row, row, column, inside)
        x = x.to(SUM.dtype.element_ty).to(tl.float32)
    return x


@triton.jit
def affine(WEIGHT, BIAS, out, column, width, SCALES: tl.constexpr, SHIFTS: tl.constexpr):
    if SCALES:
        out *= tl.load(WEIGHT + column, column < width, 0.0).to(tl.float32)
    if SHIFTS:
        out += tl.load(BIAS + column, column < width, 0.0).to(tl.float32)
    return out


@triton.jit
def norm_forward(
    X, x_row, RESIDUAL, residual_row, WEIGHT, BIAS, OUT, SUM, MEAN, RSTD, ROW_SCALE,
    rows, width, eps,
    CENTERS: tl.constexpr, ADDS: tl.constexpr, SCALES: tl.constexpr, SHIFTS: tl.constexpr,
    QUANTIZES: tl.constexpr, FULL: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):
    eps = tl.cast(eps, tl.float32)  # Inductor passes Python floats as float64
    count = tl.cast(width, tl.float32)
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    mean = tl.zeros([ROWS, 1], tl.float32)
    if FULL:
        column = tl.arange(0, BLOCK)[None, :]
        inside = (row < rows) & (column < width)
        x = load_input(X, x_row, RESIDUAL, residual_row, SUM, row, column, inside, ADDS)
        if ADDS:
            tl.store(SUM + row * width + column, x.to(SUM.dtype.element_ty), inside)
        if CENTERS:
            mean = tl.div_rn(tl.sum(x, 1)[:, None], count)
            x = tl.where(inside, x - mean, 0.0)
        rstd = tl.rsqrt(tl.sum(x * x, 1)[:, None] / count + eps)
        out = affine(WEIGHT, BIAS, x * rstd, column, width, SCALES, SHIFTS)
        if QUANTIZES:
            scale = scale_for(tl.max(tl.where(inside, magnitude(out), 0), 1)[:, None])
            tl.store(ROW_SCALE + row, scale, row < rows)
            out = to_fp8(out, scale)
        tl.store(OUT + row * width + column, out.to(OUT.dtype.element_ty), inside)
    else:
        squares = tl.zeros([ROWS, 1], tl.float32)
        for start in range(0, width, BLOCK):
            column = (start + tl.arange(0, BLOCK))[None, :]
            inside = (row < rows) & (column < width)
            x = load_input(X, x_row, RESIDUAL, residual_row, SUM, row, column, inside, ADDS)
            if CENTERS:  # Chan's update, which merges this block's moments into the row's
                seen = tl.cast(start, tl.float32)
                added = tl.cast(tl.minimum(width - start, BLOCK), tl.float32)
                own = tl.div_rn(tl.sum(x, 1)[:, None], added)
                x = tl.where(inside, x - own, 0.0)
                gap, share = own - mean, tl.div_rn(added, seen + added)
                mean += gap * share
                squares += gap * (gap * (seen * share))
            squares += tl.sum(x * x, 1)[:, None]
        rstd = tl.rsqrt(squares / count + eps)
        for start in range(0, width, BLOCK):
            column = (start + tl.arange(0, BLOCK))[None, :]
            inside = (row < rows) & (column < width)
            x = load_input(X, x_row, RESIDUAL, residual_row, SUM, row, column, inside, ADDS)
            if ADDS:
                tl.store(SUM + row * width + column, x.to(SUM.dtype.element_ty), inside)
            out = affine(WEIGHT, BIAS, (x - mean) * rstd, column, width, SCALES, SHIFTS)
            tl.store(OUT + row * width + column, out.to(OUT.dtype.element_ty), inside)
    if CENTERS:
        tl.store(MEAN + row, mean, row < rows)
    tl.store(RSTD + row, rstd, row < rows)


@triton.jit
def load_normalized(X, x_row, MEAN, RSTD, row, column, rows, inside, CENTERS: tl.constexpr):
    x = load_block(X, x_row, row, column, inside)
    if CENTERS:
        x = tl.where(inside, x - tl.load(MEAN + row, row < rows, 0.0), 0.0)
    rstd = tl.load(RSTD + row, row < rows, 0.0)
    return x * rstd, rstd


@triton.jit
def norm_backward_sums(
    X, x_row, GRAD, grad_row, WEIGHT, MEAN, RSTD, SUMS, rows, width,
    CENTERS: tl.constexpr, SCALES: tl.constexpr, BLOCK: tl.constexpr,
):
    """Compute the two sums over a row that its gradient needs, for rows wider than a block."""
    row = tl.program_id(0).to(tl.int64)
    grad_dot, grad_sum = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inside = column < width
        x_hat, _ = load_normalized(X, x_row, MEAN, RSTD, row, column, rows, inside, CENTERS)
        grad = load_block(GRAD, grad_row, row, column, inside)
        if SCALES:
            grad *= tl.load(WEIGHT + column, inside, 0.0).to(tl.float32)
        grad_dot += grad * x_hat
        grad_sum += grad
    tl.store(SUMS + row * 2, tl.sum(grad_dot, 0))
    tl.store(SUMS + row * 2 + 1, tl.sum(grad_sum, 0))


@triton.jit
def norm_backward(
    X, x_row, GRAD, grad_row, SUM_GRAD, sum_grad_row, WEIGHT, MEAN, RSTD, SUMS,
    DX, DX_COPY, DWEIGHT, DBIAS, rows, width, shares,
    CENTERS: tl.constexpr, ADDS: tl.constexpr, SCALES: tl.constexpr, COPIES: tl.constexpr,
    SUMS_WEIGHT: tl.constexpr, SUMS_BIAS: tl.constexpr,
    FULL: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):
    """Each program takes a share of the rows, and writes its part of the weights' gradients."""
    count = tl.cast(width, tl.float32)
    share = (tl.program_id(0) % shares).to(tl.int64)
    column = tl.arange(0, BLOCK)[None, :]
    if not FULL:
        column += (tl.program_id(0) // shares).to(tl.int64) * BLOCK
    if SCALES:
        weight = tl.load(WEIGHT + column, column < width, 0.0).to(tl.float32)
    dweight, dbias = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    for first in range(share * ROWS, rows, shares * ROWS):
        row = (tl.cast(first, tl.int64) + tl.arange(0, ROWS))[:, None]
        inside = (row < rows) & (column < width)
        x_hat, rstd = load_normalized(X, x_row, MEAN, RSTD, row, column, rows, inside, CENTERS)
        grad = load_block(GRAD, grad_row, row, column, inside)
        dweight += grad * x_hat
        dbias += grad
        if SCALES:
            grad *= weight
        if FULL:
            grad_dot, grad_sum = tl.sum(grad * x_hat, 1)[:, None], tl.sum(grad, 1)[:, None]
        else:
            grad_dot = tl.load(SUMS + row * 2, row < rows, 0.0)
            grad_sum = tl.load(SUMS + row * 2 + 1, row < rows, 0.0)
        if CENTERS:
            grad -= grad_sum / count
        dx = (grad - x_hat * (grad_dot / count)) * rstd
        if ADDS:
            dx += load_block(SUM_GRAD, sum_grad_row, row, column, inside)
        tl.store(DX + row * width + column, dx.to(DX.dtype.element_ty), inside)
        if COPIES:
            tl.store(DX_COPY + row * width + column, dx.to(DX_COPY.dtype.element_ty), inside)
    if SUMS_WEIGHT:
        tl.store(DWEIGHT + share * width + column, tl.sum(dweight, 0)[None, :], column < width)
    if SUMS_BIAS:
        tl.store(DBIAS + share * width + column, tl.sum(dbias, 0)[None, :], column < width)
