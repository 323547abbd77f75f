"""The device code that quantizes to fp8: a gated activation, and gradients.

Tensors are [row, column], with adjacent columns. The largest magnitude is taken over the bits of
float32 as integers. They have the same order, and a NaN, which ``tl.max`` would drop, comes last.
"""

# mypy: ignore-errors
# ruff: noqa: SIM102  (a constant condition stands apart, so that its branch is not compiled)
# fmt: off

import triton
import triton.language as tl

FP8_MAX = tl.constexpr(448.0)
TINY = tl.constexpr(2.0**-126)


@triton.jit
def magnitude(x):
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(amax):
    scale = amax.to(tl.float32, bitcast=True) / FP8_MAX
    return tl.where(scale < TINY, TINY, scale)


@triton.jit
def to_fp8(x, scale):
    """Under an infinite scale, an infinite element keeps its sign and the others become zero."""
    inverse = 1.0 / scale
    x *= tl.where(inverse < TINY, TINY, inverse)
    return tl.where(x > FP8_MAX, FP8_MAX, tl.where(x < -FP8_MAX, -FP8_MAX, x)).to(tl.float8e4nv)


@triton.jit
def load_block(base, stride, row, column, inside):
    return tl.load(base + row * stride + column, inside, 0.0).to(tl.float32)


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    """Return the activation and its derivative. Each one is x times a smooth step from 0 to 1."""
    if ACTIVATION == 1:  # silu
        step = tl.sigmoid(x)
        step_slope = step * (1.0 - step)
    elif ACTIVATION == 2:  # gelu
        step = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        step_slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    else:  # gelu through tanh
        step = tl.sigmoid(1.5957691216057308 * x * (1.0 + 0.044715 * x * x))
        step_slope = step * (1.0 - step) * 1.5957691216057308 * (1.0 + 0.134145 * x * x)
    return x * step, step + x * step_slope


@triton.jit
def load_gated(GATE, gate_row, OTHER, other_row, row, column, inside, ACTIVATION: tl.constexpr):
    gate = load_block(GATE, gate_row, row, column, inside)
    other = load_block(OTHER, other_row, row, column, inside)
    value, _ = activate(gate, ACTIVATION)
    return value * other, gate, other


@triton.jit
def row_scale(x):
    return scale_for(tl.max(magnitude(x), 1)[:, None])


@triton.jit
def gated_to_fp8(
    GATE, gate_row, OTHER, other_row, OUT, SCALE, GATE_OUT, GATE_SCALE, OTHER_OUT, OTHER_SCALE,
    rows, width,
    ACTIVATION: tl.constexpr, KEEPS: tl.constexpr,
    FULL: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):
    """A row that fits one block is read once, and a wider one twice."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    if FULL:
        column = tl.arange(0, BLOCK)[None, :]
        inside = (row < rows) & (column < width)
        x, g, o = load_gated(GATE, gate_row, OTHER, other_row, row, column, inside, ACTIVATION)
        if KEEPS:
            gate_scale = row_scale(g)
            tl.store(GATE_OUT + row * width + column, to_fp8(g, gate_scale), inside)
            other_scale = row_scale(o)
            tl.store(OTHER_OUT + row * width + column, to_fp8(o, other_scale), inside)
        scale = row_scale(x)
        tl.store(OUT + row * width + column, to_fp8(x, scale), inside)
    else:
        amax = tl.zeros([ROWS, BLOCK], tl.int32)
        gate_amax, other_amax = amax, amax
        for start in range(0, width, BLOCK):
            column = (start + tl.arange(0, BLOCK))[None, :]
            inside = (row < rows) & (column < width)
            x, g, o = load_gated(GATE, gate_row, OTHER, other_row, row, column, inside, ACTIVATION)
            amax = tl.maximum(amax, magnitude(x))
            gate_amax = tl.maximum(gate_amax, magnitude(g))
            other_amax = tl.maximum(other_amax, magnitude(o))
        scale = scale_for(tl.max(amax, 1)[:, None])
        gate_scale = scale_for(tl.max(gate_amax, 1)[:, None])
        other_scale = scale_for(tl.max(other_amax, 1)[:, None])
        for start in range(0, width, BLOCK):
            column = (start + tl.arange(0, BLOCK))[None, :]
            inside = (row < rows) & (column < width)
            x, g, o = load_gated(GATE, gate_row, OTHER, other_row, row, column, inside, ACTIVATION)
            tl.store(OUT + row * width + column, to_fp8(x, scale), inside)
            if KEEPS:
                tl.store(GATE_OUT + row * width + column, to_fp8(g, gate_scale), inside)
                tl.store(OTHER_OUT + row * width + column, to_fp8(o, other_scale), inside)
    tl.store(SCALE + row, scale, row < rows)
    if KEEPS:
        tl.store(GATE_SCALE + row, gate_scale, row < rows)
        tl.store(OTHER_SCALE + row, other_scale, row < rows)


@triton.jit
def transpose(X, OUT, rows, padded_rows, width, ACROSS: tl.constexpr, BLOCK: tl.constexpr):
    row = ((tl.program_id(0) // ACROSS).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[:, None]
    column = ((tl.program_id(0) % ACROSS).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[None, :]
    x = tl.load(X + row * width + column, (row < rows) & (column < width), 0.0)
    tl.store(OUT + column * padded_rows + row, x, (row < padded_rows) & (column < width))


@triton.jit
def quantize_tile(
    tile, row, column, is_column, is_first_column, rows, padded_rows,
    OF_WEIGHTS, OF_X, AMAX, BY_ROWS, ROW_SCALE, BY_COLUMNS, COLUMN_SCALE,
    WIDTH: tl.constexpr, FINDS_AMAX: tl.constexpr, FOR_X: tl.constexpr, FOR_WEIGHTS: tl.constexpr,
):
    """Find a tile's amax, or quantize it. `column` counts through all the gradients.

    AMAX holds the amax of each column, and then that of each row.
    """
    is_row = row < rows
    if FOR_X:
        x = tile * tl.load(OF_WEIGHTS + column, is_column, 0.0)[None, :]
        if FINDS_AMAX:
            tl.atomic_max(AMAX + WIDTH + row, tl.max(magnitude(x), 1), is_row, sem="relaxed")
        else:
            scale = scale_for(tl.load(AMAX + WIDTH + row, is_row, 0))
            place = BY_ROWS + row[:, None] * WIDTH + column[None, :]
            tl.store(place, to_fp8(x, scale[:, None]), is_row[:, None] & is_column[None, :])
            tl.store(ROW_SCALE + row, scale, is_row & is_first_column)
    if FOR_WEIGHTS:
        x = tile * tl.load(OF_X + row, is_row, 0.0)[:, None]
        if FINDS_AMAX:
            tl.atomic_max(AMAX + column, tl.max(magnitude(x), 0), is_column, sem="relaxed")
        else:
            scale = scale_for(tl.load(AMAX + column, is_column, 0))
            place = BY_COLUMNS + column[None, :].to(tl.int64) * padded_rows + row[:, None]
            inside = (row < padded_rows)[:, None] & is_column[None, :]
            tl.store(place, to_fp8(x, scale[None, :]), inside)
            tl.store(COLUMN_SCALE + column, scale, is_column & (tl.min(row, 0) == 0))


@triton.jit
def gradients_to_fp8(
    A, a_row, B, b_row, C, c_row, B_SCALE, C_SCALE, rows, padded_rows,
    OF_WEIGHTS, OF_X, AMAX, BY_ROWS, ROW_SCALE, BY_COLUMNS, COLUMN_SCALE,
    A_WIDTH: tl.constexpr, B_WIDTH: tl.constexpr, C_WIDTH: tl.constexpr, WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr, HALF: tl.constexpr,
    FINDS_AMAX: tl.constexpr, FOR_X: tl.constexpr, FOR_WEIGHTS: tl.constexpr,
    ACROSS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):
    """One launch finds the amax of each row and column, and a second one quantizes by both.

    A, B and C are gradients to concatenate. With an activation they are its gradient, and its gate
    and other factor in fp8. The gradients of those two are computed here and never stored.
    """
    row = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    block = tl.program_id(0) % ACROSS
    base, stride = A, tl.cast(a_row, tl.int64)
    start, before, width = block * BLOCK, tl.cast(0, tl.int32), tl.cast(A_WIDTH, tl.int32)
    if B_WIDTH > 0:
        if start >= width:
            start -= (A_WIDTH + BLOCK - 1) // BLOCK * BLOCK
            base, stride = B, tl.cast(b_row, tl.int64)
            before, width = before + A_WIDTH, tl.cast(B_WIDTH, tl.int32)
    if C_WIDTH > 0:
        if start >= width:
            start -= (B_WIDTH + BLOCK - 1) // BLOCK * BLOCK
            base, stride = C, tl.cast(c_row, tl.int64)
            before, width = before + B_WIDTH, tl.cast(C_WIDTH, tl.int32)
    column = start + tl.arange(0, BLOCK)
    is_column = column < width
    inside = (row < rows)[:, None] & is_column[None, :]
    tile = load_block(base, stride, row[:, None], column[None, :], inside)
    if ACTIVATION > 0:
        gate = load_block(B, b_row, row[:, None], column[None, :], inside)
        value, slope = activate(gate * tl.load(B_SCALE + row, row < rows, 0.0)[:, None], ACTIVATION)
        quantize_tile(
            tile * value, row, column + (1 - HALF) * A_WIDTH, is_column, False, rows, padded_rows,
            OF_WEIGHTS, OF_X, AMAX, BY_ROWS, ROW_SCALE, BY_COLUMNS, COLUMN_SCALE,
            WIDTH, FINDS_AMAX, FOR_X, FOR_WEIGHTS,
        )
        other = load_block(C, c_row, row[:, None], column[None, :], inside)
        tile *= slope * (other * tl.load(C_SCALE + row, row < rows, 0.0)[:, None])
        before += HALF * A_WIDTH
    quantize_tile(
        tile, row, column + before, is_column, block == 0, rows, padded_rows,
        OF_WEIGHTS, OF_X, AMAX, BY_ROWS, ROW_SCALE, BY_COLUMNS, COLUMN_SCALE,
        WIDTH, FINDS_AMAX, FOR_X, FOR_WEIGHTS,
    )
