// The backward of max pooling on channels-last tensors. Each pixel gathers from the windows that
// chose it, so nothing is zeroed, scattered or indexed in 64 bits.

namespace {

struct Unpool {
  Int threads, batches, channels;
  Axis y, x;
  Tensor gradient, result;  // [batch, y, x, channel]
  const int8_t* chosen;     // each window's kernel offset, laid out as the gradient is
};

// Calls visit(output, offset) for each window of an axis that covers a position, given as a number
// of steps from the axis's origin and a remainder.
template <class Visit>
INLINE void windows_over(const Axis& axis, Int steps, Int remainder, Visit visit) {
  for (Int offset = remainder, output = steps; offset < axis.kernel_size && output >= 0; offset += axis.step, output--)
    if (output < axis.outputs) visit(output, offset);
}

void unpool(const Unpool& given) {
  const Int lines = given.batches * given.y.size, each = ceil_div(lines, 16 * given.threads);
  if (!lines) return;
  fault_in(given.threads, given.result.data, lines * given.x.size * given.channels * given.result.size());
  in_parallel(given.threads, ceil_div(lines, each), [&](Tasks& tasks) {
    const Unpool p = given;  // no store can change a copy, so it stays in registers
    for (Int task; tasks.next(task);)
      for (Int n = task * each; n < std::min(lines, (task + 1) * each); n++) {
        const Int batch = n / p.y.size, y = n % p.y.size - p.y.origin;
        const Int y_steps = y / p.y.step, y_remainder = y % p.y.step;
        const Tensor line = p.result.matrix(batch, n % p.y.size);
        Int steps = -p.x.origin / p.x.step, remainder = -p.x.origin % p.x.step;
        for (Int x = 0; x < p.x.size; x++) {
          Int count = 0, where[128];
          int8_t offsets[128];
          windows_over(p.y, y_steps, y_remainder, [&](Int row, Int ty) {
            windows_over(p.x, steps, remainder, [&](Int column, Int tx) {
              where[count] = ((batch * p.y.outputs + row) * p.x.outputs + column) * p.channels;
              offsets[count++] = ty * p.x.kernel_size + tx;
            });
          });
          if (++remainder == p.x.step) remainder = 0, steps++;
          for (Int c = 0; c < p.channels; c += 16) {
            const __mmask16 lanes = first(p.channels - c);
            Vec sum = all(0);
            for (Int i = 0; i < count; i++) {
              __m128i chosen = _mm_maskz_loadu_epi8(lanes, p.chosen + where[i] + c);
              __mmask16 mine = _mm_mask_cmpeq_epi8_mask(lanes, chosen, _mm_set1_epi8(offsets[i]));
              sum += load(p.gradient.data + (where[i] + c) * p.gradient.size(), p.gradient.half, mine);
            }
            store(line.at(x, c), line.half, lanes, sum);
          }
        }
      }
  });
}

}  // namespace

extern "C" int amp_fx_unpool(const Unpool* p) {
  return guarded([&] { unpool(*p); });
}
