// The kernels as ops of the dispatcher, through torch's stable ABI. No Python runs in a call, so they
// also serve Inductor's C++ wrapper and exported packages. Python defines their schemas.

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

extern "C" AOTITorchError torch_get_num_threads(uint32_t*);

namespace {

using TorchTensor = torch::stable::Tensor;
using OptionalTensor = std::optional<TorchTensor>;
using Dtype = torch::headeronly::ScalarType;

void require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(std::string("amp_fx: a CPU kernel needs ") + what);
}

Int threads() {
  uint32_t count = 1;
  torch_get_num_threads(&count);
  return count;
}

// `order` lists the dimensions from the outermost in memory.
TorchTensor empty(std::vector<Int> sizes, Dtype dtype, std::vector<Int> order = {}) {
  std::vector<Int> strides(sizes.size());
  for (Int i = sizes.size() - 1, next = 1; i >= 0; i--) {
    const Int dim = order.empty() ? i : order[i];
    strides[dim] = next, next *= std::max<Int>(sizes[dim], 1);
  }
  const auto code = dtype == Dtype::BFloat16 ? aoti_torch_dtype_bfloat16 : dtype == Dtype::Float ? aoti_torch_dtype_float32 : aoti_torch_dtype_int32;
  AtenTensorHandle made;
  require(!aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), code(), aoti_torch_device_type_cpu(), -1, &made), "more memory");
  return TorchTensor(made);
}

// A dimension of size 1 gets the stride that lets it be broadcast, or be the dense one.
Tensor described(const OptionalTensor& given) {
  if (!given) return {};
  const Dtype dtype = given->scalar_type();
  require(given->dim() <= 4 && (dtype == Dtype::BFloat16 || dtype == Dtype::Float || dtype == Dtype::Int), "float32 or bfloat16");
  Tensor found{(char*)given->data_ptr(), dtype == Dtype::BFloat16, {0, 0, 0, 1}};
  for (Int i = 0, rank = given->dim(); i < rank; i++)
    if (given->size(i) != 1) found.stride[4 - rank + i] = given->stride(i);
  return found;
}

TorchTensor dense_rows(const TorchTensor& x) { return described(x).stride[3] == 1 ? x : torch::stable::contiguous(x); }
OptionalTensor dense_rows(const OptionalTensor& x) { return x ? OptionalTensor(dense_rows(*x)) : x; }
TorchTensor dense_rows_or_columns(const TorchTensor& x) { return described(x).stride[2] == 1 ? x : dense_rows(x); }

Int activation_of(const std::string& name) {
  const std::string names[] = {"none", "relu", "gelu", "gelu_tanh", "silu"};
  const Int code = std::find(names, names + 5, name) - names;
  require(code < 5, "an activation that it knows");
  return code;
}

// Fills in the rest of `p`, whose b is set, and runs `kernel` on it unless K or the result is empty.
template <class Kernel>
TorchTensor run_matmul(Kernel kernel, Matmul p, const TorchTensor& a, OptionalTensor bias, Dtype result, Int activation) {
  const Int rank = a.dim();
  p.threads = threads(), p.batches = rank > 2 ? a.size(0) : 1, p.rows = a.size(rank - 2), p.k_size = a.size(rank - 1);
  const TorchTensor out = rank > 2 ? empty({p.batches, p.rows, p.columns}, result) : empty({p.rows, p.columns}, result);
  require(result == Dtype::BFloat16 || result == Dtype::Float, "a result in float32 or bfloat16");
  require(!bias || bias->numel() == p.columns, "a bias for each column");
  bias = dense_rows(bias);
  p.a = described(a), p.epilogue = {described(out), {}, described(bias), {}, activation};
  const float zeros[PANEL] = {};
  for (Int j = 0; !p.k_size && j < p.columns; j += PANEL)
    p.epilogue.result.stride[2] = p.columns, p.epilogue.apply(zeros, 0, 0, p.batches * p.rows, j, std::min(PANEL, p.columns - j));
  if (p.k_size && out.numel()) kernel(p);
  return out;
}

TorchTensor cpu_matmul(TorchTensor a, TorchTensor b, OptionalTensor bias, Dtype compute, Dtype result, std::string activation, std::optional<int64_t> packed) {
  require(packed || (a.dim() == b.dim() && a.size(a.dim() - 1) == b.size(b.dim() - 2)), "operands whose sizes fit");
  b = !packed ? dense_rows_or_columns(b) : b.is_contiguous() ? b : torch::stable::contiguous(b);
  Matmul p{0, compute == Dtype::BFloat16};
  p.columns = packed ? *packed : b.size(b.dim() - 1), p.b_is_packed = bool(packed), p.b = described(b).transposed();
  if (packed) p.b.stride[0] = p.b.stride[1] = 0;
  return run_matmul(matmul, p, READS_COLUMNS ? dense_rows_or_columns(a) : dense_rows(a), bias, result, activation_of(activation));
}

TorchTensor cpu_int8_pack(TorchTensor weight) {
  const Int columns = weight.size(0), k_size = weight.size(1);
  const TorchTensor packed = empty({ceil_div(columns, PANEL), packed_words(k_size), PANEL}, Dtype::Int), rows = dense_rows(weight);
  if (columns) pack_int8(threads(), described(rows), columns, k_size, (Word*)packed.data_ptr());
  return packed;
}

std::vector<TorchTensor> cpu_int8_projections(TorchTensor a, std::vector<TorchTensor> packed, std::vector<OptionalTensor> biases, Dtype result,
                                              std::vector<int64_t> activations, std::vector<int64_t> columns) {
  const size_t count = packed.size();
  require(biases.size() == count && activations.size() == count && columns.size() == count, "a bias, an activation and a width for each weight");
  require(a.dim() == 2, "a matrix");
  a = dense_rows(a);
  Layers layers;
  std::vector<TorchTensor> results;
  for (size_t i = 0; i < count; i++) {
    require(packed[i].numel() == round_up(columns[i], PANEL) * packed_words(a.size(1)), "a weight that was packed for these sizes");
    require(activations[i] >= NONE && activations[i] <= SILU, "an activation that it knows");
    if (!packed[i].is_contiguous()) packed[i] = torch::stable::contiguous(packed[i]);
    biases[i] = dense_rows(biases[i]);  // here, so that a copy outlives run_matmul
    Matmul p{};
    p.columns = columns[i], p.b = described(packed[i]);
    results.push_back(run_matmul([&](const Matmul& layer) { layers.push_back(layer); }, p, a, biases[i], result, activations[i]));
  }
  if (!layers.empty()) int8_matmuls(layers);
  return results;
}

TorchTensor cpu_int8_matmul(TorchTensor a, TorchTensor packed, OptionalTensor bias, Dtype result, std::string activation, int64_t columns) {
  return cpu_int8_projections(a, {packed}, {bias}, result, {activation_of(activation)}, {columns})[0];
}

#ifdef AMP_FX_LONG_VECTORS
std::vector<Int> sizes_of(const TorchTensor& x) { return {x.size(0), x.size(1), x.size(2), x.size(3)}; }

// The arguments of an attention kernel, which own the contiguous copies that they point to.
struct AttentionCall : Attention {
  AttentionCall(const TorchTensor& q, const TorchTensor& k, const TorchTensor& v, OptionalTensor added, const OptionalTensor& seed, double dropout, bool causal, std::optional<double> scale)
      : Attention{::threads(), q.scalar_type() == Dtype::BFloat16, q.size(0), q.size(1), k.size(1), q.size(2), k.size(2), q.size(3), causal,
                  seed ? *(uint64_t*)seed->data_ptr() : 0, scale ? *scale : 1 / std::sqrt(double(q.size(3))), dropout} {
    this->q = dense(q), this->k = dense(k), this->v = dense(v);
    if (added && keys > 1 && (!added->dim() || added->size(added->dim() - 1) == 1)) {
      std::vector<Int> sizes(added->sizes().begin(), added->sizes().end() - bool(added->dim()));
      sizes.push_back(keys);
      TorchTensor whole = empty(sizes, added->scalar_type());
      added = torch::stable::copy_(whole, *added);
    }
    if (added) mask = dense(*added);
  }
  Tensor dense(const TorchTensor& x) { return described(held.emplace_back(dense_rows(x))); }
  void set_lse(const TorchTensor& x) { lse = {(char*)x.data_ptr(), false, {x.stride(0), x.stride(1), x.stride(2), 1}}; }
  std::vector<TorchTensor> held;
};

std::tuple<TorchTensor, TorchTensor> cpu_attention(TorchTensor q, TorchTensor k, TorchTensor v, OptionalTensor mask, OptionalTensor seed, double dropout, bool causal,
                                       std::optional<double> scale, std::vector<int64_t> order) {
  TorchTensor out = empty(sizes_of(q), q.scalar_type(), order), lse = empty({q.size(0), q.size(1), q.size(2)}, Dtype::Float, {0, 2, 1});
  if (!q.numel() || !k.numel()) return {torch::stable::zero_(out), torch::stable::zero_(lse)};
  AttentionCall p(q, k, v, mask, seed, dropout, causal, scale);
  p.out = described(out), p.set_lse(lse);
  attention_forward(p);
  return {out, lse};
}

std::tuple<TorchTensor, TorchTensor, TorchTensor> cpu_attention_backward(TorchTensor d_out, TorchTensor q, TorchTensor k, TorchTensor v, TorchTensor out, TorchTensor lse, OptionalTensor mask,
                                                       OptionalTensor seed, double dropout, bool causal, std::optional<double> scale) {
  auto like = [](const TorchTensor& x) { return empty(sizes_of(x), x.scalar_type(), {0, 2, 1, 3}); };
  TorchTensor d_q = like(q), d_k = like(k), d_v = like(v);
  if (!q.numel() || !k.numel()) return {torch::stable::zero_(d_q), torch::stable::zero_(d_k), torch::stable::zero_(d_v)};
  AttentionCall p(q, k, v, mask, seed, dropout, causal, scale);
  p.out = p.dense(out), p.d_out = p.dense(d_out), p.set_lse(lse);
  p.d_q = described(d_q), p.d_k = described(d_k), p.d_v = described(d_v);
  attention_backward(p);
  return {d_q, d_k, d_v};
}
#endif

#ifdef AMP_FX_FULL
TorchTensor with_channels_last(TorchTensor x) {
  for (Int dim = 1; dim + 1 < x.dim(); dim++) x = torch::stable::transpose(x, dim, dim + 1);
  return x;
}

// The weight in four dimensions, contiguous or channels-last, as pack_weight needs it.
TorchTensor dense_weight(TorchTensor weight) {
  if (weight.dim() == 3) weight = torch::stable::unsqueeze(weight, 2);
  return weight.stride(1) == 1 && with_channels_last(weight).is_contiguous() ? weight : torch::stable::contiguous(weight);
}

// activation(convolution * scale + bias + residual). `shape` is the unpacked weight's.
TorchTensor cpu_convolution(TorchTensor x, TorchTensor weight, std::vector<int64_t> shape, std::vector<int64_t> stride, std::vector<int64_t> padding,
                            std::vector<int64_t> dilation, bool packed, OptionalTensor scale, OptionalTensor bias, OptionalTensor residual,
                            std::string activation, Dtype result) {
  const size_t rank = x.dim() - 2;
  require((rank == 1 || rank == 2) && shape.size() == rank + 2 && stride.size() == rank && padding.size() == rank && dilation.size() == rank &&
          shape[1] == x.size(1), "an image, a weight and a geometry whose sizes fit");
  Axis axes[2] = {{1, 1, 1, 0, 1, 1, 0, 1}};  // a 1-d convolution keeps this first one
  std::vector<Int> sizes{x.size(0), shape[0]}, order{0};
  Int kernel_size = 1;
  for (size_t i = 0; i < rank; i++) {
    const Int room = x.size(i + 2) + 2 * padding[i] - dilation[i] * (shape[i + 2] - 1) - 1;
    sizes.push_back(room < 0 ? 0 : room / stride[i] + 1), order.push_back(i + 2), kernel_size *= shape[i + 2];
    axes[2 - rank + i] = {x.size(i + 2), sizes.back(), shape[i + 2], -padding[i], stride[i], dilation[i], 0, 1};
  }
  order.push_back(1);
  const TorchTensor out = empty(sizes, result, order);
  if (!out.numel()) return out;
  x = torch::stable::contiguous(with_channels_last(x)), weight = packed ? torch::stable::contiguous(weight) : dense_weight(weight);
  scale = dense_rows(scale), bias = dense_rows(bias);
  if (residual) residual = torch::stable::contiguous(with_channels_last(*residual));
  const Int columns = shape[0], line = axes[1].outputs * columns;
  const Tensor image = described(x), added = described(residual);
  Convolution p{threads(), columns, {image.data, image.half, sizes[0], shape[1], axes[0], axes[1]}, described(weight), kernel_size, packed,
                {{(char*)out.data_ptr(), result == Dtype::BFloat16, {axes[0].outputs * line, line, columns, 1}}, described(scale), described(bias),
                 {added.data, added.half, {0, 0, columns, 1}}, activation_of(activation)}};
  for (Int dim = 0; dim < 4; dim++) p.weight.stride[dim] = weight.stride(dim);  // pack_weight compares those of size 1 too
  convolution(p);
  return out;
}
#endif

}  // namespace

#ifdef AMP_FX_FULL
extern "C" void amp_fx_full_build() {}  // library.py recognises the full build by this symbol
#endif
#ifdef AMP_FX_LONG_VECTORS
extern "C" void amp_fx_has_attention() {}
#endif

extern "C" void amp_fx_register(const char* space) {
  using Library = torch::stable::detail::StableLibrary;
  Library& ops = *new Library(Library::Kind::IMPL, space, "CPU", __FILE__, __LINE__);  // for the life of the process
  ops.impl("cpu_matmul", TORCH_BOX(&cpu_matmul));
  ops.impl("cpu_int8_pack", TORCH_BOX(&cpu_int8_pack)).impl("cpu_int8_matmul", TORCH_BOX(&cpu_int8_matmul));
  ops.impl("cpu_int8_projections", TORCH_BOX(&cpu_int8_projections));
#ifdef AMP_FX_LONG_VECTORS
  ops.impl("cpu_attention", TORCH_BOX(&cpu_attention)).impl("cpu_attention_forward", TORCH_BOX(&cpu_attention));
  ops.impl("cpu_attention_backward", TORCH_BOX(&cpu_attention_backward));
#endif
#ifdef AMP_FX_FULL
  ops.impl("cpu_convolution", TORCH_BOX(&cpu_convolution));
#endif
}
