// AVX-512 loads, stores and functions on 16 floats.
#ifndef AMP_FX_PORTABLE  // the tests bring plain C++ for each intrinsic
#if !defined(__AVX512VL__) || !defined(__AVX512BW__) || !defined(__AVX512DQ__)
#error "these kernels need a compiler and a CPU with AVX-512"
#endif
#include <immintrin.h>
#endif

#define AMP_FX_LONG_VECTORS

namespace {

using Vec = __m512;
constexpr int LANES = 16;

INLINE Vec all(float value) { return _mm512_set1_ps(value); }
INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

INLINE Vec load(const void* source, bool half, __mmask16 lanes) {
  if (!half) return _mm512_maskz_loadu_ps(lanes, source);
  return Vec(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(lanes, source)), 16));
}

#if defined(__AVX512BF16__) || defined(AMP_FX_PORTABLE)
INLINE __m256i downcast(Vec value) { return __m256i(_mm512_cvtneps_pbh(value)); }
INLINE Vec downcast_pair(Vec low, Vec high) { return Vec(_mm512_cvtne2ps_pbh(high, low)); }
#else
INLINE __m256i downcast(Vec value) {
  using Bits = uint32_t __attribute__((vector_size(64)));
  const Bits bits = Bits(value), rounded = value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  return _mm512_cvtepi32_epi16(__m512i(rounded >> 16));
}

INLINE Vec downcast_pair(Vec low, Vec high) { return Vec(_mm512_inserti64x4(_mm512_castsi256_si512(downcast(low)), downcast(high), 1)); }
#endif

INLINE void store(void* target, bool half, __mmask16 lanes, Vec value) {
  if (half)
    _mm256_mask_storeu_epi16(target, lanes, downcast(value));
  else
    _mm512_mask_storeu_ps(target, lanes, value);
}

// Stores up to 32 neighbours.
INLINE void store_pair(char* target, bool half, uint32_t lanes, Vec low, Vec high) {
  if (half) return _mm512_mask_storeu_epi16(target, lanes, __m512i(downcast_pair(low, high)));
  store(target, false, lanes, low), store(target + 64, false, lanes >> 16, high);
}

INLINE void transpose(Vec (&r)[16]) {
  Vec t[16];
#pragma GCC unroll 8
  for (int i = 0; i < 16; i += 2) {
    t[i] = _mm512_unpacklo_ps(r[i], r[i + 1]);
    t[i + 1] = _mm512_unpackhi_ps(r[i], r[i + 1]);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 16; i += 4) {
    r[i] = _mm512_shuffle_ps(t[i], t[i + 2], 0x44);
    r[i + 1] = _mm512_shuffle_ps(t[i], t[i + 2], 0xee);
    r[i + 2] = _mm512_shuffle_ps(t[i + 1], t[i + 3], 0x44);
    r[i + 3] = _mm512_shuffle_ps(t[i + 1], t[i + 3], 0xee);
  }
#pragma GCC unroll 8
  for (int n = 0; n < 8; n++) {
    int i = n / 4 * 8 + n % 4;
    t[i] = _mm512_shuffle_f32x4(r[i], r[i + 4], 0x88);
    t[i + 4] = _mm512_shuffle_f32x4(r[i], r[i + 4], 0xdd);
  }
#pragma GCC unroll 8
  for (int i = 0; i < 8; i++) {
    r[i] = _mm512_shuffle_f32x4(t[i], t[i + 8], 0x88);
    r[i + 8] = _mm512_shuffle_f32x4(t[i], t[i + 8], 0xdd);
  }
}

// x = 2^x, to float32's precision. Zero where it would be subnormal, which some CPUs are slow at.
// Each step is taken for all vectors, or the CPU would wait for one long chain.
template <int Count>
INLINE void exp2(Vec (&x)[Count]) {
  Vec f[Count], p[Count];
  EACH_OF(Count) f[j] = _mm512_reduce_ps(x[j], _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);  // scalef floors x too
  EACH_OF(Count) p[j] = fma(all(1.8671301e-3f), f[j], all(9.0170304e-3f));
  EACH_OF(Count) p[j] = fma(p[j], f[j], all(5.5799913e-2f));
  EACH_OF(Count) p[j] = fma(p[j], f[j], all(2.4016445e-1f));
  EACH_OF(Count) p[j] = fma(p[j], f[j], all(6.9315131e-1f));
  EACH_OF(Count) p[j] = fma(p[j], f[j], all(1));
  EACH_OF(Count) x[j] = _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x[j], all(-126), _CMP_NLT_UQ), p[j], x[j]);
}

INLINE Vec exp2(Vec x) {
  Vec one[] = {x};
  return exp2(one), one[0];
}

// The natural logarithm of a positive x, by the series of atanh.
INLINE Vec log(Vec x) {
  Vec m = _mm512_getmant_ps(x, _MM_MANT_NORM_1_2, _MM_MANT_SIGN_zero);
  Vec t = (m - 1) / (m + 1), sum = all(0);
  for (int n = 13; n > 0; n -= 2) sum = fma(sum, t * t, all(2.0f / n));
  return fma(_mm512_getexp_ps(x), all(1 / LOG2E), sum * t);
}

INLINE uint32_t negatives(Vec x) { return _mm512_cmp_ps_mask(x, all(0), _CMP_LT_OQ); }

INLINE Vec reciprocal(Vec x) {
  Vec r = _mm512_rcp14_ps(x);
  return r * _mm512_fnmadd_ps(x, r, all(2));
}

}  // namespace
