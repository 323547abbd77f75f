// The backward of max pooling on channels-last tensors. Each pixel gathers from the windows that
// chose it, so nothing is zeroed, scattered or indexed in 64 bits.

namespace {

struct Unpool {
  Int threads, batches, channels;
  Axis y, x;
  Tensor gradient, result;  // [batch, y, x, channel]
  const int8_t* chosen;     // each window's tap, laid out as the gradient is
};

// Calls visit(output, tap) for each window of an axis that covers a position.
template <class Visit>
INLINE void windows_over(const Axis& axis, Int position, Visit visit) {
  Int offset = position - axis.origin, output = offset / axis.step;
  for (Int tap = offset - output * axis.step; tap < axis.taps && output >= 0; tap += axis.step, output--)
    if (output < axis.outputs) visit(output, tap);
}

void unpool(const Unpool& p) {
  in_parallel(p.threads, p.batches * p.y.size, [&](Tasks& tasks) {
    for (Int task; tasks.next(task);) {
      const Int batch = task / p.y.size, y = task % p.y.size;
      const Tensor line = p.result.matrix(batch, y);
      for (Int x = 0; x < p.x.size; x++) {
        Int count = 0, where[128];
        int8_t taps[128];
        windows_over(p.y, y, [&](Int row, Int ty) {
          windows_over(p.x, x, [&](Int column, Int tx) {
            where[count] = ((batch * p.y.outputs + row) * p.x.outputs + column) * p.channels;
            taps[count++] = ty * p.x.taps + tx;
          });
        });
        for (Int c = 0; c < p.channels; c += 16) {
          const __mmask16 lanes = first(p.channels - c);
          Vec sum = all(0);
          for (Int i = 0; i < count; i++) {
            __m128i chosen = _mm_maskz_loadu_epi8(lanes, p.chosen + where[i] + c);
            __mmask16 mine = _mm_mask_cmpeq_epi8_mask(lanes, chosen, _mm_set1_epi8(taps[i]));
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
