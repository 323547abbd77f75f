// The functions of vectors.h on 8 floats, for any CPU. The basic build uses them.

#if defined(__AVX2__) && !defined(AMP_FX_PORTABLE)
#include <immintrin.h>
#endif

namespace {

constexpr int LANES = 8;
using Vec = float __attribute__((vector_size(32)));
using Bits = uint32_t __attribute__((vector_size(32)));
using Halves = uint16_t __attribute__((vector_size(16)));

INLINE Vec all(float value) { return value - Vec{}; }
INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__FMA__) && !defined(AMP_FX_PORTABLE)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

// `lanes` is a result of `first`.
template <class Vector>
INLINE Vector some_of(const void* source, uint32_t lanes) {
  Vector result{};
  if (lanes & 0x80)
    std::memcpy(&result, source, sizeof result);
  else
    std::memcpy(&result, source, __builtin_popcount(lanes) * sizeof result / LANES);
  return result;
}

INLINE Vec load(const void* source, bool half, uint32_t lanes) {
  if (!half) return some_of<Vec>(source, lanes);
#if defined(__AVX2__) && !defined(AMP_FX_PORTABLE)
  return Vec(Bits(_mm256_cvtepu16_epi32(__m128i(some_of<Halves>(source, lanes)))) << 16);
#else
  return Vec(__builtin_convertvector(some_of<Halves>(source, lanes), Bits) << 16);
#endif
}

INLINE void store(void* target, bool half, uint32_t lanes, Vec value) {
  const Bits bits = Bits(value), rounded = value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  const Halves halves = __builtin_convertvector(rounded >> 16, Halves);
  if (lanes & 0x80)
    half ? std::memcpy(target, &halves, 16) : std::memcpy(target, &value, 32);
  else
    std::memcpy(target, half ? (const void*)&halves : &value, __builtin_popcount(lanes) * (half ? 2 : 4));
}

// Stores up to 16 neighbours.
INLINE void store_pair(char* target, bool half, uint32_t lanes, Vec low, Vec high) {
  store(target, half, lanes, low), store(target + (half ? 16 : 32), half, lanes >> 8, high);
}

// 2^x, for x of at most 0.
INLINE Vec exp2(Vec x) {
  const Vec shifted = x + ROUNDER, f = x - (shifted - ROUNDER);
  Vec p = fma(fma(all(1.3390863e-3f), f, all(9.6760318e-3f)), f, all(5.5503571e-2f));
  p = fma(fma(fma(p, f, all(2.4022107e-1f)), f, all(6.9314719e-1f)), f, all(1));
  return x < -126 ? all(0) : p * Vec((Bits(shifted) + 127) << 23);
}

INLINE uint32_t negatives(Vec x) {
#if defined(__AVX2__) && !defined(AMP_FX_PORTABLE)
  return _mm256_movemask_ps(x);
#else
  uint32_t found = 0;
  for (int i = 0; i < LANES; i++) found |= uint32_t(x[i] < 0) << i;
  return found;
#endif
}

INLINE Vec reciprocal(Vec x) { return 1 / x; }

}  // namespace
