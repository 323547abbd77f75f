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
  static constexpr int COLUMNS = PANEL;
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

// The integer sums of a tile, as the epilogue reads them: without OFFSET, and times each row's scale.
struct ByteSums {
  using Words = Word __attribute__((vector_size(4 * LANES)));
  const Word *tile, *column_sums;
  const float* row_scales;

  INLINE Words offsets(Int column) const { return Words(load(column_sums + column, false, first(LANES))) * ByteDot::OFFSET; }
  INLINE Vec at(Int row, Int column, uint32_t, Words offsets) const {
    const Words sums = Words(load(tile + row * PANEL + column, false, first(LANES)));
    return __builtin_convertvector(Ints(sums - offsets), Vec) * row_scales[row];
  }
};

template <int Distance, int... Lane>
INLINE Vec butterfly(Vec x, std::integer_sequence<int, Lane...>) {
  if constexpr (Distance >= LANES) return x;
  else return fma(x, Vec{(Lane & Distance ? -1.0f : 1.0f)...}, shuffled<(Lane ^ Distance)...>(x));
}

INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }

template <int Distance, int... Lane>
INLINE int32_t largest_of(Ints x, std::integer_sequence<int, Lane...> each) {
  const Ints other = shuffled<(Lane ^ Distance)...>(x);
  if constexpr (Distance == 0) return x[0];
  else return largest_of<Distance / 2>(larger(x, other), each);
}

// Stores the last byte of each lane.
INLINE void store_low_bytes(Word* target, Ints x) {
#if defined(AMP_FX_LONG_VECTORS) && !defined(AMP_FX_PORTABLE)
  _mm_storeu_si128((__m128i*)target, _mm512_cvtepi32_epi8(__m512i(x)));
#elif defined(__AVX2__) && !defined(AMP_FX_PORTABLE)
  const Ints both = Ints(_mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400)));
  target[0] = both[0], target[1] = both[4];
#else
  using Bytes = int8_t __attribute__((vector_size(LANES)));
  const Bytes bytes = __builtin_convertvector(x, Bytes);
  std::memcpy(target, &bytes, LANES);
#endif
}

// Quantizes one row to bytes, from -limit to limit plus `offset`, and returns its scale: NaN if the row is not finite.
// The row is multiplied by `factor` first. `rotated` is scratch for the rotated floats.
template <bool Half>
float quantize_row(Tensor row, Int k_size, float factor, int limit, int offset, float* rotated, Word* target) {
  constexpr int VECTORS = HADAMARD_BLOCK / LANES, SIZE = Half ? 2 : 4;
  constexpr auto EACH = std::make_integer_sequence<int, LANES>();
  const Int padded = round_up(k_size, HADAMARD_BLOCK);
  Ints top{};  // as integers, NaN is above infinity
  auto rotate = [&](Int k, Int count) __attribute__((always_inline)) {
    Vec x[VECTORS];
    for (Int at = 0; at < HADAMARD_BLOCK * SIZE; at += 64) __builtin_prefetch(row.data + k * SIZE + at + 2048);
    EACH_OF(VECTORS) x[j] = factor * load(row.data + (k + j * LANES) * SIZE, Half, first(count - j * LANES));
    EACH_OF(VECTORS) x[j] = butterfly<1>(x[j], EACH);
    EACH_OF(VECTORS) x[j] = butterfly<2>(x[j], EACH);
    EACH_OF(VECTORS) x[j] = butterfly<4>(x[j], EACH);
    EACH_OF(VECTORS) x[j] = butterfly<8>(x[j], EACH);
#pragma GCC unroll 3
    for (int distance = 1; distance < VECTORS; distance *= 2)
      EACH_OF(VECTORS)
        if (!(j & distance)) {
          const Vec sum = x[j] + x[j + distance];
          x[j + distance] = x[j] - x[j + distance], x[j] = sum;
        }
    EACH_OF(VECTORS) store(rotated + k + j * LANES, false, first(LANES), x[j]);
    EACH_OF(VECTORS / 2) top = larger(top, larger(Ints(magnitude(x[2 * j])), Ints(magnitude(x[2 * j + 1]))));
  };
  Int done = 0;
  for (; done + HADAMARD_BLOCK <= k_size; done += HADAMARD_BLOCK) rotate(done, HADAMARD_BLOCK);
  if (done < k_size) rotate(done, k_size - done);
  const int32_t bits = largest_of<LANES / 2>(top, EACH);
  float largest;
  std::memcpy(&largest, &bits, 4);
  const bool is_usable = largest > 1e-36f && largest < INF;
  const Vec inverse = all(is_usable ? limit / largest : 0), magic = all(ROUNDER + offset);
  if (!is_usable) std::memset(target, offset, padded);
  for (Int k = 0; is_usable && k < padded; k += HADAMARD_BLOCK)
    EACH_OF(VECTORS)
      store_low_bytes(target + (k + j * LANES) / 4, Ints(fma(load(rotated + k + j * LANES, false, first(LANES)), inverse, magic)));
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

constexpr Int INT8_STRIP = 96;

// The layers that share one left operand, which is quantized once. Their panels are numbered through.
using Layers = std::vector<Matmul>;

inline Int panels_of(const Matmul& p) { return ceil_div(p.columns, PANEL); }

// Some rows of the left operand, and the memory that holds them quantized.
struct Strip {
  Int row, height, stride;
  Word* bytes;
  float* scales;

  Strip piece(Int number, Int count) const {
    const Int begin = number * height / count;
    return {row + begin, (number + 1) * height / count - begin, stride, bytes + begin * stride, scales + begin};
  }

  void quantize(const Matmul& p, float* rotated) const {
    for (Int i = 0; i < height; i++)  // a Hadamard matrix times itself is HADAMARD_BLOCK times the identity
      scales[i] = (p.a.half ? quantize_row<true> : quantize_row<false>)(p.a.from(row + i, 0), p.k_size, 1.0f / HADAMARD_BLOCK, ByteDot::LARGEST, ByteDot::OFFSET, rotated, bytes + i * stride);
  }

  // Multiplies at most INT8_STRIP rows by one panel, and stores the result.
  void multiply(const Layers& layers, Int panel) const {
    size_t layer = 0;
    while (panel >= panels_of(layers[layer])) panel -= panels_of(layers[layer++]);
    const Matmul& p = layers[layer];
    const Int padded = round_up(p.k_size, HADAMARD_BLOCK), words = padded / 4, panel_size = packed_words(p.k_size) * PANEL;
    const Word *b = (const Word*)p.b.data + panel * panel_size, *facts = b + words * PANEL;
    Epilogue epilogue = p.epilogue;  // it takes each column's scale
    epilogue.scale = floats((float*)facts - panel * PANEL, 0);
    const Int column = panel * PANEL, columns = std::min(PANEL, p.columns - column);
    auto finish = [&](const Word* sums, Int begin, Int count) {
      epilogue.apply(ByteSums{sums, facts + PANEL, scales + begin}, row + begin, count, column, columns);
    };
    if (amp_fx_whole_tiles && ByteDot::OFFSET == 128 && height > 4) {
      alignas(64) Word sums[INT8_STRIP * PANEL];
      at::native::cpublas::brgemm(height, PANEL, padded, 4 * stride, PANEL, PANEL, false, (const unsigned char*)bytes,
                                  (const signed char*)b, (int32_t*)sums, true);
      finish(sums, 0, height);
    } else {
      const Word* next = panel + 1 < panels_of(p) ? b + panel_size : (const Word*)layers[(layer + 1) % layers.size()].b.data;
      panel_tiles<ByteDot>(bytes, stride, height, b, next, 4 * PANEL, words, p.epilogue.result.from(row, column), finish);
    }
    for (Int i = 0; i < height; i++)
      if (scales[i] != scales[i]) {
        float sums[PANEL];
        matmul_of_nonfinite_row(p.a.from(row + i, 0), p.k_size, facts + 2 * PANEL, sums);
        epilogue.apply(sums, PANEL, row + i, 1, column, columns);
      }
  }
};

// With few strips for the threads, all rows are quantized first, and a task is a strip and some panels.
void int8_matmul_by_panels(const Layers& layers, Strip whole, Int strips, Int panels) {
  const Matmul& p = layers[0];
  shared_scratch.split(std::pair(&whole.bytes, p.rows * whole.stride), std::pair(&whole.scales, p.rows));
  const Int pieces = ceil_div(p.rows, 16), groups = std::min(panels, ceil_div(6 * p.threads, strips));
  in_parallel(p.threads, pieces, [&](Tasks& tasks) {
    float* rotated = (float*)own_scratch.take(4 * whole.stride);
    for (Int task; tasks.next(task);) whole.piece(task, pieces).quantize(p, rotated);
  });
  in_parallel(p.threads, strips * groups, [&](Tasks& tasks) {
    for (Int task; tasks.next(task);)
      for (Int group = task / strips, panel = group * panels / groups; panel < (group + 1) * panels / groups; panel++)
        whole.piece(task % strips, strips).multiply(layers, panel);
  });
}

// A thread quantizes a strip into its own scratch, and finds it in its cache for every panel. Once all
// strips are taken, it takes panels of the others' strips, whose scratch is then not written again.
void int8_matmul_by_strips(const Layers& layers, Strip whole, Int strips, Int panels) {
  const Matmul& p = layers[0];
  struct alignas(64) Progress {
    Strip strip;
    std::atomic<bool> is_quantized{false};
    std::atomic<Int> next_panel{0};
  };
  std::vector<Progress> progress(strips);
  auto multiply = [&](Progress& each) {
    for (Int panel; each.next_panel < panels && (panel = each.next_panel++) < panels;) each.strip.multiply(layers, panel);
  };
  in_parallel(p.threads, strips, [&](Tasks& tasks) {
    Strip own = whole;
    float* rotated;
    own_scratch.split(std::pair(&own.bytes, INT8_STRIP * own.stride), std::pair(&own.scales, INT8_STRIP), std::pair(&rotated, 4 * own.stride));
    for (Int task; tasks.next(task);) {
      own.row = task * INT8_STRIP, own.height = std::min(INT8_STRIP, p.rows - own.row);
      own.quantize(p, rotated);
      progress[task].strip = own, progress[task].is_quantized = true;
      multiply(progress[task]);
    }
    for (Progress& each : progress) {
      while (!each.is_quantized) std::this_thread::yield();
      multiply(each);
    }
  });
}

void int8_matmuls(const Layers& layers) {
  const Matmul& p = layers[0];
  Int panels = 0;
  for (const Matmul& each : layers) {
    panels += panels_of(each);
    fault_in(p.threads, each.epilogue.result.data, p.rows * each.columns * each.epilogue.result.size());
  }
  const Strip whole{0, p.rows, round_up(p.k_size, HADAMARD_BLOCK) / 4 | 16};
  const Int strips = ceil_div(p.rows, INT8_STRIP);
  (p.threads == 1 || strips >= 2 * p.threads ? int8_matmul_by_strips : int8_matmul_by_panels)(layers, whole, strips, panels);
}

}  // namespace
