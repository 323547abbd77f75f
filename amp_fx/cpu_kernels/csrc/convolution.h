// Convolution on channels-last tensors, as an implicit GEMM: patches are gathered a tile at a time.
// K runs over (kernel row, kernel column, channel).

namespace {

struct Axis {
  Int size, outputs, kernel_size;
  Int origin, step, dilation;  // kernel offset t of output i reads origin + i * step + t * dilation
  Int first_offset, offset_step;     // and is the weight's first_offset + t * offset_step
};

// The patches of a dense channels-last image, as a matrix [output pixel, K].
struct Patches {
  const char* data;
  Int half, batches, channels;
  Axis y, x;

  Int pixels() const { return batches * y.outputs * x.outputs; }
  Int k_size() const { return y.kernel_size * x.kernel_size * channels; }

  // Copies part of the matrix. Up to 64 bytes of zeros follow each row.
  void gather(char* target, Int stride, Span rows, Span part) const {
    const Int pixel = channels * (half ? 2 : 4);
    const Span bytes{part.begin * pixel / channels, part.count * pixel / channels};
    for (Int i = rows.begin, count; i < rows.begin + rows.count; i += count, target += count * stride) {
      // Take pixels of one line whose kernel windows are inside it, or else a single pixel.
      const Int column = i % x.outputs, line = i / x.outputs, left = x.origin + column * x.step;
      const Int room = x.size - 1 - left - (x.kernel_size - 1) * x.dilation;
      const bool inside = left >= 0 && room >= 0;
      count = inside ? std::min({room / x.step + 1, x.outputs - column, rows.begin + rows.count - i}) : 1;
      const char* image = data + line / y.outputs * y.size * x.size * pixel;
      const Int top = y.origin + line % y.outputs * y.step, run = inside && x.dilation == 1 ? x.kernel_size : 1;
      for (Int ty = 0; ty < y.kernel_size; ty++)
        for (Int tx = 0; tx < x.kernel_size; tx += run) {
          const Int at_y = top + ty * y.dilation, at_x = left + tx * x.dilation;
          const Int start = (ty * x.kernel_size + tx) * pixel, begin = std::max(bytes.begin, start);
          const Int end = std::min(bytes.begin + bytes.count, start + run * pixel);
          const bool present = at_y >= 0 && at_y < y.size && at_x >= 0 && at_x < x.size;
          if (begin < end)
            copy(target + begin - bytes.begin, stride, image + (at_y * x.size + at_x) * pixel + begin - start,
                 x.step * pixel, count, end - begin, present);
        }
    }
  }

 private:
  static INLINE void copy(char* target, Int stride, const char* source, Int step, Int rows, Int bytes,
                          bool present) {
    const __mmask32 whole = present ? ~0u : 0, rest = whole & first(bytes % 64 / 2);
    for (Int i = 0; i < rows; i++, target += stride, source += step) {
      Int b = 0;
      for (; b + 64 <= bytes; b += 64) _mm512_storeu_si512(target + b, _mm512_maskz_loadu_epi16(whole, source + b));
      if (b < bytes) _mm512_storeu_si512(target + b, _mm512_maskz_loadu_epi16(rest, source + b));
    }
  }
};

struct Convolution {
  Int threads, columns;
  Patches patches;
  Tensor weight;  // [column, channel, kernel row, kernel column]
  Int weight_kernel_size, weight_is_packed;
  Epilogue epilogue;  // its result is [batch, y, x, column]
};

// Packs 16 columns of the weight. Where neither columns nor channels are neighbours in memory, the
// kernel offsets lie between them, and a transpose first makes one of the two contiguous.
inline void pack_weight(const Convolution& p, Word* target, Int column) {
  const Patches& in = p.patches;
  const Int count = std::min<Int>(16, p.columns - column), kernel_size = p.weight_kernel_size;
  const Int channels = in.channels, k_size = in.k_size();
  Tensor w = p.weight.matrix(column, 0);
  Int by_column = p.weight.stride[0], by_channel = p.weight.stride[1], by_offset = 1;
  if (by_column != 1 && by_channel == kernel_size && kernel_size > 1) {
    const Packed shape(false, count, channels * kernel_size);
    Word* transposed = own_scratch.take(shape.right_size());
    shape.right(transposed, {w.data, w.half, {0, 0, by_column, 1}}, count);
    w.data = (char*)transposed, w.half = false, by_column = 1, by_channel = kernel_size * PANEL, by_offset = PANEL;
  } else if (by_channel != 1 && by_column == kernel_size && kernel_size > 1) {
    const Packed shape(false, count * kernel_size, channels);
    Word* transposed = own_scratch.take(shape.left_size());
    shape.left(transposed, {w.data, w.half, {0, 0, 1, by_channel}}, count * kernel_size);
    by_offset = shape.row_stride();
    w.data = (char*)transposed, w.half = false, by_column = kernel_size * by_offset, by_channel = 1;
  }
  auto at_offset = [&](Int number) -> Tensor {
    Int ty = in.y.first_offset + number / in.x.kernel_size * in.y.offset_step;
    Int tx = in.x.first_offset + number % in.x.kernel_size * in.x.offset_step;
    return {w.data + (ty * w.stride[2] + tx * w.stride[3]) * by_offset * w.size(), w.half, {0, 0, by_column, by_channel}};
  };
  const bool whole_blocks = channels % (in.half ? 32 : 16) == 0;
  if (whole_blocks && (by_column == 1 || by_channel == 1)) {
    for (Int t = 0; t < k_size / channels; t++)
      pack(in.half, true, target + t * words_of(channels, in.half) * PANEL, 0, at_offset(t), count, channels);
    return;
  }
  float rows[32][16] = {};  // 32 elements of K at a time
  for (Int k = 0, t = 0, c = 0; k < k_size; k += 32) {
    const Int some = std::min<Int>(32, k_size - k);
    for (Int r = 0; r < some; r++) {
      const Tensor source = at_offset(t);
      if (by_column == 1)
        _mm512_storeu_ps(rows[r], load(source.at(0, c), source.half, first(count)));
      else
        for (Int i = 0; i < count; i++) rows[r][i] = source.value(i, c);
      if (++c == channels) c = 0, t++;
    }
    pack(in.half, true, target + words_of(k, in.half) * PANEL, 0, floats(rows[0], 16).transposed(), count, some);
  }
}

// Stores a tile by runs of pixels, for a result whose pixels are not evenly spaced.
struct ByPixel {
  const Convolution& p;

  void apply(const float* tile, Int stride, Int row, Int rows, Int column, Int columns) const {
    const Int width = p.patches.x.outputs, height = p.patches.y.outputs;
    const Int* by = p.epilogue.result.stride;
    if (by[1] == width * by[2] && by[0] == height * by[1])
      return p.epilogue.apply(tile, stride, row, rows, column, columns);
    Epilogue line = p.epilogue;
    for (Int i = row, run; i < row + rows; i += run) {
      run = std::min(width - i % width, row + rows - i);
      line.result = p.epilogue.result.matrix(i / width / height, i / width % height);
      line.apply(tile + (i - row) * stride, stride, i % width, run, column, columns);
    }
  }
};

void convolution(const Convolution& p) {
  const Patches& in = p.patches;
  const Int per_word = in.half ? 2 : 1;
  const Packed shape(in.half, p.columns, in.k_size());
  fault_in(p.threads, p.epilogue.result.data, in.pixels() * p.columns * p.epilogue.result.size());
  const Word* weight = (const Word*)p.weight.data;
  if (!p.weight_is_packed) {
    Word* packed = shared_scratch.take(shape.right_size());
    in_parallel(p.threads, ceil_div(p.columns, 16), [&](Tasks& tasks) {
      for (Int task; tasks.next(task);)
        pack_weight(p, packed + task / 4 * shape.panel_stride() + task % 4 * 16, task * 16);
    });
    weight = packed;
  }
  auto is_identity = [](Axis a) { return a.kernel_size == 1 && a.step == 1 && !a.origin && a.outputs == a.size; };
  const bool in_place = is_identity(in.y) && is_identity(in.x) &&
                        in.channels == padded_words(shape.words, in.half) * per_word;
  const Int rows = shape.words > BLOCK_WORDS ? 2 * STRIP : STRIP;
  Blocking blocking{bool(in.half), in.pixels(), p.columns, shape.words, even_pieces(in.pixels(), rows, 6),
                    even_pieces(p.columns, shape.words > BLOCK_WORDS ? 256 : 512, PANEL)};
  blocking.share_among(p.threads);
  auto left = [&](Span pixels, Span words, Word* scratch) -> Block {
    if (in_place) return {(const Word*)in.data + pixels.begin * shape.words + words.begin, shape.words};
    const Int stride = round_up(words.count + 16, 16) | 16, begin = words.begin * per_word;
    const Span part{begin, std::min(words.count * per_word, in.k_size() - begin)};
    if (const Int read = padded_words(words.count, in.half); read * per_word > part.count)
      for (Int i = 0; i < pixels.count; i++)
        std::fill(scratch + i * stride + part.count / per_word, scratch + i * stride + read, 0);
    in.gather((char*)scratch, stride * 4, pixels, part);
    return {scratch, stride};
  };
  auto right = [&](Span columns, Span words, Word*) { return block_of_right(weight, shape, columns, words); };
  in_parallel(p.threads, blocking.tasks(), [&](Tasks& tasks) {
    for (Int task; tasks.next(task);) blocking.run(task, left, right, ByPixel{p});
  });
}

struct WeightGradient {
  Int threads, outputs;
  Patches patches;
  Tensor gradient;  // [pixel, output channel]
  float* result;    // [output channel, channel, kernel offset], or with the channels last
  Int channels_last;
};

// Adds up the partial sums of one output channel, and transposes them unless channels are last.
inline void gather_shares(const WeightGradient& p, float* sums, Int shares, Int output) {
  const Int k_size = p.patches.k_size(), channels = p.patches.channels, kernel_size = k_size / channels;
  float *row = sums + output * k_size, *result = p.result + output * k_size;
  const bool transposes = !p.channels_last && kernel_size > 1;
  for (Int k = 0; k < k_size && (shares > 1 || !transposes); k += 16) {
    Vec sum = all(0);
    for (Int share = 0; share < shares; share++)
      sum += load(row + share * p.outputs * k_size + k, false, first(k_size - k));
    store((transposes ? row : result) + k, false, first(k_size - k), sum);
  }
  Vec block[16];
  for (Int c = 0; c < channels && transposes; c += 16)
    for (Int t = 0; t < kernel_size; t += 16) {
      for (int r = 0; r < 16; r++)
        block[r] = t + r < kernel_size ? load(row + (t + r) * channels + c, false, first(channels - c)) : all(0);
      transpose(block);
      for (int r = 0; r < std::min<Int>(16, channels - c); r++)
        store(result + (c + r) * kernel_size + t, false, first(kernel_size - t), block[r]);
    }
}

void weight_gradient(const WeightGradient& p) {
  constexpr Int CHUNK = 32, COLUMNS = 256;
  const Patches& in = p.patches;
  const Int per_word = in.half ? 2 : 1, k_size = in.k_size(), size = in.half ? 2 : 4;
  const Int rows = even_pieces(p.outputs, 256, 6), columns = even_pieces(k_size, COLUMNS, PANEL);
  const Int each = ceil_div(p.outputs, rows) * ceil_div(k_size, columns);
  // A small weight has too few tiles for the threads, so they also share out the pixels.
  const Int shares = std::max<Int>(1, std::min(ceil_div(6 * (p.threads - 1), each), in.pixels() / 512));
  fault_in(p.threads, (char*)p.result, p.outputs * k_size * 4);
  float* sums = (float*)shared_scratch.take(shares * p.outputs * k_size);
  in_parallel(p.threads, shares * each, [&](Tasks& tasks) {
    alignas(64) float patches[CHUNK][COLUMNS + 16];
    for (Int task; tasks.next(task);) {
      const Int share = task / each, first_pixel = share * in.pixels() / shares;
      const Int pixels = (share + 1) * in.pixels() / shares - first_pixel, words = words_of(pixels, in.half);
      const Blocking blocking{bool(in.half), p.outputs, k_size, words, rows, columns, even_pieces(words, 256, 16)};
      auto pixels_of = [&](Span words) {
        Int begin = words.begin * per_word;
        return Span{first_pixel + begin, std::min(words.count * per_word, pixels - begin)};
      };
      auto left = [&](Span channels, Span words, Word* scratch) -> Block {
        const Span some = pixels_of(words);
        const Packed shape(in.half, channels.count, some.count);
        shape.left(scratch, p.gradient.from(some.begin, channels.begin).transposed(), channels.count);
        return {scratch, shape.row_stride()};
      };
      auto right = [&](Span part, Span words, Word* scratch) -> Block {
        const Span some = pixels_of(words);
        const Int stride = Packed(in.half, part.count, some.count).panel_stride();
        const Tensor source{(char*)patches, in.half, {0, 0, 1, Int(sizeof patches[0]) / size}};
        for (Int i = 0; i < some.count; i += CHUNK) {
          const Int count = std::min(CHUNK, some.count - i);
          in.gather((char*)patches, sizeof patches[0], {some.begin + i, count}, part);
          pack(in.half, true, scratch + i / per_word * PANEL, stride, source, part.count, count);
        }
        return {scratch, stride};
      };
      blocking.run(task % each, left, right, Epilogue{floats(sums + share * p.outputs * k_size, k_size), {}, {}, {}, NONE});
    }
  });
  in_parallel(p.threads, ceil_div(p.outputs, 8), [&](Tasks& tasks) {
    for (Int task; tasks.next(task);)
      for (Int output = 8 * task; output < std::min(p.outputs, 8 * task + 8); output++)
        gather_shares(p, sums, shares, output);
  });
}

}  // namespace

extern "C" int amp_fx_convolution(const Convolution* p) {
  return guarded([&] { convolution(*p); });
}

extern "C" int amp_fx_weight_gradient(const WeightGradient* p) {
  return guarded([&] { weight_gradient(*p); });
}
