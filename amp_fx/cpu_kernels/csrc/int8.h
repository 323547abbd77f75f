// A linear layer in int8. Both operands are rotated by a Hadamard matrix in blocks of 64 along K,
// which leaves the result as it is and spreads outliers. Each row is then quantized with a scale of
// its own. The integer sums are exact on every CPU.
//
// A packed weight is [panel][word][column in the panel]. A column has its bytes, then its scale, the
// sum of its bytes, and the signs of the weights as they were, one bit each.

namespace {

constexpr Int HADAMARD_BLOCK = 64;
constexpr Int packed_words(Int k_size) { return round_up(k_size, HADAMARD_BLOCK) / 4 + 2 + round_up(k_size, HADAMARD_BLOCK) / 32; }

// x86 multiplies unsigned bytes by signed ones, so there the left operand is stored plus OFFSET.
struct ByteDot {
#if defined(__AVX512VNNI__) && defined(__AVX512VL__) && !defined(AMP_FX_PORTABLE)
  static constexpr int ROWS = 6, VECTORS = LANES / 4, LARGEST = 127, OFFSET = 128;
  static INLINE Ints add(Ints sum, Ints a, Ints b) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
#elif defined(__AVX2__) && !defined(AMP_FX_PORTABLE)
  // AVX2 adds two products in 16 bits, with saturation. So the left operand gets 7 bits.
  static constexpr int ROWS = 6, VECTORS = 2, LARGEST = 63, OFFSET = 64;
  static INLINE Ints add(Ints sum, Ints a, Ints b) {
    const __m256i pairs = _mm256_maddubs_epi16(__m256i(a), __m256i(b));
    sum += Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
    asm("" : "+x"(sum));  // or the compiler reorders the tile, and spills
    return sum;
  }
#else
  static constexpr int ROWS = 4, VECTORS = 1, LARGEST = 127, OFFSET = 0;
  static INLINE Ints add(Ints sum, Ints a, Ints b) {
    for (int shift = 0; shift < 32; shift += 8) sum += (a << shift >> 24) * (b << shift >> 24);
    return sum;
  }
#endif
};

template <int Distance, int... Lane>
INLINE Vec butterfly(Vec x, std::integer_sequence<int, Lane...>) {
  if constexpr (Distance >= LANES) return x;
  else return fma(x, Vec{(Lane & Distance ? -1.0f : 1.0f)...}, shuffled<(Lane ^ Distance)...>(x));
}

template <int Distance, int... Lane>
INLINE int32_t largest_of(Ints x, std::integer_sequence<int, Lane...> each) {
  const Ints other = shuffled<(Lane ^ Distance)...>(x);
  if constexpr (Distance == 0) return x[0];
  else return largest_of<Distance / 2>(x > other ? x : other, each);
}

// Quantizes one row to bytes, from -limit to limit plus `offset`, and returns its scale: NaN if the row is not finite.
// The row is multiplied by `factor` first. `rotated` is scratch for the rotated floats.
template <bool Half>
float quantize_row(Tensor row, Int k_size, float factor, int limit, int offset, float* rotated, Word* target) {
  constexpr int VECTORS = HADAMARD_BLOCK / LANES;
  constexpr auto EACH = std::make_integer_sequence<int, LANES>();
  const Int padded = round_up(k_size, HADAMARD_BLOCK);
  Ints top{};  // as integers, NaN is above infinity
  for (Int k = 0; k < padded; k += HADAMARD_BLOCK) {
    Vec x[VECTORS];
    for (Int at = 0; at < HADAMARD_BLOCK * (Half ? 2 : 4); at += 64) __builtin_prefetch(row.data + k * (Half ? 2 : 4) + at + 2048);
#pragma GCC unroll 8
    for (int j = 0; j < VECTORS; j++) {
      const char* at = row.data + (k + j * LANES) * (Half ? 2 : 4);
      x[j] = factor * (k + HADAMARD_BLOCK <= k_size ? load(at, Half, first(LANES)) : load(at, Half, first(k_size - k - j * LANES)));
      x[j] = butterfly<8>(butterfly<4>(butterfly<2>(butterfly<1>(x[j], EACH), EACH), EACH), EACH);
    }
#pragma GCC unroll 3
    for (int distance = 1; distance < VECTORS; distance *= 2)
#pragma GCC unroll 8
      for (int j = 0; j < VECTORS; j++)
        if (!(j & distance)) {
          const Vec sum = x[j] + x[j + distance];
          x[j + distance] = x[j] - x[j + distance], x[j] = sum;
        }
#pragma GCC unroll 8
    for (int j = 0; j < VECTORS; j++) {
      top = Ints(magnitude(x[j])) > top ? Ints(magnitude(x[j])) : top;
      store(rotated + k + j * LANES, false, first(LANES), x[j]);
    }
  }
  const int32_t bits = largest_of<LANES / 2>(top, EACH);
  float largest;
  std::memcpy(&largest, &bits, 4);
  const bool is_usable = largest > 1e-36f && largest < INF;
  const Vec inverse = all(is_usable ? limit / largest : 0), magic = all(12582912.0f + offset);
  for (Int k = 0; k < padded; k += LANES) {  // the sum's last byte is the rounded value
    const Ints rounded = Ints(is_usable ? fma(load(rotated + k, false, first(LANES)), inverse, magic) : magic);
#if defined(AMP_FX_LONG_VECTORS) && !defined(AMP_FX_PORTABLE)
    _mm_storeu_si128((__m128i*)(target + k / 4), _mm512_cvtepi32_epi8(__m512i(rounded)));
#elif defined(__AVX2__) && !defined(AMP_FX_PORTABLE)
    const Ints both = Ints(_mm256_shuffle_epi8(__m256i(rounded), _mm256_set1_epi32(0x0c080400)));
    target[k / 4] = both[0], target[k / 4 + 1] = both[4];
#else
    using Bytes = int8_t __attribute__((vector_size(LANES)));
    const Bytes bytes = __builtin_convertvector(rounded, Bytes);
    std::memcpy(target + k / 4, &bytes, LANES);
#endif
  }
  return largest < INF ? largest / limit : INF - INF;
}

void pack_int8(Int threads, Tensor weight, Int columns, Int k_size, Word* packed) {
  const Int padded = round_up(k_size, HADAMARD_BLOCK), words = padded / 4, whole = packed_words(k_size);
  in_parallel(threads, ceil_div(columns, PANEL), [&](Tasks& tasks) {
    float* rotated;
    Word* rows;
    own_scratch.split(std::pair(&rotated, padded), std::pair(&rows, 16 * whole));
    for (Int panel; tasks.next(panel);)
      for (Int begin = 0; begin < PANEL; begin += 16) {
        for (Int j = 0; j < 16; j++) {
          const Int column = panel * PANEL + begin + j;
          Word* row = rows + j * whole;
          std::fill(row + (column < columns ? words : 0), row + whole, 0);
          if (column >= columns) continue;
          const Tensor source = weight.from(column, 0);
          const float scale = (source.half ? quantize_row<true> : quantize_row<false>)(source, k_size, 1, 127, 0, rotated, row);
          Ints sums{};
          for (Int k = 0; k < words; k += LANES)
            sums = ByteDot::add(sums, 0x01010101 + Ints{}, Ints(load(row + k, false, first(LANES))));
          int32_t sum = 0;
          for (int i = 0; i < LANES; i++) sum += sums[i];
          std::memcpy(row + words, &scale, 4), row[words + 1] = sum;
          for (Int k = 0; k < k_size; k += LANES)
            row[words + 2 + k / 32] |= negatives(load(source.at(0, k), source.half, first(k_size - k))) << k % 32;
        }
        for (Int k = 0; k < whole; k++)
          for (Int j = 0; j < 16; j++) packed[(panel * whole + k) * PANEL + begin + j] = rows[j * whole + k];
      }
  });
}

// A row with NaN or infinity gives what float32 would, which only the weights' signs decide.
inline void matmul_of_nonfinite_row(Tensor row, Int k_size, const Word* signs, float* result) {
  std::fill_n(result, PANEL, 0.0f);
  bool has_one = false;
  for (Int k = 0; k < k_size; k++)
    if (const float x = row.value(0, k); x - x != 0 && (has_one = true))
      for (Int j = 0; j < PANEL; j++) result[j] += signs[k / 32 * PANEL + j] >> k % 32 & 1 ? -x : x;
  if (!has_one) std::fill_n(result, PANEL, INF - INF);
}

void int8_matmul(const Matmul& p) {
  constexpr Int STRIP = 96, CHUNK = 16 * STRIP;
  const Int padded = round_up(p.k_size, HADAMARD_BLOCK), words = padded / 4, stride = words | 16;
  const Int panels = ceil_div(p.columns, PANEL), panel_size = packed_words(p.k_size) * PANEL;
  fault_in(p.threads, p.epilogue.result.data, p.rows * p.columns * p.epilogue.result.size());
  for (Int top = 0; top < p.rows; top += CHUNK) {
    const Int rows = std::min(CHUNK, p.rows - top), strips = ceil_div(rows, STRIP);
    Word* bytes;
    float* scales;
    shared_scratch.split(std::pair(&bytes, rows * stride), std::pair(&scales, rows));
    auto quantize_rows = [&](Int begin, Int end) {
      float* rotated = (float*)own_scratch.take(padded);
      for (Int i = begin; i < end; i++)  // a Hadamard matrix times itself is HADAMARD_BLOCK times the identity
        scales[i] = (p.a.half ? quantize_row<true> : quantize_row<false>)(p.a.from(top + i, 0), p.k_size, 1.0f / HADAMARD_BLOCK, ByteDot::LARGEST, ByteDot::OFFSET, rotated, bytes + i * stride);
    };
    // A task that has a strip to itself quantizes it, and finds it in its cache.
    const Int groups = p.threads == 1 ? 1 : std::min(panels, ceil_div(5 * p.threads, strips));
    if (groups > 1)
      in_parallel(p.threads, ceil_div(rows, 16), [&](Tasks& tasks) {
        for (Int task; tasks.next(task);) quantize_rows(16 * task, std::min(rows, 16 * task + 16));
      });
    in_parallel(p.threads, strips * groups, [&](Tasks& tasks) {
      for (Int task; tasks.next(task);) {
        const Int strip = task % strips, group = task / strips;
        const Int row = strip * rows / strips, height = (strip + 1) * rows / strips - row;
        if (groups == 1) quantize_rows(row, row + height);
        for (Int panel = group * panels / groups; panel < (group + 1) * panels / groups; panel++) {
          const Word *a = bytes + row * stride, *b = (const Word*)p.b.data + panel * panel_size, *facts = b + words * PANEL;
          Epilogue epilogue = p.epilogue;  // it takes each column's scale
          epilogue.scale = floats((float*)facts - panel * PANEL, 0);
          auto finish = [&](Word* sums, Int begin, Int count) {
            using Sums = Word __attribute__((vector_size(4 * LANES)));
            for (Int i = 0; i < count; i++) {
              const float scale = scales[row + begin + i];
              for (Int j = 0; j < PANEL; j += LANES) {
                const Sums sum = Sums(load(sums + i * PANEL + j, false, first(LANES)));
                const Sums added = Sums(load(facts + PANEL + j, false, first(LANES))) * ByteDot::OFFSET;
                store(sums + i * PANEL + j, false, first(LANES), __builtin_convertvector(Ints(sum - added), Vec) * scale);
              }
              if (scale != scale)
                matmul_of_nonfinite_row(p.a.from(top + row + begin + i, 0), p.k_size, facts + 2 * PANEL, (float*)sums + i * PANEL);
            }
            epilogue.apply((float*)sums, PANEL, top + row + begin, count, panel * PANEL, std::min(PANEL, p.columns - panel * PANEL));
          };
          if (amp_fx_whole_tiles && ByteDot::OFFSET == 128 && height > 4) {
            alignas(64) Word sums[STRIP * PANEL];
            at::native::cpublas::brgemm(height, PANEL, padded, 4 * stride, PANEL, PANEL, false, (const unsigned char*)a,
                                        (const signed char*)b, (int32_t*)sums, true);
            finish(sums, 0, height);
          } else {
            panel_tiles<ByteDot>(a, stride, height, b, b + panel_size, words, p.epilogue.result.from(top + row, panel * PANEL), finish);
          }
        }
      }
    });
  }
}

}  // namespace
