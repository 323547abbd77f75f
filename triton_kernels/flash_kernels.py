"""The device code of flash attention: ``dropout(softmax(scale * q @ k.T + mask)) @ v``.

Tensors are [batch, head, position, feature], with adjacent features. Each comes with its first
three strides. No kernel uses atomics, so results are the same on every run.

Without a mask, scores are in units of log 2 and a row's statistic is its log-sum-exp. A mask can
hold float32's minimum, which overflows in those units and would absorb the logarithm of the sum.
So with one, scores stay in natural units and each row's maximum is saved by itself.

An integer argument that equals 1 arrives as a constant, and so has no methods.
"""

# mypy: ignore-errors
# fmt: off

import triton
import triton.language as tl

NO_MASK, BOOLEAN, ADDITIVE = (tl.constexpr(kind) for kind in range(3))
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def tile(rows, stride, length, width, BLOCK: tl.constexpr, PADDED: tl.constexpr):
    """Return the offsets of whole rows, and the mask of those that are in bounds."""
    features = tl.arange(0, BLOCK)[None, :]
    inside = rows[:, None] < length
    if PADDED:
        inside = inside & (features < width)
    return rows[:, None] * stride + features, inside


@triton.jit
def load_rows(
    base, rows, stride, length, width, BLOCK: tl.constexpr, PADDED: tl.constexpr, LOW: tl.constexpr
):
    offsets, inside = tile(rows, stride, length, width, BLOCK, PADDED)
    return tl.load(base + offsets, inside, 0.0).to(LOW)


@triton.jit
def store_rows(base, rows, stride, length, width, value, BLOCK: tl.constexpr, PADDED: tl.constexpr):
    offsets, inside = tile(rows, stride, length, width, BLOCK, PADDED)
    tl.store(base + offsets, value.to(base.dtype.element_ty), inside)


@triton.jit
def scores(
    qk, m, n, MASK, mask_at, mask_m, mask_n, queries, keys, scale,
    KIND: tl.constexpr, CAUSAL: tl.constexpr, EDGE: tl.constexpr,
):
    """Scale and mask `qk`. `m` and `n` are a column and a row of positions, in either order."""
    if KIND == NO_MASK:
        s = qk * (scale * LOG2_E)
    else:
        given = tl.load(MASK + mask_at + (m * mask_m + n * mask_n), (m < queries) & (n < keys), 0)
        if KIND == ADDITIVE:
            s = qk * scale + given.to(tl.float32)
        else:
            s = tl.where(given != 0, qk * scale, float("-inf"))
    if EDGE:
        visible = n < keys
        if CAUSAL:
            visible = visible & (n <= m)
        s = tl.where(visible, s, float("-inf"))
    return s


@triton.jit
def dropout_keeps(seed, head, m, n, dropout):
    """Return dropout's mask. It depends only on the position, so all kernels draw the same."""
    zero = (m * 0 + n * 0).to(tl.uint32)
    bits, _, _, _ = tl.philox(
        seed, zero + n.to(tl.uint32), zero + m.to(tl.uint32), zero + head.to(tl.uint32), zero, 7
    )
    return (bits >> 8).to(tl.float32) >= dropout * 16777216.0


@triton.jit
def probabilities(s, log_sum, row_max, KIND: tl.constexpr):
    if KIND != NO_MASK:
        # Beside a huge mask, a score that is recomputed may round to above the saved maximum.
        s = tl.minimum(s - row_max, 0.0) * LOG2_E
    return tl.exp2(s - log_sum)


@triton.jit
def key_ranges(first, keys, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, CAUSAL: tl.constexpr):
    """Return where the key tiles that need no bounds or causal mask end, and where all end."""
    if CAUSAL:
        whole = tl.minimum(first, keys) // BLOCK_N * BLOCK_N
        end = tl.minimum(first + BLOCK_M, keys)
    else:
        whole = keys // BLOCK_N * BLOCK_N
        end = keys
    return whole, end


@triton.jit
def attention_forward(
    Q, q_b, q_h, q_m, K, k_b, k_h, k_n, V, v_b, v_h, v_n, MASK, mask_b, mask_h, mask_m, mask_n,
    SEED, OUT, out_b, out_h, out_m, LOG_SUM, ROW_MAX,
    heads, group, queries, keys, width, v_width, scale, dropout, keep_scale,
    LOW: tl.constexpr, INDEX: tl.constexpr, KIND: tl.constexpr, CAUSAL: tl.constexpr,
    DROPS: tl.constexpr, PADDED: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):
    # Inductor passes Python floats as float64.
    scale = tl.cast(scale, tl.float32)
    dropout, keep_scale = tl.cast(dropout, tl.float32), tl.cast(keep_scale, tl.float32)
    blocks = (queries + BLOCK_M - 1) // BLOCK_M
    head = (tl.program_id(0) // blocks).to(tl.int64)
    first = (blocks - 1 - tl.program_id(0) % blocks) * BLOCK_M  # the longest causal rows go first
    b, h = head // heads, head % heads
    m = (first + tl.arange(0, BLOCK_M)).to(INDEX)
    K += b * k_b + h // group * k_h
    V += b * v_b + h // group * v_h
    mask_at = b * mask_b + h * mask_h
    if DROPS:
        seed = tl.load(SEED)

    q = load_rows(Q + b * q_b + h * q_h, m, q_m, queries, width, BLOCK_D, PADDED, LOW)
    row_max = tl.full([BLOCK_M], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    out = tl.zeros([BLOCK_M, BLOCK_V], tl.float32)
    whole, end = key_ranges(first, keys, BLOCK_M, BLOCK_N, CAUSAL)
    for EDGE in tl.static_range(2):
        for start in range(whole if EDGE else 0, end if EDGE else whole, BLOCK_N):
            n = (start + tl.arange(0, BLOCK_N)).to(INDEX)
            k = load_rows(K, n, k_n, keys, width, BLOCK_D, PADDED, LOW)
            s = scores(
                tl.dot(q, tl.trans(k)), m[:, None], n[None, :], MASK, mask_at, mask_m, mask_n,
                queries, keys, scale, KIND, CAUSAL, EDGE,
            )
            new_max = tl.maximum(row_max, tl.max(s, 1))
            if KIND == NO_MASK:
                p, rescale = tl.exp2(s - new_max[:, None]), tl.exp2(row_max - new_max)
            else:
                shift = tl.where(new_max == float("-inf"), 0.0, new_max)
                p = tl.exp2((s - shift[:, None]) * LOG2_E)
                rescale = tl.exp2((row_max - shift) * LOG2_E)
            row_max, total = new_max, total * rescale + tl.sum(p, 1)
            if DROPS:
                p = tl.where(dropout_keeps(seed, head, m[:, None], n[None, :], dropout), p, 0.0)
            v = load_rows(V, n, v_n, keys, v_width, BLOCK_V, PADDED, LOW)
            out = tl.dot(p.to(LOW), v, out * rescale[:, None])

    # A row that sees no key gives zeros, and no gradient.
    row_max, total = tl.where(total == 0, 0.0, row_max), tl.where(total == 0, 1.0, total)
    out = out * (keep_scale / total)[:, None]
    store_rows(OUT + b * out_b + h * out_h, m, out_m, queries, v_width, out, BLOCK_V, PADDED)
    if KIND == NO_MASK:
        tl.store(LOG_SUM + head * queries + m, row_max + tl.log2(total), m < queries)
    else:
        tl.store(LOG_SUM + head * queries + m, tl.log2(total), m < queries)
        tl.store(ROW_MAX + head * queries + m, row_max, m < queries)


@triton.jit
def attention_backward_queries(
    Q, q_b, q_h, q_m, K, k_b, k_h, k_n, V, v_b, v_h, v_n, MASK, mask_b, mask_h, mask_m, mask_n,
    SEED, OUT, out_b, out_h, out_m, GRAD, grad_b, grad_h, grad_m, LOG_SUM, ROW_MAX, DELTA,
    DQ, dq_b, dq_h, dq_m, DS,
    heads, group, queries, keys, width, v_width, scale, dropout, keep_scale,
    LOW: tl.constexpr, INDEX: tl.constexpr, KIND: tl.constexpr, CAUSAL: tl.constexpr,
    DROPS: tl.constexpr, PADDED: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr,
    STORES_DS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):
    """Writes the queries' gradient, and for each row ``delta = sum(grad * out)``."""
    scale = tl.cast(scale, tl.float32)
    dropout, keep_scale = tl.cast(dropout, tl.float32), tl.cast(keep_scale, tl.float32)
    blocks = (queries + BLOCK_M - 1) // BLOCK_M
    head = (tl.program_id(0) // blocks).to(tl.int64)
    first = (blocks - 1 - tl.program_id(0) % blocks) * BLOCK_M
    b, h = head // heads, head % heads
    m = (first + tl.arange(0, BLOCK_M)).to(INDEX)
    K += b * k_b + h // group * k_h
    V += b * v_b + h // group * v_h
    GRAD += b * grad_b + h * grad_h
    OUT += b * out_b + h * out_h
    mask_at = b * mask_b + h * mask_h
    if DROPS:
        seed = tl.load(SEED)

    grad = load_rows(GRAD, m, grad_m, queries, v_width, BLOCK_V, PADDED, LOW)
    out = load_rows(OUT, m, out_m, queries, v_width, BLOCK_V, PADDED, tl.float32)
    delta = tl.sum(grad.to(tl.float32) * out, 1)
    tl.store(DELTA + head * queries + m, delta, m < queries)
    q = load_rows(Q + b * q_b + h * q_h, m, q_m, queries, width, BLOCK_D, PADDED, LOW)
    log_sum = tl.load(LOG_SUM + head * queries + m, m < queries, 0.0)
    row_max = log_sum
    if KIND != NO_MASK:
        row_max = tl.load(ROW_MAX + head * queries + m, m < queries, 0.0)

    dq = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    whole, end = key_ranges(first, keys, BLOCK_M, BLOCK_N, CAUSAL)
    for EDGE in tl.static_range(2):
        for start in range(whole if EDGE else 0, end if EDGE else whole, BLOCK_N):
            n = (start + tl.arange(0, BLOCK_N)).to(INDEX)
            k = load_rows(K, n, k_n, keys, width, BLOCK_D, PADDED, LOW)
            v = load_rows(V, n, v_n, keys, v_width, BLOCK_V, PADDED, LOW)
            s = scores(
                tl.dot(q, tl.trans(k)), m[:, None], n[None, :], MASK, mask_at, mask_m, mask_n,
                queries, keys, scale, KIND, CAUSAL, EDGE,
            )
            p = probabilities(s, log_sum[:, None], row_max[:, None], KIND)
            dp = tl.dot(grad, tl.trans(v))
            if DROPS:
                kept = dropout_keeps(seed, head, m[:, None], n[None, :], dropout)
                dp = tl.where(kept, dp * keep_scale, 0.0)
            ds = p * (dp - delta[:, None])
            if STORES_DS:
                at = (head * queries + m[:, None]) * keys + n[None, :]
                tl.store(DS + at, ds, (m[:, None] < queries) & (n[None, :] < keys))
            dq = tl.dot(ds.to(LOW), k, dq)
    store_rows(DQ + b * dq_b + h * dq_h, m, dq_m, queries, width, dq * scale, BLOCK_D, PADDED)


@triton.jit
def attention_backward_keys(
    Q, q_b, q_h, q_m, K, k_b, k_h, k_n, V, v_b, v_h, v_n, MASK, mask_b, mask_h, mask_m, mask_n,
    SEED, GRAD, grad_b, grad_h, grad_m, LOG_SUM, ROW_MAX, DELTA,
    DK, dk_b, dk_h, dk_n, DV, dv_b, dv_h, dv_n,
    heads, group, queries, keys, width, v_width, scale, dropout, keep_scale,
    LOW: tl.constexpr, INDEX: tl.constexpr, KIND: tl.constexpr, CAUSAL: tl.constexpr,
    DROPS: tl.constexpr, PADDED: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):
    """Writes the gradients of keys and values, summed over the query heads of their group.

    Tiles are [key, query]. A query past the end has a zero gradient and so adds nothing.
    """
    scale = tl.cast(scale, tl.float32)
    dropout, keep_scale = tl.cast(dropout, tl.float32), tl.cast(keep_scale, tl.float32)
    blocks = (keys + BLOCK_N - 1) // BLOCK_N
    shared = (tl.program_id(0) // blocks).to(tl.int64)
    first = tl.program_id(0) % blocks * BLOCK_N
    b, g = shared // (heads // group), shared % (heads // group)
    n = (first + tl.arange(0, BLOCK_N)).to(INDEX)
    if DROPS:
        seed = tl.load(SEED)

    k = load_rows(K + b * k_b + g * k_h, n, k_n, keys, width, BLOCK_D, PADDED, LOW)
    v = load_rows(V + b * v_b + g * v_h, n, v_n, keys, v_width, BLOCK_V, PADDED, LOW)
    dk = tl.zeros([BLOCK_N, BLOCK_D], tl.float32)
    dv = tl.zeros([BLOCK_N, BLOCK_V], tl.float32)
    lowest = first // BLOCK_M * BLOCK_M if CAUSAL else 0
    for member in range(group):
        h = g * group + member
        head = b * heads + h
        for start in range(lowest, queries, BLOCK_M):
            m = (start + tl.arange(0, BLOCK_M)).to(INDEX)
            q = load_rows(Q + b * q_b + h * q_h, m, q_m, queries, width, BLOCK_D, PADDED, LOW)
            s = scores(
                tl.dot(k, tl.trans(q)), m[None, :], n[:, None], MASK, b * mask_b + h * mask_h,
                mask_m, mask_n, queries, keys, scale, KIND, CAUSAL, True,
            )
            log_sum = tl.load(LOG_SUM + head * queries + m, m < queries, 0.0)
            row_max = log_sum
            if KIND != NO_MASK:
                row_max = tl.load(ROW_MAX + head * queries + m, m < queries, 0.0)
            p = probabilities(s, log_sum[None, :], row_max[None, :], KIND)
            grad = load_rows(
                GRAD + b * grad_b + h * grad_h, m, grad_m, queries, v_width, BLOCK_V, PADDED, LOW
            )
            dp = tl.dot(v, tl.trans(grad))
            if DROPS:
                kept = dropout_keeps(seed, head, m[None, :], n[:, None], dropout)
                dp = tl.where(kept, dp * keep_scale, 0.0)
                dv = tl.dot(tl.where(kept, p, 0.0).to(LOW), grad, dv)
            else:
                dv = tl.dot(p.to(LOW), grad, dv)
            ds = p * (dp - tl.load(DELTA + head * queries + m, m < queries, 0.0)[None, :])
            dk = tl.dot(ds.to(LOW), q, dk)
    store_rows(DK + b * dk_b + g * dk_h, n, dk_n, keys, width, dk * scale, BLOCK_D, PADDED)
    store_rows(DV + b * dv_b + g * dv_h, n, dv_n, keys, v_width, dv * keep_scale, BLOCK_V, PADDED)
