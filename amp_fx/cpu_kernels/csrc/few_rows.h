// Matmuls with few rows. Their time goes into reading b, so b is read once, in order, without
// packing. A tile is a few rows of a by six rows of b, which holds [N, K].

namespace {

constexpr Int FEW_ROWS = 32;

// Dot products of `Rows` packed rows of a with 6 rows of b, which are not packed.
template <bool Half, bool FromHalf, int Rows>
INLINE void dots(const Word* a, Int a_stride, const char* (&b)[6], Int k_size, float* tile,
                 const char*& ahead, Int lines) {
  constexpr Int ELEMENTS = Half ? 32 : 16;
  Vec sums[Rows][6] = {};
  auto step = [&](Int k, Int count) __attribute__((always_inline)) {
    Vec x[Rows];
#pragma GCC unroll 4
    for (int i = 0; i < Rows; i++) x[i] = _mm512_load_ps(a + i * a_stride + k / (ELEMENTS / 16));
#pragma GCC unroll 6
    for (int j = 0; j < 6; j++) {
      Vec w = words_along<Half, FromHalf>(b[j] + k * (FromHalf ? 2 : 4), count);
#pragma GCC unroll 4
      for (int i = 0; i < Rows; i++)
        sums[i][j] = Half ? _mm512_dpbf16_ps(sums[i][j], __m512bh(x[i]), __m512bh(w))
                          : fma(x[i], w, sums[i][j]);
    }
  };
  Int k = 0;
  for (; k + ELEMENTS <= k_size; k += ELEMENTS) {
    step(k, ELEMENTS);
    for (Int line = 0; line < lines; line++, ahead += 64) prefetch(ahead);
  }
  if (k < k_size) step(k, k_size - k);
#pragma GCC unroll 4
  for (int i = 0; i < Rows; i++)
#pragma GCC unroll 6
    for (int j = 0; j < 6; j++) tile[i * PANEL + j] = _mm512_reduce_add_ps(sums[i][j]);
}

// The same for 4 * Quads rows, where b is made of words. A vector holds four words of each of four
// rows of a, and four words of b repeated, so a tile reads less than half as much from the cache.
// Each step prefetches `Ahead` bytes.
template <bool Half, Int Ahead, int Quads>
INLINE void quad_dots(const Word* a, const char* (&b)[6], Int words, float* tile, const char* ahead) {
  Vec sums[Quads][6] = {};
  for (Int k = 0; k < words; k += 4, a += 64, ahead += Ahead) {
    Vec x[Quads];
#pragma GCC unroll 4
    for (int i = 0; i < Quads; i++) x[i] = _mm512_load_ps(a + 16 * i);
#pragma GCC unroll 6
    for (int j = 0; j < 6; j++) {
      Vec w = _mm512_broadcast_f32x4(_mm_loadu_ps((const float*)b[j] + k));
#pragma GCC unroll 4
      for (int i = 0; i < Quads; i++)
        sums[i][j] = Half ? _mm512_dpbf16_ps(sums[i][j], __m512bh(x[i]), __m512bh(w))
                          : fma(x[i], w, sums[i][j]);
    }
    for (Int at = 0; at < Ahead; at += Ahead == 96 ? 48 : 64) prefetch(ahead + at);
  }
#pragma GCC unroll 4
  for (int i = 0; i < Quads; i++)
#pragma GCC unroll 6
    for (int j = 0; j < 6; j++) {
      Vec sum = sums[i][j] + _mm512_permute_ps(sums[i][j], 0x4e);
      sum += _mm512_permute_ps(sum, 0xb1);
      for (int r = 0; r < 4; r++) tile[(4 * i + r) * PANEL + j] = sum[4 * r];
    }
}

template <bool Half, bool FromHalf>
void few_rows(const Matmul& p) {
  constexpr Int WIDTH = 48, LINES = Half && !FromHalf ? 12 : 6;  // of b, for a step of `dots`
  constexpr Int AHEAD = (Half ? 8 : 16) * LINES;  // in 16 bits, the cast prefetches the other half
  const Packed shape(Half, p.rows, p.k_size);
  const Int stride = shape.row_stride(), padded = round_up(p.rows, 16);
  const bool in_quads = p.rows > 4 && (Half || p.k_size % 4 == 0);
  const Int words = round_up(shape.words, 4);
  Word *a, *quads;
  shared_scratch.split(std::pair(&a, shape.left_size()), std::pair(&quads, padded * words));
  shape.left(a, p.a, p.rows);
  if (p.rows > 1) std::fill(a + p.rows * stride, a + round_up(p.rows, in_quads ? 8 : 4) * stride, 0);
  for (Int i = 0; in_quads && i < round_up(p.rows, 8); i++)
    for (Int k = 0; k < words; k += 4)
      std::memcpy(quads + i / 16 * 16 * words + 16 * k + i % 16 * 4, a + i * stride + k, 16);

  // With more threads than tiles, a task is part of a tile.
  const Int run = p.columns < WIDTH * p.threads ? round_up(ceil_div(p.columns, p.threads), 12)
                                                : std::clamp<Int>(p.columns / (8 * p.threads * WIDTH), 1, 16) * WIDTH;
  const Int lines = ceil_div(LINES, ceil_div(p.rows, 4));
  in_parallel(p.threads, ceil_div(p.columns, run), [&](Tasks& tasks) {
    float tile[FEW_ROWS * PANEL];
    Word* downcast = Half && in_quads ? own_scratch.take(6 * stride) : nullptr;
    for (Int task; tasks.next(task);)
      for (Int n = task * run; n < std::min(p.columns, (task + 1) * run); n += WIDTH) {
        const Int width = std::min({WIDTH, run, p.columns - n});
        for (Int j = 0; j < width; j += 6) {
          const char *b[6], *ahead = p.b.at(n + j + 6);
          for (int r = 0; r < 6; r++) b[r] = p.b.at(std::min(n + j + r, p.columns - 1));
          for (int r = 0; downcast && r < 6; r++) {  // once for all rows of a
            for (Int w = 0; w < words; w += 16, prefetch(ahead), ahead += FromHalf ? 32 : 64)
              _mm512_store_ps(downcast + r * stride + w,
                              words_along<Half, FromHalf>(b[r] + w * (FromHalf ? 4 : 8), p.k_size - 2 * w));
            b[r] = (const char*)(downcast + r * stride);
          }
          for (Int i = 0; i < p.rows; i += in_quads ? 16 : 4) {
            float* at = tile + i * PANEL + j;
            if (in_quads && p.rows - i > 8)
              quad_dots<Half, AHEAD, 4>(quads + i * words, b, words, at, ahead);
            else if (in_quads)
              quad_dots<Half, AHEAD, 2>(quads + i * words, b, words, at, ahead);
            else if (p.rows == 1)
              dots<Half, FromHalf, 1>(a, stride, b, p.k_size, at, ahead, lines);
            else
              dots<Half, FromHalf, 4>(a + i * stride, stride, b, p.k_size, at, ahead, lines);
          }
        }
        p.epilogue.apply(tile, PANEL, 0, p.rows, n, width);
      }
  });
}

}  // namespace
