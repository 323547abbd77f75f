// The epilogue of a matmul: what is applied to a tile, in float32, before it is stored.

namespace {

using Ints = int32_t __attribute__((vector_size(4 * LANES)));

INLINE Vec magnitude(Vec x) { return Vec(Ints(x) & 0x7fffffff); }

INLINE Vec sigmoid(Vec x) {
  const Vec e = exp2(magnitude(x) * -LOG2E), r = reciprocal(e + 1);
  return x < 0 ? r * e : r;
}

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

enum Activation : Int { NONE, RELU, GELU, GELU_TANH, SILU };

// result = activation(matmul * scale + bias + residual). A tensor with no data is left out.
struct Epilogue {
  Tensor result, scale, bias, residual;
  Int activation;

  void apply(const float* tile, Int stride, Int row, Int rows, Int column, Int columns) const {
    switch (activation) {
      case NONE: return with<NONE>(tile, stride, row, rows, column, columns);
      case RELU: return with<RELU>(tile, stride, row, rows, column, columns);
      case GELU: return with<GELU>(tile, stride, row, rows, column, columns);
      case GELU_TANH: return with<GELU_TANH>(tile, stride, row, rows, column, columns);
      case SILU: return with<SILU>(tile, stride, row, rows, column, columns);
    }
  }

 private:
  template <Int Kind>
  static INLINE Vec activate(Vec x) {
    if (Kind == RELU) return x < 0 ? all(0) : x;  // NaN stays NaN
    if (Kind == GELU) return x * normal_cdf(x);
    if (Kind == GELU_TANH) return x * sigmoid(x * fma(x * x, all(0.0713548163f), all(1.5957691216f)));
    return Kind == SILU ? x * sigmoid(x) : x;
  }

  template <Int Kind>
  void with(const float* tile, Int stride, Int row, Int rows, Int column, Int columns) const {
    const Tensor out = result.from(row, column), added = residual;
    constexpr int VECTORS = PANEL / LANES;
    uint32_t lanes[VECTORS];
    Vec factor[VECTORS], shift[VECTORS];
    for (int j = 0; j < VECTORS; j++) {
      lanes[j] = first(columns - LANES * j);
      Int at = column + LANES * j;
      factor[j] = scale.data ? load(scale.at(0, at), scale.half, lanes[j]) : all(1);
      shift[j] = bias.data ? load(bias.at(0, at), bias.half, lanes[j]) : all(-0.0f);
    }
    for (Int i = 0; i < rows; i++)
#pragma GCC unroll 8
      for (int j = 0; j < VECTORS; j++) {
        if (!lanes[j]) break;
        Vec x = fma(load(tile + i * stride + LANES * j, false, lanes[j]), factor[j], shift[j]);
        if (added.data) x += load(added.at(row + i, column + LANES * j), added.half, lanes[j]);
        store(out.at(i, LANES * j), out.half, lanes[j], activate<Kind>(x));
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
