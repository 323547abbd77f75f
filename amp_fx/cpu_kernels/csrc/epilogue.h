// The epilogue of a matmul: what is applied to a tile, in float32, before it is stored.

namespace {

using Ints = int32_t __attribute__((vector_size(4 * LANES)));

constexpr int GROUP = 4;  // the vectors of a row that are worked on side by side

INLINE Vec magnitude(Vec x) { return Vec(Ints(x) & 0x7fffffff); }

INLINE Vec sigmoid(Vec x) {
  const Vec e = exp2(magnitude(x) * -LOG2E), r = reciprocal(e + 1);
  return x < 0 ? r * e : r;
}

#ifdef AMP_FX_LONG_VECTORS
// A distribution function F with F(-x) = 1 - F(x), to 1e-7. F(-|x|) is one polynomial for each of 16
// intervals. A shuffle looks up a coefficient, so this needs no exponential and no division.
class PiecewiseCdf {
 public:
  // Interpolates `exact` at the Chebyshev nodes of each interval. It is zero in the last.
  explicit PiecewiseCdf(double (*exact)(double)) {
    for (int piece = 0; piece < LANES - 1; piece++) {
      double nodes[TERMS], c[TERMS];
      for (int i = 0; i < TERMS; i++) {
        const double node = std::cos(M_PI * (i + 0.5) / TERMS) / 2;
        nodes[i] = piece ? node : node / 2 + 0.25, c[i] = exact(-(piece + nodes[i]) / DENSITY);
      }
      for (int i = 1; i < TERMS; i++)  // Newton's divided differences, which are then multiplied out
        for (int j = TERMS - 1; j >= i; j--) c[j] = (c[j] - c[j - 1]) / (nodes[j] - nodes[j - i]);
      for (int i = TERMS - 2; i >= 0; i--)
        for (int j = i; j < TERMS - 1; j++) c[j] -= nodes[i] * c[j + 1];
      for (int i = 0; i < TERMS; i++) coefficients_[i][piece] = c[i];
    }
  }

  // x *= F(x). Each step is taken for all vectors, or the CPU would wait for one long chain.
  INLINE void gate(Vec (&x)[GROUP]) const {
    Vec piece[GROUP], place[GROUP], tail[GROUP];
    EACH_OF(GROUP) place[j] = _mm512_min_ps(magnitude(x[j]), all((LANES - 1) / DENSITY));
    EACH_OF(GROUP) piece[j] = fma(place[j], all(DENSITY), all(ROUNDER));
    EACH_OF(GROUP) place[j] = fma(place[j], all(DENSITY), ROUNDER - piece[j]);
    EACH_OF(GROUP) tail[j] = _mm512_permutexvar_ps(__m512i(piece[j]), coefficients_[TERMS - 1]);
#pragma GCC unroll 4
    for (int i = TERMS - 2; i >= 0; i--)
      EACH_OF(GROUP) tail[j] = fma(tail[j], place[j], _mm512_permutexvar_ps(__m512i(piece[j]), coefficients_[i]));
    EACH_OF(GROUP) x[j] *= x[j] > 0 ? 1 - tail[j] : tail[j];
  }

 private:
  static constexpr int TERMS = 5;
  static constexpr float DENSITY = 2.6875f;  // intervals for each unit of x
  Vec coefficients_[TERMS] = {};
};

const PiecewiseCdf NORMAL([](double x) { return std::erfc(-x * M_SQRT1_2) / 2; });
const PiecewiseCdf NORMAL_BY_TANH([](double x) { return 1 / (1 + std::exp(-x * (1.5957691216057308 + 0.07135481627260025 * x * x))); });

INLINE void gelu(Vec (&x)[GROUP]) { NORMAL.gate(x); }
INLINE void gelu_tanh(Vec (&x)[GROUP]) { NORMAL_BY_TANH.gate(x); }
#else
// The normal distribution function, by formula 7.1.26 of Abramowitz and Stegun (error 1e-7).
INLINE Vec normal_cdf(Vec x) {
  const Vec size = magnitude(x), t = reciprocal(fma(size > 20 ? all(20) : size, all(0.23164189f), all(1)));
  Vec p = fma(all(0.5307027145f), t, all(-0.7265760135f));
  p = fma(p, t, all(0.7107068705f));
  p = fma(p, t, all(-0.142248368f));
  p = fma(p, t, all(0.127414796f));
  const Vec tail = p * t * exp2(x * x * (-0.5f * LOG2E));
  return x > 0 ? 1 - tail : tail;
}

INLINE void gelu(Vec (&x)[GROUP]) { EACH_OF(GROUP) x[j] *= normal_cdf(x[j]); }
INLINE void gelu_tanh(Vec (&x)[GROUP]) {
  EACH_OF(GROUP) x[j] *= sigmoid(x[j] * fma(x[j] * x[j], all(0.0713548163f), all(1.5957691216f)));
}
#endif

enum Activation : Int { NONE, RELU, GELU, GELU_TANH, SILU };

// A tile of float32 sums. int8.h has another kind, which needs `offsets` for each column.
struct FloatSums {
  const float* tile;
  Int stride;

  INLINE int offsets(Int) const { return 0; }
  INLINE Vec at(Int row, Int column, uint32_t lanes, int) const { return load(tile + row * stride + column, false, lanes); }
};

// result = activation(matmul * scale + bias + residual). A tensor with no data is left out.
struct Epilogue {
  Tensor result, scale, bias, residual;
  Int activation;

  template <class Sums>
  void apply(Sums sums, Int row, Int rows, Int column, Int columns) const {
    switch (activation) {
      case NONE: return with<NONE>(sums, row, rows, column, columns);
      case RELU: return with<RELU>(sums, row, rows, column, columns);
      case GELU: return with<GELU>(sums, row, rows, column, columns);
      case GELU_TANH: return with<GELU_TANH>(sums, row, rows, column, columns);
      case SILU: return with<SILU>(sums, row, rows, column, columns);
    }
  }

  void apply(const float* tile, Int stride, Int row, Int rows, Int column, Int columns) const {
    apply(FloatSums{tile, stride}, row, rows, column, columns);
  }

 private:
  template <Int Kind>
  static INLINE void activate(Vec (&x)[GROUP]) {
    if (Kind == GELU) gelu(x);
    if (Kind == GELU_TANH) gelu_tanh(x);
    if (Kind == RELU) EACH_OF(GROUP) x[j] = x[j] < 0 ? all(0) : x[j];  // NaN stays NaN
    if (Kind == SILU) EACH_OF(GROUP) x[j] *= sigmoid(x[j]);
  }

  template <Int Kind, class Sums>
  void with(Sums sums, Int row, Int rows, Int column, Int columns) const {
    for (Int begin = 0; begin < columns; begin += GROUP * LANES)
      if (columns - begin >= GROUP * LANES && !residual.data)
        on_group<Kind, true>(sums, begin, row, rows, column + begin, GROUP * LANES);
      else
        on_group<Kind, false>(sums, begin, row, rows, column + begin, columns - begin);
  }

  // Runs on GROUP vectors of each row, from column `begin` of the tile. If `Plain`, they are whole and
  // have no residual.
  template <Int Kind, bool Plain, class Sums>
  INLINE void on_group(Sums sums, Int begin, Int row, Int rows, Int column, Int columns) const {
    const Tensor out = result.from(row, column), added = residual;
    uint32_t lanes[GROUP];
    Vec factor[GROUP], shift[GROUP], x[GROUP];
    decltype(sums.offsets(0)) offsets[GROUP];
    EACH_OF(GROUP) {
      lanes[j] = first(columns - LANES * j), offsets[j] = sums.offsets(begin + LANES * j);
      factor[j] = scale.data ? load(scale.at(0, column + LANES * j), scale.half, lanes[j]) : all(1);
      shift[j] = bias.data ? load(bias.at(0, column + LANES * j), bias.half, lanes[j]) : all(-0.0f);
    }
    for (Int i = 0; i < rows; i++) {
      EACH_OF(GROUP) x[j] = fma(sums.at(i, begin + LANES * j, lanes[j], offsets[j]), factor[j], shift[j]);
      if (!Plain && added.data) EACH_OF(GROUP) x[j] += load(added.at(row + i, column + LANES * j), added.half, lanes[j]);
      activate<Kind>(x);
      store_pair(out.at(i), out.half, lanes[0], x[0], x[1]);
      if (lanes[2]) store_pair(out.at(i) + 2 * LANES * out.size(), out.half, lanes[2], x[2], x[3]);
    }
  }
};

struct Matmul {
  Int threads, half, batches, rows, columns, k_size;
  Tensor a, b;  // b is [N, K]
  Int b_is_packed;
  Epilogue epilogue;
};

}  // namespace
