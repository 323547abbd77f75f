// result = epilogue(a * b), where a and b are cast to the compute type as they are packed.

#if !defined(__AVX512BF16__) && !defined(AMP_FX_PORTABLE)
#error "the full build needs a compiler and a CPU with AVX512-BF16"
#endif
#define AMP_FX_FULL

namespace {

constexpr bool READS_COLUMNS = true;  // the left operand may have dense columns instead of rows

constexpr Int SHARED_WORDS = 4 << 20;  // the most that is packed once, for all threads to read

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

template <int Vectors>
struct HalfDot {
  static constexpr int ROWS = 6, VECTORS = Vectors, COLUMNS = Vectors * LANES;
  static INLINE Ints add(Ints sum, Ints a, Ints b) { return Ints(_mm512_dpbf16_ps(Vec(sum), __m512bh(a), __m512bh(b))); }
};

// Multiplies some rows of a, which start at `a`, by one panel of a packed b, and stores the result.
inline void on_packed_panel(const Matmul& p, Block a, Span rows, Int panel, const Word* next, Int next_bytes) {
  const Packed shape(true, p.columns, p.k_size);
  const Int column = panel * PANEL, columns = std::min(PANEL, p.columns - column);
  auto finish = [&](const Word* sums, Int row, Int height) {
    p.epilogue.apply((const float*)sums, PANEL, rows.begin + row, height, column, columns);
  };
  auto run = [&](auto dot) {
    panel_tiles<decltype(dot)>(a.data, a.stride, rows.count, (const Word*)p.b.data + panel * shape.panel_stride(), next, next_bytes,
                               shape.words, p.epilogue.result.from(rows.begin, column), finish);
  };
  columns > 48 ? run(HalfDot<4>()) : columns > 32 ? run(HalfDot<3>()) : run(HalfDot<2>());
}

constexpr Int FEW_ROWS_PACKED = 96;

inline void few_rows_on_packed(const Matmul& p) {
  const Packed a_shape(true, p.rows, p.k_size), b_shape(true, p.columns, p.k_size);
  Word* a = shared_scratch.take(a_shape.left_size());
  a_shape.left(a, p.a, p.rows);
  const Int panels = ceil_div(p.columns, PANEL), groups = std::min(panels, p.threads == 1 ? 1 : 3 * p.threads);
  in_parallel(p.threads, groups, [&](Tasks& tasks) {
    for (Int group; tasks.next(group);)
      for (Int panel = group * panels / groups; panel < (group + 1) * panels / groups; panel++)
        on_packed_panel(p, {a, a_shape.row_stride()}, {0, p.rows}, panel, (const Word*)p.b.data + (panel + 1) * b_shape.panel_stride(), 4 * PANEL);
  });
}

constexpr Int CACHED_WORDS = 256 << 10;  // a packed weight that stays in L2

// With many rows and a small weight, the time goes into reading a and writing the result. So both are
// fetched while the tiles run, and a is read in place.
inline void many_rows_on_packed(const Matmul& p) {
  constexpr Int ROWS = 48;
  const Int stride = p.a.stride[2] / 2, panels = ceil_div(p.columns, PANEL), words = p.k_size / 2;
  const Int strips = ceil_div(p.rows, ROWS), run = ceil_div(strips, 32 * p.threads), share = ceil_div(ROWS, panels);
  in_parallel(p.threads, ceil_div(strips, run), [&](Tasks& tasks) {
    for (Int strip = -1; tasks.next_in_run(strip, run) && strip < strips;) {
      const Span rows{strip * ROWS, std::min(ROWS, p.rows - strip * ROWS)};
      const Word* a = (const Word*)p.a.at(rows.begin);
      for (Int panel = 0; panel < panels; panel++)
        on_packed_panel(p, {a, stride}, rows, panel, a + (ROWS + panel * share) * words, 4 * share);
    }
  });
}

void matmul(const Matmul& p) {
  const bool half = p.half, single = p.batches == 1;
  fault_in(p.threads, p.epilogue.result.data, p.batches * p.rows * p.columns * p.epilogue.result.size());
  if (half && p.b_is_packed && p.rows <= (amp_fx_whole_tiles ? 4 : FEW_ROWS_PACKED)) return few_rows_on_packed(p);
  if (single && !p.b_is_packed && p.b.stride[3] == 1 && p.rows <= FEW_ROWS && p.k_size >= 128) {
    if (!half && !p.b.half) return few_rows<false, false>(p);
    if (half) return p.b.half ? few_rows<true, true>(p) : few_rows<true, false>(p);
  }

  // An operand is read in place, or packed once for all, or packed by each task that needs it.
  const Packed a_shape(half, p.rows, p.k_size), b_shape(half, p.columns, p.k_size);
  const Int per_word = half ? 2 : 1;
  Block whole_a{nullptr, 0};
  const Word* whole_b = p.b_is_packed ? (const Word*)p.b.data : nullptr;
  const bool a_fits = p.a.half == p.half && p.a.stride[3] == 1 && p.a.stride[2] >= p.k_size &&
                      p.a.stride[2] < 1 << 22 &&  // oneDNN addresses a tile in 32 bits
                      p.k_size == padded_words(a_shape.words, half) * per_word && p.a.stride[2] % per_word == 0;
  if (half && whole_b && a_fits && !amp_fx_whole_tiles && b_shape.right_size() <= CACHED_WORDS && p.rows >= 192 * p.threads)
    return many_rows_on_packed(p);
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
    const bool wide_tasks = packs_a || p.b.stride[3] != 1 || a_shape.left_size() > SHARED_WORDS / 2;
    blocking.task_rows = even_pieces(p.rows, whole_b ? 384 : 2048, 6);
    blocking.task_columns = even_pieces(p.columns, wide_tasks ? 4 * PANEL : 2 * PANEL, PANEL);
    if (!whole_b)  // cutting the rows would pack b again
      while (blocking.task_columns > PANEL && !packs_a && blocking.tasks() * p.batches < 6 * p.threads &&
             p.threads > 1)
        blocking.task_columns -= PANEL;
  }
  if (whole_b || blocking.tasks() * p.batches < 2 * p.threads)
    blocking.share_among(ceil_div(p.threads, p.batches), whole_b ? 6 : 3);

  const Int each = blocking.tasks();
  in_parallel(p.threads, p.batches * each, [&](Tasks& tasks) {
    for (Int task; tasks.next(task);) {
      const Tensor a = p.a.matrix(0, task / each), b = p.b.matrix(0, task / each);
      Epilogue epilogue = p.epilogue;
      epilogue.result = epilogue.result.matrix(0, task / each);
      auto part = [&](Span span, Span words) {
        return Packed(half, span.count, std::min(words.count * per_word, p.k_size - words.begin * per_word));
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
