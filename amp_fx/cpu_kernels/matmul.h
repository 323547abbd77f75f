// result = epilogue(a * b), where a and b are rounded to the compute type as they are packed.

namespace {

struct Matmul {
  Int threads, half, batches, rows, columns, depth;
  Tensor a, b;  // b is [column, depth]
  Int b_is_packed;
  Epilogue epilogue;
};

constexpr Int SHARED_WORDS = 4 << 20;  // the most that is packed once, for all threads to read
constexpr Int FEW_ROWS = 32;

// Dot products of `Rows` packed rows of a with 6 rows of b, which are read where they lie.
template <bool Half, bool FromHalf, int Rows>
INLINE void dots(const Word* a, Int a_stride, const char* (&b)[6], Int depth, float* tile,
                 const char*& ahead, Int lines) {
  constexpr Int ELEMENTS = Half ? 32 : 16;
  Vec sums[Rows][6] = {};
  auto step = [&](Int k, Int count) __attribute__((always_inline)) {
    Vec x[Rows];
#pragma GCC unroll 4
    for (int i = 0; i < Rows; i++) x[i] = _mm512_load_ps(a + i * a_stride + k / (ELEMENTS / 16));
#pragma GCC unroll 6
    for (int j = 0; j < 6; j++) {
      Vec w = words_along<Half, FromHalf>(b[j] + k * (FromHalf ? 2 : 4), count);
#pragma GCC unroll 4
      for (int i = 0; i < Rows; i++)
        sums[i][j] = Half ? _mm512_dpbf16_ps(sums[i][j], __m512bh(x[i]), __m512bh(w))
                          : fma(x[i], w, sums[i][j]);
    }
  };
  Int k = 0;
  for (; k + ELEMENTS <= depth; k += ELEMENTS) {
    step(k, ELEMENTS);
    for (Int line = 0; line < lines; line++, ahead += 64) prefetch(ahead);
  }
  if (k < depth) step(k, depth - k);
#pragma GCC unroll 4
  for (int i = 0; i < Rows; i++)
#pragma GCC unroll 6
    for (int j = 0; j < 6; j++) tile[i * PANEL + j] = _mm512_reduce_add_ps(sums[i][j]);
}

// With few rows, the time goes into reading b, so it is read once, in order, and never packed.
template <bool Half, bool FromHalf>
void few_rows(const Matmul& p) {
  constexpr Int WIDTH = 48;
  const Packed shape(Half, p.rows, p.depth);
  const Int stride = shape.row_stride(), groups = ceil_div(p.rows, 4);
  Word* a = shared_scratch.take(shape.left_size());
  shape.left(a, p.a, p.rows);
  std::fill(a + p.rows * stride, a + 4 * groups * stride, 0);
  const Int lines = groups == 1 ? 0 : ceil_div(Half && !FromHalf ? 12 : 6, groups);
  const Int run = std::clamp<Int>(p.columns / (8 * p.threads * WIDTH), 1, 16) * WIDTH;
  in_parallel(p.threads, ceil_div(p.columns, run), [&](Tasks& tasks) {
    float tile[FEW_ROWS * PANEL];
    for (Int task; tasks.next(task);)
      for (Int n = task * run; n < std::min(p.columns, (task + 1) * run); n += WIDTH) {
        const Int width = std::min(WIDTH, p.columns - n);
        for (Int j = 0; j < width; j += 6) {
          const char *b[6], *ahead = p.b.at(n + j + 6);
          for (int r = 0; r < 6; r++) b[r] = p.b.at(std::min(n + j + r, p.columns - 1));
          if (p.rows == 1)
            dots<Half, FromHalf, 1>(a, stride, b, p.depth, tile + j, ahead, Half && !FromHalf ? 12 : 6);
          else
            for (Int i = 0; i < p.rows; i += 4)
              dots<Half, FromHalf, 4>(a + i * stride, stride, b, p.depth, tile + i * PANEL + j, ahead,
                                      lines ? lines : 6);
        }
        p.epilogue.apply(tile, PANEL, 0, p.rows, n, width);
      }
  });
}

inline void pack_whole_right(Int threads, Word* target, const Packed& shape, Tensor source) {
  const Int width = source.stride[3] == 1 ? PANEL : 4 * PANEL;
  in_parallel(threads, ceil_div(shape.count, width), [&](Tasks& tasks) {
    for (Int task; tasks.next(task);)
      shape.right(target + task * width / PANEL * shape.panel_stride(), source.from(task * width, 0),
                  std::min(width, shape.count - task * width));
  });
}

inline void pack_whole_left(Int threads, Word* target, const Packed& shape, Tensor source) {
  in_parallel(threads, ceil_div(shape.count, STRIP), [&](Tasks& tasks) {
    for (Int task; tasks.next(task);)
      shape.left(target + task * STRIP * shape.row_stride(), source.from(task * STRIP, 0),
                 std::min(STRIP, shape.count - task * STRIP));
  });
}

void matmul(const Matmul& p) {
  const bool half = p.half, single = p.batches == 1;
  prefer_huge_pages(p.epilogue.result.data, p.batches * p.rows * p.columns * p.epilogue.result.size());
  if (single && !p.b_is_packed && p.b.stride[3] == 1 && p.rows <= FEW_ROWS && p.depth >= 128) {
    if (!half && !p.b.half) return few_rows<false, false>(p);
    if (half) return p.b.half ? few_rows<true, true>(p) : few_rows<true, false>(p);
  }

  // An operand is read where it lies, or packed once for all, or packed by each task that needs it.
  const Packed a_shape(half, p.rows, p.depth), b_shape(half, p.columns, p.depth);
  const Int per_word = half ? 2 : 1;
  Block whole_a{nullptr, 0};
  const Word* whole_b = p.b_is_packed ? (const Word*)p.b.data : nullptr;
  const bool a_fits = p.a.half == p.half && p.a.stride[3] == 1 && p.a.stride[2] >= p.depth &&
                      p.depth % per_word == 0 && p.a.stride[2] % per_word == 0;
  const bool tall = a_fits ? p.rows > 2048 || p.columns < 4 * PANEL * p.threads : p.rows > p.columns;
  if (single && !whole_b && tall && p.rows > STRIP && b_shape.right_size() <= SHARED_WORDS) {
    Word* packed = shared_scratch.take(b_shape.right_size());
    pack_whole_right(p.threads, packed, b_shape, p.b);
    whole_b = packed;
  } else if (single && !a_fits && p.columns > PANEL && a_shape.left_size() <= SHARED_WORDS &&
             (!whole_b || p.rows <= p.columns)) {
    Word* packed = shared_scratch.take(a_shape.left_size());
    pack_whole_left(p.threads, packed, a_shape, p.a);
    whole_a = {packed, a_shape.row_stride()};
  }

  Blocking blocking{half, p.rows, p.columns, a_shape.words, 0, 0};
  const bool packs_a = !a_fits && !whole_a.data;
  if (whole_b && packs_a) {
    blocking.task_rows = STRIP;
    blocking.task_columns = even_pieces(p.columns, 1024, PANEL);
  } else {
    const bool wide = packs_a || p.b.stride[3] != 1 || a_shape.left_size() > SHARED_WORDS / 2;
    blocking.task_rows = even_pieces(p.rows, whole_b ? 384 : 2048, 6);
    blocking.task_columns = even_pieces(p.columns, wide ? 4 * PANEL : 2 * PANEL, PANEL);
    if (!whole_b)  // cutting the rows would pack b again
      while (blocking.task_columns > PANEL && !packs_a && blocking.tasks() * p.batches < 6 * p.threads &&
             p.threads > 1)
        blocking.task_columns -= PANEL;
  }
  if (whole_b || blocking.tasks() * p.batches < 2 * p.threads)
    blocking.share_among(ceil_div(p.threads, p.batches));

  const Int each = blocking.tasks();
  in_parallel(p.threads, p.batches * each, [&](Tasks& tasks) {
    for (Int task; tasks.next(task);) {
      const Tensor a = p.a.matrix(0, task / each), b = p.b.matrix(0, task / each);
      Epilogue epilogue = p.epilogue;
      epilogue.result = epilogue.result.matrix(0, task / each);
      auto part = [&](Span span, Span words) {
        return Packed(half, span.count, std::min(words.count * per_word, p.depth - words.begin * per_word));
      };
      auto left = [&](Span rows, Span words, Word* scratch) -> Block {
        if (whole_a.data) return {whole_a.data + rows.begin * whole_a.stride + words.begin, whole_a.stride};
        const Tensor source = a.from(rows.begin, words.begin * per_word);
        if (a_fits) return {(const Word*)source.data, a.stride[2] / per_word};
        part(rows, words).left(scratch, source, rows.count);
        return {scratch, part(rows, words).row_stride()};
      };
      auto right = [&](Span columns, Span words, Word* scratch) -> Block {
        if (whole_b) return block_of_right(whole_b, b_shape, columns, words);
        part(columns, words).right(scratch, b.from(columns.begin, words.begin * per_word), columns.count);
        return {scratch, part(columns, words).panel_stride()};
      };
      blocking.run(task % each, left, right, epilogue);
    }
  });
}

}  // namespace

extern "C" int amp_fx_matmul(const Matmul* p) {
  return guarded([&] { matmul(*p); });
}
