// Packing operands for the tile matmul. This is where float32 is cast to bfloat16, in
// registers, so a cast never makes a pass over memory of its own.
//
// A source is a matrix [M or N, K]. One of its strides is 1.
// Everything is zero-padded to 16 indices and 16 words.

namespace {

// 16 words of one index, from `count` elements that are neighbours in memory.
template <bool Half, bool FromHalf>
INLINE Vec words_along(const char* source, Int count) {
  uint32_t lanes = first(count);
  if (!Half) return load(source, FromHalf, lanes);
  if (FromHalf) return Vec(_mm512_maskz_loadu_epi16(lanes, source));
  return downcast_pair(load(source, false, lanes), load(source + 64, false, lanes >> 16));
}

// One word of each of 16 indices that are neighbours in memory. `k_size` elements are left.
template <bool Half, bool FromHalf>
INLINE Vec words_across(const char* source, Int step, __mmask16 lanes, Int k_size) {
  __mmask16 even = k_size > 0 ? lanes : 0, odd = k_size > 1 ? lanes : 0;
  if (!Half) return load(source, FromHalf, even);
  const __m512i order = _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8,
                                         23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
  __m512i both;
  if (FromHalf)
    both = _mm512_inserti64x4(_mm512_castsi256_si512(_mm256_maskz_loadu_epi16(even, source)),
                              _mm256_maskz_loadu_epi16(odd, source + step), 1);
  else
    both = __m512i(downcast_pair(load(source, false, even), load(source + step, false, odd)));
  return Vec(_mm512_permutexvar_epi16(order, both));
}

INLINE void prefetch(const char* address) { _mm_prefetch(address, _MM_HINT_T1); }

// A left operand is [index][word], with `stride` between indices.
// A right operand is [index / PANEL][word][index % PANEL], with `stride` between panels.
template <bool Half, bool FromHalf>
void pack_as(bool right, Word* target, Int stride, Tensor source, Int count, Int k_size) {
  constexpr Int PER_WORD = Half ? 2 : 1, SIZE = FromHalf ? 2 : 4;
  const Int words = words_of(k_size, Half);
  auto right_at = [&](Int i, Int w) { return target + i / PANEL * stride + w * PANEL + i % PANEL; };
  Vec block[16];
  if (source.stride[3] == 1) {
    const Int step = source.stride[2] * SIZE;
    if (!right) {
      for (Int i = 0; i < count; i++)
        for (Int w = 0; w < words; w += 16) {
          const char* at = source.data + i * step + w * PER_WORD * SIZE;
          _mm512_storeu_ps(target + i * stride + w,
                           words_along<Half, FromHalf>(at, k_size - w * PER_WORD));
        }
      return;
    }
    for (Int i = 0; i < count; i += 16)
      for (Int w = 0; w < words; w += 16) {
        const char* at = source.data + i * step + w * PER_WORD * SIZE;
#pragma GCC unroll 16
        for (int r = 0; r < 16; r++, at += step) {
          block[r] = words_along<Half, FromHalf>(at, i + r < count ? k_size - w * PER_WORD : 0);
          prefetch(at + 16 * step);
          if (Half && !FromHalf) prefetch(at + 16 * step + 64);
        }
        transpose(block);
#pragma GCC unroll 16
        for (int r = 0; r < 16; r++) _mm512_storeu_ps(right_at(i, w + r), block[r]);
      }
    return;
  }
  const Int step = source.stride[3] * SIZE;
  if (right) {
    for (Int w = 0; w < round_up(words, 16); w++)
      for (Int i = 0; i < count; i += 16) {
        const char* at = source.data + w * PER_WORD * step + i * SIZE;
        for (int r = 0; r < PER_WORD; r++) prefetch(at + (16 + r) * step);
        _mm512_storeu_ps(right_at(i, w), words_across<Half, FromHalf>(at, step, first(count - i),
                                                                      k_size - w * PER_WORD));
      }
    return;
  }
  for (Int w = 0; w < words; w += 16)
    for (Int i = 0; i < count; i += 16) {
      const char* at = source.data + w * PER_WORD * step + i * SIZE;
#pragma GCC unroll 16
      for (int r = 0; r < 16; r++, at += PER_WORD * step) {
        Int left = k_size - (w + r) * PER_WORD;
        block[r] = words_across<Half, FromHalf>(at, step, first(count - i), left);
        for (int p = 0; p < PER_WORD; p++) prefetch(at + (16 * PER_WORD + p) * step);
      }
      transpose(block);
#pragma GCC unroll 16
      for (int r = 0; r < 16; r++) _mm512_storeu_ps(target + (i + r) * stride + w, block[r]);
    }
}

inline void pack(bool half, bool right, Word* target, Int stride, Tensor source, Int count, Int k_size) {
  auto kernel = half ? (source.half ? pack_as<true, true> : pack_as<true, false>)
                     : (source.half ? pack_as<false, true> : pack_as<false, false>);
  kernel(right, target, stride, source, count, k_size);
}

// The shape of a packed operand.
struct Packed {
  Packed(bool half, Int count, Int k_size)
      : half(half), count(count), k_size(k_size), words(words_of(k_size, half)) {}

  // An odd number of cache lines, so that rows do not all fall into one set of the cache.
  Int row_stride() const { return round_up(words, 16) | 16; }
  Int panel_stride() const { return round_up(words, 16) * PANEL; }
  Int left_size() const { return round_up(count, 16) * row_stride(); }
  Int right_size() const { return ceil_div(count, PANEL) * panel_stride(); }

  void left(Word* target, Tensor source, Int some) const {
    pack(half, false, target, row_stride(), source, some, k_size);
  }
  void right(Word* target, Tensor source, Int some) const {
    pack(half, true, target, panel_stride(), source, some, k_size);
  }

  bool half;
  Int count, k_size, words;
};

}  // namespace
