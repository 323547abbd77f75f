// What the kernels take from libtorch: its thread pool, and oneDNN's brgemm. They are
// declared here because ATen's headers take ten times longer to compile than the kernels.
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <new>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#define INLINE inline __attribute__((always_inline))
// An unrolled loop of `j` over up to 8 vectors, which then stay in registers.
#define EACH_OF(count) _Pragma("GCC unroll 8") for (int j = 0; j < (count); j++)

namespace c10 {
struct BFloat16;
}
namespace at::native::cpublas {
void brgemm(int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, bool, const c10::BFloat16*,
            const c10::BFloat16*, float*, bool);
void brgemm(int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, bool, const float*, const float*,
            float*, bool);
void brgemm(int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, bool, const unsigned char*,
            const signed char*, int32_t*, bool);
void brgemm_release(bool);
}  // namespace at::native::cpublas
extern "C" int32_t torch_parallel_for(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*),
                                      void*);

// Whether oneDNN runs every 16-bit and 8-bit matmul, on whole tiles as AMX needs. Python sets it.
extern "C" {
int amp_fx_whole_tiles = 0;
int amp_fx_own_shapes = 1536;  // see has_own_kernel
}

namespace {

using Int = int64_t;
using Word = uint32_t;  // one float32, or two bfloat16 that are neighbours along K

constexpr Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }
constexpr Int round_up(Int a, Int b) { return ceil_div(a, b) * b; }
constexpr Int words_of(Int elements, bool half) { return half ? (elements + 1) / 2 : elements; }

constexpr Int PANEL = 64;  // the columns of a packed right operand

// The number of words that brgemm reads for a K of `words`. The padding must be zero.
inline Int padded_words(Int words, bool half) { return half && amp_fx_whole_tiles ? round_up(words, 16) : words; }

inline void brgemm_any_shape(bool half, Int rows, Int columns, Int words, const Word* a, Int a_stride,
                              const Word* b, float* c, Int c_stride, bool accumulate) {
  using at::native::cpublas::brgemm;
  using Half = const c10::BFloat16*;
  if (half) brgemm(rows, columns, 2 * words, 2 * a_stride, PANEL, c_stride, accumulate, Half(a), Half(b), c, true);
  else brgemm(rows, columns, words, a_stride, PANEL, c_stride, accumulate, (const float*)a, (const float*)b, c, false);
}

// libtorch keeps a generated kernel for each shape in each thread, and never frees one. So only the
// first shapes that a process meets get their own.
inline bool has_own_kernel(std::initializer_list<Int> shape) {
  constexpr uint64_t SLOTS = 4096;
  static std::atomic<uint64_t> known[SLOTS];
  static std::atomic<Int> count;
  uint64_t key = 0;
  for (Int size : shape) key = (key ^ key >> 29 ^ size) * 0x9e3779b97f4a7c15 | 1;
  for (uint64_t slot = key >> 40;; slot++) {
    uint64_t found = known[slot % SLOTS].load(std::memory_order_relaxed);
    if (!found && count.load(std::memory_order_relaxed) >= amp_fx_own_shapes) return false;
    if (!found && known[slot % SLOTS].compare_exchange_strong(found, key)) return count++, true;
    if (found == key) return true;
  }
}

// The same matmul from a few hundred shapes: on copies with fixed strides and padded rows, and with
// K cut into powers of two.
inline void brgemm_standard_shapes(bool half, Int rows, Int columns, Int words, const Word* a, Int a_stride,
                             const Word* b, float* c, Int c_stride, bool accumulate) {
  constexpr Int ROWS = 48, WORDS = 256, STRIDE = WORDS + 16;
  alignas(64) Word left[ROWS * STRIDE];
  alignas(64) float sums[ROWS * PANEL];
  for (Int top = 0; top < rows; top += ROWS) {
    const Int height = std::min(ROWS, rows - top), padded = round_up(height, half && amp_fx_whole_tiles ? 16 : 6);
    for (Int done = 0, piece = WORDS; done < words; done += piece) {
      while (piece > words - done) piece /= 2;
      for (Int i = 0; i < padded; i++) std::memcpy(left + i * STRIDE, a + (top + std::min(i, height - 1)) * a_stride + done, 4 * piece);
      brgemm_any_shape(half, padded, columns, piece, left, STRIDE, b + done * PANEL, sums, PANEL, done > 0);
    }
    for (Int i = 0; i < height; i++) {
      float* row = c + (top + i) * c_stride;
      for (Int j = 0; j < columns; j++) row[j] = accumulate ? row[j] + sums[i * PANEL + j] : sums[i * PANEL + j];
    }
  }
}

// c (+)= a * b, for a row-major `a` and one panel `b`. oneDNN uses AMX here where there is one.
inline void tile_matmul(bool half, Int rows, Int columns, Int words, const Word* a, Int a_stride,
                         const Word* b, float* c, Int c_stride, bool accumulate) {
  words = padded_words(words, half);
  const bool is_own = !words || has_own_kernel({half + 2 * accumulate, rows, columns, words, a_stride, c_stride});
  (is_own ? brgemm_any_shape : brgemm_standard_shapes)(half, rows, columns, words, a, a_stride, b, c, c_stride, accumulate);
}

// Memory that a thread reuses from call to call. Its contents do not survive `take`.
class Scratch {
 public:
  ~Scratch() { std::free(data_); }

  Word* take(Int words) {
    if (words > size_ || size_ > std::max(words, KEPT)) {
      std::free(data_);
      size_ = 0;
      data_ = (Word*)std::aligned_alloc(64, round_up(words * 4 + 1, 64));
      if (!data_) throw std::bad_alloc();
      size_ = words;
    }
    return data_;
  }

  // Sets each pointer to a block of the matching number of words.
  template <class... Blocks>
  void split(Blocks... blocks) {
    Word* next = take((round_up(blocks.second, 16) + ...));
    ((std::memcpy(blocks.first, &next, sizeof next), next += round_up(blocks.second, 16)), ...);
  }

 private:
  static constexpr Int KEPT = 8 << 20;
  Word* data_ = nullptr;
  Int size_ = 0;
};

thread_local Scratch own_scratch, shared_scratch;

// Hands out the numbers of tasks, so that a thread which is held up takes fewer.
class Tasks {
 public:
  explicit Tasks(Int count) : count_(count) {}
  bool next(Int& task) { return (task = next_.fetch_add(1, std::memory_order_relaxed)) < count_; }

  // Steps through the `run` items of each task that it gets. `item` starts at -1.
  bool next_in_run(Int& item, Int run) {
    if (++item % run) return true;
    const bool has_task = next(item);
    return item *= run, has_task;
  }

 private:
  const Int count_;
  std::atomic<Int> next_{0};
};

// Runs worker(tasks) on torch's threads.
template <class Worker>
void in_parallel(Int threads, Int count, Worker worker) {
  Tasks tasks(count);
  auto work = [&] {
    worker(tasks);
    at::native::cpublas::brgemm_release(true);
  };
  if (threads == 1 || count == 1) return work();
  auto call = [](int64_t, int64_t, void* context) { (*(decltype(work)*)context)(); };
  if (torch_parallel_for(0, std::min(threads, count), 1, call, &work)) throw std::bad_alloc();
}

// A large result is often fresh memory, and faulting it in by small pages can cost as much as the
// matmul. So ask for huge pages, as NumPy does from the same size on.
inline void fault_in(Int threads, char* data, Int bytes) {
#ifdef MADV_HUGEPAGE
  constexpr Int PAGE = 2 << 20;
  if (bytes < 2 * PAGE) return;
  Int begin = round_up(Int(data), PAGE), end = (Int(data) + bytes) / PAGE * PAGE;
  madvise((void*)begin, end - begin, MADV_HUGEPAGE);
  in_parallel(threads, (end - begin) / PAGE, [&](Tasks& tasks) {  // or all would wait for one page
    // A write that changes nothing: a strided result has other values between its own.
    for (Int page; tasks.next(page);) __atomic_fetch_or((volatile char*)(begin + page * PAGE), 0, __ATOMIC_SEQ_CST);
  });
#endif
}

constexpr float INF = __builtin_inff(), LOG2E = 1.44269504088896341f;
constexpr float ROUNDER = 12582912.0f;  // the last bits of ROUNDER + x are round(x)

// The vector whose lanes are those of `x` at these places.
template <int... Place, class Vector>
INLINE Vector shuffled(Vector x) {
#ifdef __clang__
  return __builtin_shufflevector(x, x, Place...);
#else
  typedef int32_t Places __attribute__((vector_size(4 * sizeof...(Place))));
  return __builtin_shuffle(x, Places{Place...});
#endif
}

INLINE uint32_t first(Int count) { return count >= 32 ? ~0u : count <= 0 ? 0 : (1u << count) - 1; }

// A strided tensor of float32 or bfloat16. One of fewer dimensions has the last strides.
struct Tensor {
  char* data;
  Int half;
  Int stride[4];

  INLINE Int size() const { return half ? 2 : 4; }
  INLINE char* at(Int row, Int column = 0) const {
    return data + (row * stride[2] + column * stride[3]) * size();
  }
  Tensor from(Int row, Int column) const { return {at(row, column), half, {0, 0, stride[2], stride[3]}}; }
  Tensor matrix(Int a, Int b) const {
    return {data + (a * stride[0] + b * stride[1]) * size(), half, {0, 0, stride[2], stride[3]}};
  }
  Tensor transposed() const { return {data, half, {stride[0], stride[1], stride[3], stride[2]}}; }
  float value(Int row, Int column) const {
    Word bits = half ? Word(*(uint16_t*)at(row, column)) << 16 : *(Word*)at(row, column);
    float result;
    std::memcpy(&result, &bits, 4);
    return result;
  }
};

inline Tensor floats(float* data, Int stride) { return {(char*)data, false, {0, 0, stride, 1}}; }

// No exception may cross into Python, which raises when it gets 1.
template <class Body>
int guarded(Body body) {
  try {
    body();
    return 0;
  } catch (...) {
    return 1;
  }
}

}  // namespace
