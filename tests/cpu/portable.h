// Plain C++ for the intrinsics and the tile product that the kernels use, so that their tests run on
// any CPU. It is exact and slow.
#define AMP_FX_PORTABLE
#define cpublas portable_blas
// torch's headers must not bring the real ones.
#define _IMMINTRIN_H_INCLUDED
#define __IMMINTRIN_H
#undef __F16C__
#undef CPU_CAPABILITY_AVX2
#undef CPU_CAPABILITY_AVX512

#include <cmath>
#include <cstdint>
#include <cstring>

typedef float __m512 __attribute__((vector_size(64)));
typedef int32_t __m512i __attribute__((vector_size(64)));
typedef int32_t __m256i __attribute__((vector_size(32)));
typedef int32_t __m128i __attribute__((vector_size(16)));
typedef float __m128 __attribute__((vector_size(16)));
using __m512bh = __m512i;
using __mmask16 = uint16_t;
using __mmask32 = uint32_t;
enum { _CMP_NEQ_UQ, _CMP_NLT_UQ, _CMP_LT_OQ, _CMP_GT_OQ };
enum { _MM_HINT_T1, _MM_FROUND_TO_NEG_INF, _MM_FROUND_NO_EXC, _MM_MANT_NORM_1_2, _MM_MANT_SIGN_zero };

namespace {

// Element i of any vector or address, read as a T.
template <class T> T get(const void* from, int i) { T x; std::memcpy(&x, (const char*)from + i * sizeof x, sizeof x); return x; }
template <class Vector, class T, class Each> Vector lanes(Each each) {
  T all[sizeof(Vector) / sizeof(T)];
  for (unsigned i = 0; i < sizeof all / sizeof(T); i++) all[i] = each(i);
  return get<Vector>(all, 0);
}
#define LANES(Vector, T, value) lanes<Vector, T>([&](int i) { return T(value); })
#define FLOATS(value) LANES(__m512, float, value)
#define MASK(count, value) ({ uint32_t bits = 0; for (int i = 0; i < count; i++) bits |= uint32_t(value) << i; bits; })
#define ON (mask >> i & 1)
#define MASKED_LOAD(name, Vector, T) Vector name(uint32_t mask, const void* at) { return LANES(Vector, T, ON ? get<T>(at, i) : 0); }
#define MASKED_STORE(name, Vector, T) void name(void* at, uint32_t mask, Vector x) { \
  for (unsigned i = 0; i < sizeof x / sizeof(T); i++) if (ON) std::memcpy((T*)at + i, (T*)&x + i, sizeof(T)); }

float widened(const void* from, int i) { uint32_t bits = get<uint16_t>(from, i) << 16; return get<float>(&bits, 0); }
uint16_t rounded(float x) {
  const uint32_t bits = get<uint32_t>(&x, 0);
  return x != x ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

MASKED_LOAD(_mm512_maskz_loadu_ps, __m512, float)
MASKED_LOAD(_mm512_maskz_load_ps, __m512, float)
MASKED_LOAD(_mm512_maskz_loadu_epi16, __m512i, uint16_t)
MASKED_LOAD(_mm256_maskz_loadu_epi16, __m256i, uint16_t)
MASKED_LOAD(_mm_maskz_loadu_epi8, __m128i, int8_t)
MASKED_STORE(_mm512_mask_storeu_ps, __m512, float)
MASKED_STORE(_mm512_mask_storeu_epi16, __m512i, uint16_t)
MASKED_STORE(_mm256_mask_storeu_epi16, __m256i, uint16_t)
MASKED_STORE(_mm256_mask_storeu_epi8, __m256i, uint8_t)
#define _mm512_load_ps(at) get<__m512>(at, 0)
#define _mm512_loadu_ps(at) get<__m512>(at, 0)
#define _mm_loadu_ps(at) get<__m128>(at, 0)
template <class Vector> void put(void* at, Vector x) { std::memcpy(at, &x, sizeof x); }
#define _mm512_store_ps put
#define _mm512_storeu_ps put
#define _mm512_storeu_si512 put
void _mm_prefetch(const void*, int) {}

__m512 _mm512_set1_ps(float x) { return FLOATS(x); }
__m512i _mm512_set1_epi32(int32_t x) { return LANES(__m512i, int32_t, x); }
__m512i _mm512_set1_epi64(int64_t x) { return LANES(__m512i, int64_t, x); }
__m128i _mm_set1_epi8(int8_t x) { return LANES(__m128i, int8_t, x); }
__m256i _mm256_maskz_set1_epi8(uint32_t mask, int8_t x) { return LANES(__m256i, int8_t, ON ? x : 0); }
template <class... T> __m512i _mm512_set_epi16(T... x) { int all[] = {x...}; return LANES(__m512i, int16_t, all[31 - i]); }
__m512 _mm512_broadcast_f32x4(__m128 x) { return FLOATS(x[i % 4]); }

__m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) { return FLOATS(std::fma(a[i], b[i], c[i])); }
__m512 _mm512_fnmadd_ps(__m512 a, __m512 b, __m512 c) { return _mm512_fmadd_ps(-a, b, c); }
__m512 _mm512_max_ps(__m512 a, __m512 b) { return FLOATS(a[i] > b[i] ? a[i] : b[i]); }
__m512 _mm512_min_ps(__m512 a, __m512 b) { return FLOATS(a[i] < b[i] ? a[i] : b[i]); }
__m512 _mm512_abs_ps(__m512 a) { return FLOATS(std::fabs(a[i])); }
__m512 _mm512_rcp14_ps(__m512 a) { return 1 / a; }
__m512 _mm512_reduce_ps(__m512 a, int) { return FLOATS(std::isinf(a[i]) ? 0 : a[i] - std::floor(a[i])); }
__m512 _mm512_getexp_ps(__m512 a) { return FLOATS(std::logb(a[i])); }
__m512 _mm512_getmant_ps(__m512 a, int, int) { int e; return FLOATS(a[i] == 0 ? 1 : 2 * std::frexp(std::fabs(a[i]), &e)); }
__m512 _mm512_maskz_scalef_ps(uint32_t mask, __m512 a, __m512 b) { return FLOATS(ON ? a[i] * std::exp2(std::floor(b[i])) : 0); }
__m512 _mm512_mask_mov_ps(__m512 other, uint32_t mask, __m512 a) { return FLOATS(ON ? a[i] : other[i]); }
#define _mm512_maskz_mul_ps(mask, a, b) _mm512_mask_mov_ps(__m512{}, mask, (a) * (b))
#define _mm512_mask_mul_ps(other, mask, a, b) _mm512_mask_mov_ps(other, mask, (a) * (b))
#define _mm512_mask_sub_ps(other, mask, a, b) _mm512_mask_mov_ps(other, mask, (a) - (b))
float _mm512_reduce_add_ps(__m512 a) { float x = 0; for (int i = 0; i < 16; i++) x += a[i]; return x; }
float _mm512_reduce_max_ps(__m512 a) { float x = a[0]; for (int i = 1; i < 16; i++) x = x > a[i] ? x : a[i]; return x; }
__m512 _mm512_dpbf16_ps(__m512 c, __m512bh a, __m512bh b) {
  return FLOATS(c[i] + widened(&a, 2 * i + 1) * widened(&b, 2 * i + 1) + widened(&a, 2 * i) * widened(&b, 2 * i));
}
__m512i _mm512_mul_epu32(__m512i a, __m512i b) { return LANES(__m512i, uint64_t, uint64_t(uint32_t(a[2 * i])) * uint32_t(b[2 * i])); }
__m512i _mm512_slli_epi32(__m512i a, int by) { return LANES(__m512i, uint32_t, uint32_t(a[i]) << by); }

uint32_t _mm512_cmp_ps_mask(__m512 a, __m512 b, int how) {
  return MASK(16, how == _CMP_NEQ_UQ ? a[i] != b[i] : how == _CMP_NLT_UQ ? !(a[i] < b[i]) : how == _CMP_LT_OQ ? a[i] < b[i] : a[i] > b[i]);
}
#define _mm512_mask_cmp_ps_mask(mask, a, b, how) (mask & _mm512_cmp_ps_mask(a, b, how))
uint32_t _mm512_cmpge_epu32_mask(__m512i a, __m512i b) { return MASK(16, uint32_t(a[i]) >= uint32_t(b[i])); }
uint32_t _mm512_cmpge_epu64_mask(__m512i a, __m512i b) { return MASK(8, get<uint64_t>(&a, i) >= get<uint64_t>(&b, i)); }
uint32_t _mm_mask_cmpeq_epi8_mask(uint32_t mask, __m128i a, __m128i b) { return mask & MASK(16, get<int8_t>(&a, i) == get<int8_t>(&b, i)); }

__m512i _mm512_cvtepu16_epi32(__m256i a) { return LANES(__m512i, uint32_t, get<uint16_t>(&a, i)); }
__m256i _mm512_cvtneps_pbh(__m512 a) { return LANES(__m256i, uint16_t, rounded(a[i])); }
__m512i _mm512_cvtne2ps_pbh(__m512 high, __m512 low) { return LANES(__m512i, uint16_t, rounded(i < 16 ? low[i] : high[i - 16])); }
__m512i _mm512_castsi256_si512(__m256i a) { return LANES(__m512i, int32_t, i < 8 ? a[i] : 0); }
__m512i _mm512_inserti64x4(__m512i a, __m256i b, int half) { return LANES(__m512i, int32_t, i / 8 == half ? b[i % 8] : a[i]); }
__m512i _mm512_permutexvar_epi16(__m512i order, __m512i a) { return LANES(__m512i, uint16_t, get<uint16_t>(&a, get<uint16_t>(&order, i))); }
__m512 _mm512_permutexvar_ps(__m512i order, __m512 a) { return FLOATS(a[order[i] & 15]); }
__m512 _mm512_unpacklo_ps(__m512 a, __m512 b) { return FLOATS((i % 2 ? b : a)[i / 4 * 4 + i % 4 / 2]); }
__m512 _mm512_unpackhi_ps(__m512 a, __m512 b) { return FLOATS((i % 2 ? b : a)[i / 4 * 4 + i % 4 / 2 + 2]); }
__m512 _mm512_shuffle_ps(__m512 a, __m512 b, int by) { return FLOATS((i % 4 < 2 ? a : b)[i / 4 * 4 + (by >> i % 4 * 2 & 3)]); }
__m512 _mm512_permute_ps(__m512 a, int by) { return _mm512_shuffle_ps(a, a, by); }
__m512 _mm512_shuffle_f32x4(__m512 a, __m512 b, int by) { return FLOATS((i < 8 ? a : b)[(by >> i / 4 * 2 & 3) * 4 + i % 4]); }

}  // namespace

namespace c10 {
struct BFloat16;
}

namespace at::native::portable_blas {

void brgemm(int64_t m, int64_t n, int64_t depth, int64_t lda, int64_t ldb, int64_t ldc, bool adds,
            const float* a, const float* b, float* c, bool) {
  for (int64_t i = 0; i < m; i++) {
    if (!adds) std::memset(c + i * ldc, 0, 4 * n);
    for (int64_t k = 0; k < depth; k++)
      for (int64_t j = 0; j < n; j++) c[i * ldc + j] += a[i * lda + k] * b[k * ldb + j];
  }
}

void brgemm(int64_t m, int64_t n, int64_t depth, int64_t lda, int64_t ldb, int64_t ldc, bool adds,
            const c10::BFloat16* a, const c10::BFloat16* b, float* c, bool) {
  for (int64_t i = 0; i < m; i++) {
    if (!adds) std::memset(c + i * ldc, 0, 4 * n);
    for (int64_t k = 0; k < depth; k++) {
      const float x = widened((const uint16_t*)a + i * lda, k);
      for (int64_t j = 0; j < n; j++) c[i * ldc + j] += x * widened((const uint16_t*)b + k / 2 * 2 * ldb, 2 * j + k % 2);
    }
  }
}

void brgemm_release(bool) {}

}  // namespace at::native::portable_blas
