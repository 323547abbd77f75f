// What happens to a tile of a product before it is stored, in float32.

namespace {

enum Activation : Int { NONE, RELU, GELU, GELU_TANH, SILU };

// result = activation(product * scale + bias + residual). A tensor with no data is left out.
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
    if (Kind == RELU) return _mm512_max_ps(all(0), x);  // in this order, NaN stays NaN
    if (Kind == GELU) return x * normal_cdf(x);
    if (Kind == GELU_TANH) return x * sigmoid(x * fma(x * x, all(0.0713548163f), all(1.5957691216f)));
    return Kind == SILU ? x * sigmoid(x) : x;
  }

  template <Int Kind>
  void with(const float* tile, Int stride, Int row, Int rows, Int column, Int columns) const {
    const Tensor out = result.from(row, column), added = residual;
    __mmask16 lanes[4];
    Vec factor[4], shift[4];
    for (int j = 0; j < 4; j++) {
      lanes[j] = first(columns - 16 * j);
      Int at = column + 16 * j;
      factor[j] = scale.data ? load(scale.at(0, at), scale.half, lanes[j]) : all(1);
      shift[j] = bias.data ? load(bias.at(0, at), bias.half, lanes[j]) : all(-0.0f);
    }
    for (Int i = 0; i < rows; i++)
#pragma GCC unroll 4
      for (int j = 0; j < 4; j++) {
        if (!lanes[j]) break;
        Vec x = fma(_mm512_maskz_loadu_ps(lanes[j], tile + i * stride + 16 * j), factor[j], shift[j]);
        if (added.data) x += load(added.at(row + i, column + 16 * j), added.half, lanes[j]);
        store(out.at(i, 16 * j), out.half, lanes[j], activate<Kind>(x));
      }
  }
};

}  // namespace
