// The cache-blocked GEMM that matmul and convolution share.

namespace {

constexpr Int STRIP = 96;        // the rows of a tile
constexpr Int BLOCK_WORDS = 768;  // the K of a block: a strip and a panel fit in L2 together

// A block of an operand, in the layout of the tile matmul.
struct Block {
  const Word* data;
  Int stride;
};

struct Span {
  Int begin, count;
};

// Cuts `total` into the fewest pieces of at most `limit`, as even as multiples of `unit` can be.
constexpr Int even_pieces(Int total, Int limit, Int unit) {
  return round_up(ceil_div(total, ceil_div(total, limit)), unit);
}

// How a matmul is cut into tasks, and a task into blocks.
struct Blocking {
  bool half;
  Int rows, columns, words;  // of the whole
  Int task_rows, task_columns, block_words = even_pieces(words, BLOCK_WORDS, 16);

  Int tasks() const { return ceil_div(rows, task_rows) * ceil_div(columns, task_columns); }

  // Halves the longer side of a task until every thread has `each`.
  void share_among(Int threads, Int each = 6) {
    while (threads > 1 && tasks() < each * threads) {
      if (task_columns > PANEL && (task_columns >= task_rows || task_rows <= 48))
        task_columns = round_up(task_columns / 2, PANEL);
      else if (task_rows > 48)
        task_rows = round_up(task_rows / 2, 6);
      else
        return;
    }
  }

  // `left(rows, words, scratch)` and `right(columns, words, scratch)` give blocks, packing them
  // into the scratch if they must.
  template <class Left, class Right, class Store>
  void run(Int task, Left left, Right right, const Store& epilogue) const {
    const Int across = ceil_div(columns, task_columns);
    const Int row = task / across * task_rows, column = task % across * task_columns;
    const Int height = std::min(task_rows, rows - row), width = std::min(task_columns, columns - column);
    const bool one_block = words <= block_words;
    Word *left_scratch, *right_scratch;
    float* sums;
    own_scratch.split(std::pair(&left_scratch, STRIP * (block_words + 48)),
                      std::pair(&right_scratch, round_up(width, PANEL) * block_words),
                      std::pair(&sums, one_block ? STRIP * PANEL : height * round_up(width, PANEL)));
    const Int strip = even_pieces(height, STRIP, 6);
    for (Int w = 0; w < words; w += block_words) {
      const Span k_size{w, std::min(block_words, words - w)};
      const Block b = right(Span{column, width}, k_size, right_scratch);
      for (Int i = 0; i < height; i += strip) {
        const Int m = std::min(strip, height - i);
        const Block a = left(Span{row + i, m}, k_size, left_scratch);
        for (Int j = 0; j < width; j += PANEL) {
          const Int n = std::min(PANEL, width - j);
          float* tile = one_block ? sums : sums + j * height + i * PANEL;
          tile_matmul(half, m, round_up(n, 16), k_size.count, a.data, a.stride,
                       b.data + j / PANEL * b.stride, tile, PANEL, w > 0);
          if (w + block_words >= words) epilogue.apply(tile, PANEL, row + i, m, column + j, n);
        }
      }
    }
  }
};

inline Block block_of_right(const Word* whole, const Packed& shape, Span columns, Span words) {
  return {whole + columns.begin / PANEL * shape.panel_stride() + words.begin * PANEL,
          shape.panel_stride()};
}

}  // namespace
