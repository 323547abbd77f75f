// The matmul for a CPU with no 16-bit instructions: float32 arithmetic on a weight that is upcast
// as it is read, without packing. The weight is [N, K].

namespace {

constexpr bool READS_COLUMNS = false;

INLINE float sum_of(Vec sum) {
#ifdef AMP_FX_LONG_VECTORS
  return _mm512_reduce_add_ps(sum);
#else
  sum += shuffled<4, 5, 6, 7, 0, 1, 2, 3>(sum);
  sum += shuffled<2, 3, 0, 1, 2, 3, 0, 1>(sum);
  return sum[0] + sum[1];
#endif
}

template <bool FromHalf, int Rows>
void upcasting_dots(const float* a, Int stride, const char* (&b)[4], Int k_size, float* tile, Int ahead) {
  Vec sums[Rows][4] = {};
  auto step = [&](Int k, uint32_t lanes) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int j = 0; j < 4; j++) {
      const Vec w = load(b[j] + k * (FromHalf ? 2 : 4), FromHalf, lanes);
#pragma GCC unroll 3
      for (int i = 0; i < Rows; i++) sums[i][j] = fma(load(a + i * stride + k, false, first(LANES)), w, sums[i][j]);
    }
  };
  Int k = 0;
  for (; k + LANES <= k_size; k += LANES) {
    step(k, first(LANES));
    constexpr Int BYTES = FromHalf ? 8 : 16;  // of four rows, for each k
    for (Int line = 0; line < LANES * BYTES; line += 64) __builtin_prefetch(b[0] + ahead + k * BYTES + line, 0, 2);
  }
  if (k < k_size) step(k, first(k_size - k));
#pragma GCC unroll 3
  for (int i = 0; i < Rows; i++)
#pragma GCC unroll 4
    for (int j = 0; j < 4; j++) tile[i * PANEL + j] = sum_of(sums[i][j]);
}

template <bool FromHalf>
void upcasting_matmul(const Matmul& p) {
  constexpr Int STRIP = 48;
  const Int stride = round_up(p.k_size, 16) | 16, panels = ceil_div(p.columns, PANEL), strips = ceil_div(p.rows, STRIP);
  float* const a = (float*)shared_scratch.take(p.rows * stride);
  for (Int i = 0; i < p.rows; i++)
    for (Int k = 0; k < p.k_size; k += LANES)
      store(a + i * stride + k, false, first(LANES), load(p.a.at(i, k), p.a.half, first(p.k_size - k)));
  in_parallel(p.threads, panels * strips, [&](Tasks& tasks) {
    float tile[STRIP * PANEL];
    for (Int task; tasks.next(task);) {
      const Int row = task / panels * STRIP, height = std::min(STRIP, p.rows - row);
      const Int column = task % panels * PANEL, width = std::min(PANEL, p.columns - column);
      for (Int j = 0; j < width; j += 4) {
        const char* b[4];
        for (int r = 0; r < 4; r++) b[r] = p.b.at(std::min(column + j + r, p.columns - 1));
        for (Int i = 0; i < height; i += 3) {
          const auto dots = height - i == 1 ? upcasting_dots<FromHalf, 1> : height - i == 2 ? upcasting_dots<FromHalf, 2> : upcasting_dots<FromHalf, 3>;
          dots(a + (row + i) * stride, stride, b, p.k_size, tile + i * PANEL + j, p.b.at(4) - p.b.data);
        }
      }
      p.epilogue.apply(tile, PANEL, row, height, column, width);
    }
  });
}

void matmul(const Matmul& p) {
  if (p.half || p.batches != 1 || p.b_is_packed || (p.b.stride[3] != 1 && p.k_size > 1))
    throw std::runtime_error("This graph was compiled for a CPU with AVX512-BF16. Compile it here.");
  p.b.half ? upcasting_matmul<true>(p) : upcasting_matmul<false>(p);
}

}  // namespace
