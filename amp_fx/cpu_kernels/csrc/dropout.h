// Dropout's mask as bytes, from Philox4x32-10 (Salmon et al., 2011). Each byte depends only on the
// seed and its position, whatever the number of threads.

namespace {

struct Dropout {
  Int threads, count;
  uint64_t seed;
  double probability;
  uint8_t* kept;
};

// One bit for each word of 8 counters. A lane holds its word in the lower 32 bits.
INLINE uint32_t at_least(uint32_t threshold, uint64_t seed, Int first_counter) {
  using Lanes = uint64_t __attribute__((vector_size(64)));
  auto times = [](Lanes x, Int factor) { return Lanes(_mm512_mul_epu32(__m512i(x), _mm512_set1_epi64(factor))); };
  const Lanes counter = Lanes{0, 1, 2, 3, 4, 5, 6, 7} + uint64_t(first_counter);
  Lanes words[4] = {counter, counter >> 32, {}, {}};
  uint32_t low = seed, high = seed >> 32, bits = 0;
#pragma GCC unroll 10
  for (int round = 0; round < 10; round++, low += 0x9e3779b9, high += 0xbb67ae85) {
    const Lanes a = times(words[0], 0xd2511f53), b = times(words[2], 0xcd9e8d57);
    words[0] = (b >> 32) ^ words[1] ^ low, words[1] = b;
    words[2] = (a >> 32) ^ words[3] ^ high, words[3] = a;
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; i++)
    bits |= uint32_t(_mm512_cmpge_epu64_mask(__m512i(words[i] << 32), _mm512_set1_epi64(uint64_t(threshold) << 32))) << 8 * i;
  return bits;
}

void dropout(const Dropout& given) {
  constexpr Int EACH = 1 << 16;
  in_parallel(given.threads, ceil_div(given.count, EACH), [&](Tasks& tasks) {
    const Dropout p = given;
    const uint32_t threshold = p.probability * 4294967296.0;
    for (Int task; tasks.next(task);)
      for (Int i = task * EACH; i < std::min(p.count, (task + 1) * EACH); i += 32)
        _mm256_mask_storeu_epi8(p.kept + i, first(p.count - i),
                                _mm256_maskz_set1_epi8(at_least(threshold, p.seed, i / 4), 1));
  });
}

}  // namespace

extern "C" int amp_fx_dropout(const Dropout* p) {
  return guarded([&] { dropout(*p); });
}
