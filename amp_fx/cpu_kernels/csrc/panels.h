// Register tiles on a packed right operand. Unlike oneDNN's, they fetch the next panel as they go,
// which is what counts when a weight is read once and comes from memory.

namespace {

// Spreads the fetching of `bytes` bytes for each word of K, at most 256, over the steps of `tiles` tiles.
struct Ahead {
  Ahead(const Word* next, Int bytes, Int tiles) : at((const char*)next), step(ceil_div(bytes, tiles)) {}
  INLINE void fetch() {
    __builtin_prefetch(at, 0, 2);
    if (__builtin_expect(step > 64, false))
      for (int line = 64; line < 256; line += 64) __builtin_prefetch(at + line, 0, 2);
    at += step;
  }
  const char* at;
  const Int step;
};

// sums[Rows, Dot::COLUMNS] = a * b. `Dot` adds the product of two vectors of words to a vector of sums.
template <class Dot, int Rows>
void register_tile(const Word* a, Int stride, const Word* b, Int words, Word* sums, Ahead& given) {
  constexpr int WIDTH = Dot::VECTORS;
  Ahead ahead = given;
  for (Int column = 0; column < Dot::COLUMNS; column += WIDTH * LANES) {
    Ints held[Rows][WIDTH] = {};
    for (Int k = 0; k < words; k++) {
      Ints right[WIDTH];
#pragma GCC unroll 4
      for (int j = 0; j < WIDTH; j++) std::memcpy(&right[j], b + k * PANEL + column + j * LANES, sizeof(Ints));
#pragma GCC unroll 6
      for (int i = 0; i < Rows; i++) {
        const Ints left = int32_t(a[i * stride + k]) + Ints{};
#pragma GCC unroll 4
        for (int j = 0; j < WIDTH; j++) held[i][j] = Dot::add(held[i][j], left, right[j]);
      }
      if (!column) ahead.fetch();
    }
#pragma GCC unroll 6
    for (int i = 0; i < Rows; i++)
#pragma GCC unroll 4
      for (int j = 0; j < WIDTH; j++) {
        const Ints sum = held[i][j];
        std::memcpy(sums + i * PANEL + column + j * LANES, &sum, sizeof sum);
      }
  }
  given.at = ahead.at;
}

// Calls finish(sums, row, height) after each tile, whose part of `result` is fetched meanwhile.
// So is `next`, which has `next_bytes` bytes for each word of K.
template <class Dot, class Finish>
INLINE void panel_tiles(const Word* a, Int stride, Int rows, const Word* b, const Word* next, Int next_bytes, Int words, Tensor result, Finish finish) {
  constexpr int MOST = Dot::ROWS;
  static constexpr decltype(&register_tile<Dot, 1>) TILES[] = {
      register_tile<Dot, 1>, register_tile<Dot, 2>, register_tile<Dot, 3>, register_tile<Dot, 4>,
      register_tile<Dot, std::min(5, MOST)>, register_tile<Dot, MOST>};
  alignas(64) Word sums[MOST * PANEL];
  const Int tiles = ceil_div(rows, MOST), least = rows / tiles, taller = rows % tiles;
  Ahead ahead(next, next_bytes, tiles);
  for (Int tile = 0, row = 0; tile < tiles; tile++) {
    const Int height = least + (tile < taller);
    for (Int i = row; i < row + height; i++)
      for (Int at = 0; at < Dot::COLUMNS * result.size(); at += 64) __builtin_prefetch(result.at(i) + at, 1, 3);
    TILES[height - 1](a + row * stride, stride, b, words, sums, ahead);
    finish(sums, row, height);
    row += height;
  }
}

}  // namespace
