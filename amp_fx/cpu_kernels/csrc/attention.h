// softmax(q * k^T * scale + mask) * v in cache-sized blocks, forward and backward. Scores, softmax
// and all sums are float32. The scratch memory is linear in the number of keys.

namespace {

struct Attention {
  Int threads, half, batches, heads, key_heads, queries, keys, width, causal;
  uint64_t seed;
  double scale, dropout;
  Tensor q, k, v, mask, out, lse;  // lse is [batch, head, query, 1]
  Tensor d_out, d_q, d_k, d_v;
};

constexpr Int QUERY_BLOCK = 48, KEY_BLOCK = 512, SCORE_STRIDE = KEY_BLOCK + 16;

// One query's row of scores within a block of keys.
class Row {
 public:
  INLINE Row(const Attention& p, Int batch, Int head, Int query, Span keys)
      : visible(p.causal ? std::min(keys.count, query + 1 - keys.begin) : keys.count),
        scale_(all(p.scale)),
        mask_(p.mask.data ? p.mask.matrix(batch, head).at(query, keys.begin) : nullptr),
        mask_is_half_(p.mask.half),
        drops_(p.dropout > 0),
        first_key_(keys.begin) {
    if (!drops_) return;
    uint64_t state = p.seed + ((batch * p.heads + head) * p.queries + query) * 0x9e3779b97f4a7c15;
    state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9;  // SplitMix64
    state = (state ^ state >> 27) * 0x94d049bb133111eb;
    stream_ = state ^ state >> 31;
    threshold_ = uint32_t(p.dropout * 4294967296.0);
    keep_scale_ = 1 / (1 - p.dropout);
  }

  // The masked scores of 16 keys, from their dot products with the query.
  INLINE Vec scores(const float* products, Int j) const {
    Vec x = _mm512_load_ps(products + j) * scale_;
    __mmask16 lanes = j + 16 <= visible ? 0xffff : first(visible - j);
    if (mask_) x += load(mask_ + j * (mask_is_half_ ? 2 : 4), mask_is_half_, lanes);
    return _mm512_mask_mov_ps(all(-INF), lanes, x);
  }

  // Turns `end` dot products into masked scores, and returns the largest of these and `least`.
  INLINE float to_scores(float* products, Int end, float least) const {
    Vec top = all(least), x[4];
    Int at = 0;
    for (; at + 64 <= visible; at += 64) {
      EACH_OF(4) x[j] = _mm512_load_ps(products + at + 16 * j) * scale_;
      if (mask_) EACH_OF(4) x[j] += load(mask_ + (at + 16 * j) * (mask_is_half_ ? 2 : 4), mask_is_half_, 0xffff);
      EACH_OF(4) _mm512_store_ps(products + at + 16 * j, x[j]);
      top = _mm512_max_ps(_mm512_max_ps(_mm512_max_ps(x[0], x[1]), _mm512_max_ps(x[2], x[3])), top);
    }
    for (; at < end; at += 32) {
      EACH_OF(2) _mm512_store_ps(products + at + 16 * j, x[j] = scores(products, at + 16 * j));
      top = _mm512_max_ps(_mm512_max_ps(x[0], x[1]), top);
    }
    return _mm512_reduce_max_ps(top);
  }

  // Dropout hashes the position, so backward finds the same keys without a stored mask.
  INLINE Vec dropped(Vec x, Int j) const {
    if (!drops_) return x;
    using Bits = uint32_t __attribute__((vector_size(64)));
    Bits bits = Bits{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} + uint32_t(first_key_ + j + stream_);
    bits = (bits ^ bits >> 16) * 0x7feb352d ^ uint32_t(stream_ >> 32);
    bits = (bits ^ bits >> 15) * 0x846ca68b;
    bits = (bits ^ bits >> 16) * 0x9e3779b1;
    __mmask16 kept = _mm512_cmpge_epu32_mask(__m512i(bits), _mm512_set1_epi32(threshold_));
    return _mm512_maskz_mul_ps(kept, x, all(keep_scale_));
  }

  const Int visible;

 private:
  const Vec scale_;
  const char* const mask_;
  const bool mask_is_half_, drops_;
  const Int first_key_;
  uint64_t stream_ = 0;
  uint32_t threshold_ = 0;
  float keep_scale_ = 1;
};

INLINE Vec exp_of(Vec x) { return exp2(x * LOG2E); }

// Stores 32 floats as a left operand.
INLINE void store_words(Word* row, Int j, bool half, Vec low, Vec high) {
  if (half) return _mm512_store_ps(row + j / 2, downcast_pair(low, high));
  _mm512_store_ps(row + j, low);
  _mm512_store_ps(row + j + 16, high);
}

// c[rows, columns] (+)= a * b, over the panels of b.
inline void panel_matmul(bool half, Int rows, Int columns, Int words, Block a, Block b, float* c,
                          Int c_stride, bool accumulate) {
  for (Int j = 0; j < columns; j += PANEL)
    tile_matmul(half, rows, round_up(std::min(PANEL, columns - j), 16), words, a.data, a.stride,
                 b.data + j / PANEL * b.stride, c + j, c_stride, accumulate);
}

inline void store_row(Tensor target, Int row, const float* source, Int count, float factor) {
  for (Int d = 0; d < count; d += 16)
    store(target.at(row, d), target.half, first(count - d), _mm512_load_ps(source + d) * factor);
}

// Returns the position from which all keys are masked for a block of queries. Causal
// and padding masks often arrive as tensors.
inline Int key_limit(const Attention& p, Int batch, Int head, Span queries) {
  Int limit = p.causal ? std::min(p.keys, queries.begin + queries.count) : p.keys;
  if (!p.mask.data) return limit;
  const Tensor mask = p.mask.matrix(batch, head).from(queries.begin, 0);
  for (Int begin; (begin = (limit - 1) / 16 * 16) > 0; limit = begin)
    for (Int i = mask.stride[2] ? queries.count - 1 : 0; i >= 0; i--) {
      const __mmask16 lanes = first(limit - begin);
      const Vec added = load(mask.at(i, begin), mask.half, lanes);
      if (_mm512_mask_cmp_ps_mask(lanes, added, all(-INF), _CMP_NEQ_UQ)) return limit;
    }
  return limit;
}

void attention_forward(const Attention& p) {
  const bool half = p.half;
  const Int per_word = half ? 2 : 1, group = p.heads / p.key_heads, padded = round_up(p.width, 16);
  const Packed q_shape(half, QUERY_BLOCK, p.width), k_shape(half, p.keys, p.width);
  const Packed v_shape(half, p.width, p.keys);
  const Int weight_stride = KEY_BLOCK / per_word + 16;

  // A thread packs the keys of each head that it meets, so tasks are as long as balance allows.
  const Int blocks = ceil_div(p.queries, QUERY_BLOCK), wanted = p.threads == 1 ? 1 : 8 * p.threads;
  const Int pieces = std::min(blocks, ceil_div(wanted, p.batches * p.heads));
  // Where heads are many, a thread takes several in a row, and fetches the next one as it goes.
  const Int count = p.batches * p.heads * pieces, run = ceil_div(count, 16 * p.threads);
  in_parallel(p.threads, ceil_div(count, run), [&](Tasks& tasks) {
    Word *q, *k, *v, *weights;
    float *scores, *sums;
    own_scratch.split(std::pair(&q, q_shape.left_size()), std::pair(&k, k_shape.right_size()),
                      std::pair(&v, v_shape.right_size()), std::pair(&sums, QUERY_BLOCK * padded),
                      std::pair(&scores, QUERY_BLOCK * SCORE_STRIDE),
                      std::pair(&weights, QUERY_BLOCK * weight_stride));
    Int packed_head = -1;
    for (Int task = -1; tasks.next_in_run(task, run) && task < count;) {
      const Int batch = task / pieces / p.heads, head = task / pieces % p.heads;
      const Int next_batch = batch + (head + 1) / p.heads, next_head = (head + 1) % p.heads;
      const Tensor ahead[] = {p.out.matrix(batch, head), p.q.matrix(next_batch, next_head),
                              p.k.matrix(next_batch, next_head / group), p.v.matrix(next_batch, next_head / group)};
      if (Int id = batch * p.key_heads + head / group; id != packed_head) {
        k_shape.right(k, p.k.matrix(batch, head / group), p.keys);
        v_shape.right(v, p.v.matrix(batch, head / group).transposed(), p.width);
        packed_head = id;
      }
      for (Int block = task % pieces; block < blocks; block += pieces) {
        const Span queries{block * QUERY_BLOCK, std::min(QUERY_BLOCK, p.queries - block * QUERY_BLOCK)};
        q_shape.left(q, p.q.matrix(batch, head).from(queries.begin, 0), queries.count);
        float largest[QUERY_BLOCK], total[QUERY_BLOCK] = {};
        std::fill_n(largest, QUERY_BLOCK, -INF);
        for (Int key = 0, limit = key_limit(p, batch, head, queries); key < limit; key += KEY_BLOCK) {
          const Span keys{key, std::min(KEY_BLOCK, limit - key)};
          const Int words = round_up(words_of(keys.count, half), 8), end = round_up(keys.count, 32);
          panel_matmul(half, queries.count, keys.count, q_shape.words, {q, q_shape.row_stride()},
                        block_of_right(k, k_shape, keys, {0, 0}), scores, SCORE_STRIDE, false);
          float before[QUERY_BLOCK];
          for (Int i = 0; i < queries.count; i++) {
            const Row row(p, batch, head, queries.begin + i, keys);
            largest[i] = row.to_scores(scores + i * SCORE_STRIDE, end, before[i] = largest[i]);
          }
          for (Int i = 0; i < queries.count; i++) {
            const Row row(p, batch, head, queries.begin + i, keys);
            const float* s = scores + i * SCORE_STRIDE;
            const float shift = largest[i] == -INF ? 0 : largest[i];
            for (Int at = 0; !key && at < p.width * p.q.size(); at += 64)
              EACH_OF(4) prefetch(ahead[j].at(queries.begin + i) + at);
            Vec sum = all(0);
            auto weigh = [&]<int Count>(Int at) __attribute__((always_inline)) {
              Vec x[Count];
              EACH_OF(Count) x[j] = (_mm512_load_ps(s + at + 16 * j) - shift) * LOG2E;
              exp2(x);
              EACH_OF(Count / 2) sum += x[2 * j] + x[2 * j + 1];
              if (p.dropout > 0) EACH_OF(Count) x[j] = row.dropped(x[j], at + 16 * j);
              EACH_OF(Count / 2) store_words(weights + i * weight_stride, at + 32 * j, half, x[2 * j], x[2 * j + 1]);
            };
            Int at = 0;
            for (; at + 128 <= end; at += 128) weigh.template operator()<8>(at);
            for (; at < end; at += 32) weigh.template operator()<2>(at);
            if (key > 0 && before[i] != largest[i]) {
              const Vec factor = exp_of(all(before[i] - shift));
              total[i] *= factor[0];
              for (float* at = sums + i * padded; at < sums + (i + 1) * padded; at += 16)
                _mm512_store_ps(at, _mm512_load_ps(at) * factor);
            }
            total[i] += _mm512_reduce_add_ps(sum);
          }
          panel_matmul(half, queries.count, p.width, words, {weights, weight_stride},
                        block_of_right(v, v_shape, {0, 0}, {key / per_word, 0}), sums, padded, key > 0);
        }
        const Tensor out = p.out.matrix(batch, head), lse = p.lse.matrix(batch, head);
        float logs[QUERY_BLOCK];
        for (Int i = 0; i < queries.count; i += 16) _mm512_storeu_ps(logs + i, log(_mm512_loadu_ps(total + i)));
        for (Int i = 0; i < queries.count; i++) {
          const bool masked = total[i] == 0;  // such a row gives zeros, as PyTorch's kernel does
          store_row(out, queries.begin + i, sums + i * padded, p.width, masked ? 0 : 1 / total[i]);
          *(float*)lse.at(queries.begin + i) = masked ? 0 : largest[i] + logs[i];
        }
      }
    }
  });
}

// Stores sums that are laid out as [key / PANEL][width][key % PANEL] as [key][width].
inline void store_transposed(Tensor target, const float* sums, Int keys, Int width, float factor) {
  Vec block[16];
  for (Int j = 0; j < keys; j += 16)
    for (Int d = 0; d < width; d += 16) {
      const float* at = sums + (j / PANEL * width + d) * PANEL + j % PANEL;
      for (int r = 0; r < 16; r++) block[r] = d + r < width ? _mm512_load_ps(at + r * PANEL) : all(0);
      transpose(block);
      for (int r = 0; r < std::min<Int>(16, keys - j); r++)
        store(target.at(j + r, d), target.half, first(width - d), block[r] * factor);
    }
}

// In a log-sum-exp of this size, float32 has lost part of the logarithm of the row's sum. A row that
// is masked everywhere with -1e9 has lost all of it.
constexpr float COARSE_LSE = 256;

// The gradients of k and v are summed transposed, so that no block of scores has to be. With too few
// heads for the threads, each head's blocks of queries are split among threads, whose sums are added.
void attention_backward(const Attention& p) {
  constexpr Int ROWS = 64, COLUMNS = 256, STRIDE = COLUMNS + 16;
  const bool half = p.half;
  const Int per_word = half ? 2 : 1, group = p.heads / p.key_heads, padded = round_up(p.width, 16);
  const Packed rows_shape(half, ROWS, p.width), by_key(half, p.keys, p.width), by_width(half, p.width, p.keys);
  const Int sums_size = round_up(p.keys, PANEL) * p.width, left_stride = COLUMNS / per_word + 16;
  const Int wholes = p.batches * p.key_heads, blocks = ceil_div(p.queries, ROWS);
  const Int pieces = std::clamp<Int>(p.threads / wholes, 1, group * blocks);
  float* const shares = pieces > 1 ? (float*)shared_scratch.take(wholes * pieces * 2 * sums_size) : nullptr;
  auto store_sums = [&](Int whole, const float* d_k, const float* d_v) {
    const Int batch = whole / p.key_heads, key_head = whole % p.key_heads;
    store_transposed(p.d_k.matrix(batch, key_head), d_k, p.keys, p.width, p.scale);
    store_transposed(p.d_v.matrix(batch, key_head), d_v, p.keys, p.width, 1);
  };
  in_parallel(p.threads, wholes * pieces, [&](Tasks& tasks) {
    Word *k, *v, *k_across, *q, *d_out, *q_across, *d_out_across, *as_left, *as_right;
    float *weights, *d_scores, *d_q, *d_k, *d_v;
    const Int across_size = Packed(half, p.width, ROWS).left_size();
    own_scratch.split(
        std::pair(&k, by_key.right_size()), std::pair(&v, by_key.right_size()),
        std::pair(&k_across, by_width.right_size()), std::pair(&q, rows_shape.left_size()),
        std::pair(&d_out, rows_shape.left_size()), std::pair(&q_across, across_size),
        std::pair(&d_out_across, across_size), std::pair(&as_left, ROWS * left_stride),
        std::pair(&as_right, ROWS * COLUMNS), std::pair(&weights, ROWS * STRIDE),
        std::pair(&d_scores, ROWS * STRIDE), std::pair(&d_q, ROWS * padded),
        std::pair(&d_k, sums_size), std::pair(&d_v, sums_size));
    for (Int task; tasks.next(task);) {
      const Int batch = task / pieces / p.key_heads, key_head = task / pieces % p.key_heads;
      if (shares) d_k = shares + task * 2 * sums_size, d_v = d_k + sums_size;
      by_key.right(k, p.k.matrix(batch, key_head), p.keys);
      by_key.right(v, p.v.matrix(batch, key_head), p.keys);
      by_width.right(k_across, p.k.matrix(batch, key_head).transposed(), p.width);
      std::fill_n(d_k, sums_size, 0), std::fill_n(d_v, sums_size, 0);
      for (Int block = task % pieces; block < group * blocks; block += pieces) {
        const Int head = key_head * group + block / blocks, query = block % blocks * ROWS;
        const Span queries{query, std::min(ROWS, p.queries - query)};
        auto rows_of = [&](const Tensor& whole) { return whole.matrix(batch, head).from(query, 0); };
        const Tensor q_rows = rows_of(p.q), g_rows = rows_of(p.d_out), out_rows = rows_of(p.out);
        const Packed across(half, p.width, queries.count);
        rows_shape.left(q, q_rows, queries.count), rows_shape.left(d_out, g_rows, queries.count);
        across.left(q_across, q_rows.transposed(), p.width);
        across.left(d_out_across, g_rows.transposed(), p.width);
        float delta[ROWS];
        for (Int i = 0; i < queries.count; i++) {
          Vec sum = all(0);
          for (Int d = 0; d < p.width; d += 16)
            sum = fma(load(g_rows.at(i, d), g_rows.half, first(p.width - d)),
                      load(out_rows.at(i, d), out_rows.half, first(p.width - d)), sum);
          delta[i] = _mm512_reduce_add_ps(sum);
        }
        const Int limit = key_limit(p, batch, head, queries);
        auto with_keys = [&](Span keys, const Word* a, const Word* b, float* c) {
          panel_matmul(half, queries.count, keys.count, rows_shape.words, {a, rows_shape.row_stride()},
                        block_of_right(b, by_key, keys, {0, 0}), c, STRIDE, false);
        };
        // A row whose lse is coarse has its weights summed again, and is divided by that sum.
        float lse[ROWS], total[ROWS];
        bool any_coarse = false;
        auto is_coarse = [&](Int i) { return lse[i] > COARSE_LSE || lse[i] < -COARSE_LSE; };
        for (Int i = 0; i < queries.count; i++) {
          lse[i] = rows_of(p.lse).value(i, 0);
          total[i] = !is_coarse(i), any_coarse |= is_coarse(i);
        }
        for (Int key = 0; any_coarse && key < limit; key += COLUMNS) {
          const Span keys{key, std::min(COLUMNS, limit - key)};
          with_keys(keys, q, k, weights);
          for (Int i = 0; i < queries.count; i++) {
            const Row row(p, batch, head, query + i, keys);
            for (Int j = 0; j < keys.count && is_coarse(i); j += 16)
              total[i] += _mm512_reduce_add_ps(exp_of(row.scores(weights + i * STRIDE, j) - lse[i]));
          }
        }
        for (Int key = 0; key < limit; key += COLUMNS) {
          const Span keys{key, std::min(COLUMNS, limit - key)};
          with_keys(keys, q, k, weights), with_keys(keys, d_out, v, d_scores);
          for (Int i = 0; i < queries.count; i++) {
            const Row row(p, batch, head, query + i, keys);
            const float shift = lse[i], share = total[i] == 0 ? 0 : 1 / total[i];
            float *w = weights + i * STRIDE, *d = d_scores + i * STRIDE;
            auto step = [&](Int j) __attribute__((always_inline)) {
              Vec weight = exp_of(row.scores(w, j) - shift) * share, kept = row.dropped(weight, j);
              Vec d_weight = _mm512_maskz_load_ps(first(row.visible - j), d + j);
              Vec result = kept * d_weight - weight * delta[i];
              _mm512_store_ps(w + j, kept), _mm512_store_ps(d + j, result);
              return result;
            };
            for (Int j = 0; j < keys.count; j += 32)
              store_words(as_left + i * left_stride, j, half, step(j), step(j + 16));
          }
          panel_matmul(half, queries.count, p.width, round_up(words_of(keys.count, half), 8),
                        {as_left, left_stride}, block_of_right(k_across, by_width, {0, 0}, {key / per_word, 0}),
                        d_q, padded, key > 0);
          auto over_queries = [&](const Word* a, float* b, float* sums) {
            const Packed shape(half, keys.count, queries.count);
            shape.right(as_right, floats(b, STRIDE).transposed(), keys.count);
            for (Int j = 0; j < keys.count; j += PANEL)
              tile_matmul(half, p.width, round_up(std::min(PANEL, keys.count - j), 16), round_up(shape.words, 8),
                           a, across.row_stride(), as_right + j / PANEL * shape.panel_stride(),
                           sums + (key + j) * p.width, PANEL, true);
          };
          over_queries(d_out_across, weights, d_v), over_queries(q_across, d_scores, d_k);
        }
        for (Int i = 0; i < queries.count; i++)
          store_row(rows_of(p.d_q), i, d_q + i * padded, p.width, p.scale);
      }
      if (!shares) store_sums(task, d_k, d_v);
    }
  });
  if (!shares) return;
  const Int size = 2 * sums_size, runs = ceil_div(size, 4096);
  in_parallel(p.threads, wholes * runs, [&](Tasks& tasks) {
    for (Int task; tasks.next(task);) {
      float* sums = shares + task / runs * pieces * size;
      for (Int piece = 1, begin = task % runs * 4096; piece < pieces; piece++)
        for (Int i = begin; i < std::min(size, begin + 4096); i += 16)
          _mm512_store_ps(sums + i, _mm512_load_ps(sums + i) + _mm512_load_ps(sums + piece * size + i));
    }
  });
  in_parallel(p.threads, wholes, [&](Tasks& tasks) {
    for (Int task; tasks.next(task);)
      store_sums(task, shares + task * pieces * size, shares + task * pieces * size + sums_size);
  });
}

}  // namespace
