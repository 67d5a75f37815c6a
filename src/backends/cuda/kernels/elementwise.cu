// The small kernels around the products: norms, activations and copies.

#include "backends/cuda/kernels/coded_kv.cuh"

namespace pd::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kMostThreads = 1024;

// The grid is [outputs][first, second].
__global__ void pick_kernel(const Batch* batch, const Pick first, const Pick second) {
  const Pick args = blockIdx.y == 0 ? first : second;
  const std::size_t words = args.row_bytes / sizeof(uint4);
  const int row = blockIdx.x < batch->output_count ? batch->outputs[blockIdx.x].row : -1;
  for (int i = threadIdx.x; i < words; i += kThreads) {
    static_cast<uint4*>(args.to)[blockIdx.x * words + i] =
        row < 0 ? uint4() : static_cast<const uint4*>(args.from)[row * words + i];
  }
}

__device__ float squares_of(const Chunk<float>& values) {
  float squares = 0;
#pragma unroll
  for (const float value : values.at) squares += value * value;
  return squares;
}

// What rms multiplies a row by. The whole block calls it.
__device__ float rms_scale(float own_squares, int size, float eps) {
  return rsqrtf(__fdividef(block_sum(own_squares), size) + eps);
}

// A thread keeps its first chunk of a row in registers. Only a very long row has later ones.
int threads_for_row(int size) { return std::min(round_up(ceil_div(size, kPad), 32), kMostThreads); }

template <class Use>
__device__ void each_later_chunk(int size, const Use& use) {
#pragma unroll 1
  for (int i = threadIdx.x + blockDim.x; i * kPad < size; i += blockDim.x) use(i);
}

// Chunk i of the block's row.
template <class T>
__device__ auto& of_row(T* rows, int size, int i) {
  using Numbers =
      std::conditional_t<std::is_const_v<T>, const Chunk<std::remove_const_t<T>>, Chunk<T>>;
  return reinterpret_cast<Numbers*>(rows)[std::size_t{blockIdx.x} * ceil_div(size, +kPad) + i];
}

// Chunk i of a vector, or `otherwise` if there is none.
__device__ Chunk<float> of_vector(const float* vector, int i, float otherwise) {
  if (vector) return reinterpret_cast<const Chunk<float>*>(vector)[i];
  Chunk<float> filled;
#pragma unroll
  for (float& number : filled.at) number = otherwise;
  return filled;
}

template <class T>
__global__ void __launch_bounds__(kMostThreads) rms_norm_kernel(const Norm args) {
  let_next_start();
  const bool real = threadIdx.x * kPad < args.size;
  const int first = real ? threadIdx.x : 0;
  const Chunk<float> first_gain = of_vector(args.weight, first, 1);
  wait_for_previous();
  const auto x = [&](int i) { return of_row(args.x, args.size, i); };
  const Chunk<float> first_x = x(first);
  float squares = real ? squares_of(first_x) : 0;
  each_later_chunk(args.size, [&](int i) { squares += squares_of(x(i)); });
  const float scale = args.weight ? rms_scale(squares, args.size, args.eps) : 1;
  const auto store = [&](int i, const Chunk<float>& values, const Chunk<float>& gain) {
    Chunk<T> out;
#pragma unroll
    for (int j = 0; j < kPad; ++j) out.at[j] = values.at[j] * scale * gain.at[j];
    of_row(static_cast<T*>(args.out), args.size, i) = out;
  };
  if (real) store(first, first_x, first_gain);
  each_later_chunk(args.size, [&](int i) { store(i, x(i), of_vector(args.weight, i, 1)); });
}

__global__ void place_kernel(const Place args) {
  const std::size_t row = blockIdx.x;
  const int size = row < args.batch->row_count ? args.size : 0;
  const float* x = args.x ? args.x + row * round_up(size, +kPad) : args.batch->given + row * size;
  float squares = 0;
  for (int i = threadIdx.x; i < size; i += kThreads) squares += x[i] * x[i];
  const float scale = rms_scale(squares, args.size, args.eps);
  for (int i = threadIdx.x; i < args.width; i += kThreads)
    args.out[row * args.pitch + i] = i >= size     ? 0
                                     : args.weight ? x[i] * scale * args.weight[i]
                                                   : x[i];
}

__global__ void __launch_bounds__(kMostThreads)
    join_kernel(const float* result, const Joining how, int size, float* x) {
  let_next_start();
  const bool real = threadIdx.x * kPad < size;
  const int first = real ? threadIdx.x : 0;
  const Chunk<float> first_gain = of_vector(how.norm, first, 1);
  wait_for_previous();
  const auto biased = [&](int i) {
    Chunk<float> values = of_row(result, size, i);
    const Chunk<float> bias = of_vector(how.bias, i, 0);
#pragma unroll
    for (int j = 0; j < kPad; ++j) values.at[j] += bias.at[j];
    return values;
  };
  const Chunk<float> first_x = real ? of_row(x, size, first) : Chunk<float>();
  const Chunk<float> first_result = biased(first);
  float squares = real ? squares_of(first_result) : 0;
  each_later_chunk(size, [&](int i) { squares += squares_of(biased(i)); });
  const float scale = how.norm ? rms_scale(squares, size, how.eps) : 1;
  const auto store = [&](int i, Chunk<float> sums, const Chunk<float>& values,
                         const Chunk<float>& gain) {
#pragma unroll
    for (int j = 0; j < kPad; ++j)
      sums.at[j] = (sums.at[j] + values.at[j] * scale * gain.at[j]) * how.scale;
    of_row(x, size, i) = sums;
  };
  if (real) store(first, first_x, first_result, first_gain);
  each_later_chunk(
      size, [&](int i) { store(i, of_row(x, size, i), biased(i), of_vector(how.norm, i, 1)); });
}

template <class In, class T, int kInputs>
__global__ void activate_kernel(Activation activation, const Chunk<In>* all, Chunk<T>* out,
                                std::size_t chunks) {
  follow_previous();
  const std::size_t i = std::size_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i >= chunks) return;
  const Chunk<In> in[2] = {all[kInputs * i], all[kInputs * i + kInputs - 1]};
  Chunk<T> result;
#pragma unroll
  for (int j = 0; j < kPad; ++j) {
    const In* mine = &in[kInputs * j / kPad].at[kInputs * j % kPad];
    result.at[j] = activated(activation, mine[0], mine[kInputs - 1]);
  }
  out[i] = result;
}

template <class T>
__global__ void layer_input_kernel(const LayerInput args) {
  follow_previous();
  const int size = args.spec.width;
  float squares = 0;
  for (int i = threadIdx.x; i * kPad < size; i += kThreads)
    squares += squares_of(of_row(args.projected, size, i));
  const float scale = rms_scale(squares, size, args.spec.projection_eps);
  const float* looked_up = args.looked_up + std::size_t{blockIdx.x} * args.table_width;
  const int width = round_up(size, +kPad);
  for (int i = threadIdx.x; i < width; i += kThreads) {
    const std::size_t at = std::size_t{blockIdx.x} * width + i;
    const float own = i < size ? args.spec.table_scale * looked_up[i] : 0;
    static_cast<T*>(args.out)[at] = activated(args.spec.activation, args.gate[at],
                                              args.projected[at] * scale * args.norm[i] + own);
  }
}

// An infinite logit stays an error.
__global__ void soft_cap_kernel(float cap, float* x, std::size_t count) {
  follow_previous();
  const std::size_t i = std::size_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i < count) x[i] = isinf(x[i]) ? NAN : cap * tanhf(x[i] / cap);
}

// The grid is [pages][kv_heads][keys, values]. All lanes of a warp are on the same token.
__global__ void copy_kv_kernel(const KvCopy args) {
  const Heads& shape = args.heads;
  const int pairs = shape.padded_dim() / 2;
  half2* part = reinterpret_cast<half2*>(args.pages[blockIdx.x]) + args.kv_offset / 2;
  half2* page = part + shape.keys_offset(blockIdx.y) / 2 + blockIdx.z * kPageTokens * pairs;
  const CodedRows rows = CodedRows::at(part, 2 * blockIdx.y + blockIdx.z, 2 * pairs, 0);
  const int base = (args.tokens.begin / kPageTokens + blockIdx.x) * kPageTokens;
  for (int at = threadIdx.x; at < kPageTokens * pairs; at += blockDim.x) {
    const int token = base + at / pairs - args.tokens.begin;
    if (token < 0 || token >= args.tokens.size()) continue;
    const std::size_t head =
        (std::size_t{blockIdx.z} * args.tokens.size() + token) * shape.kv_heads + blockIdx.y;
    half2* slot = reinterpret_cast<half2*>(args.slab) + head * (shape.dim / 2) + at % pairs;
    const bool real = at % pairs < shape.dim / 2;
    if (args.into_pages && shape.coded) {
      CodedPair::of(real ? *slot : __float2half2_rn(0)).store(rows, 2 * at);
    } else if (args.into_pages) {
      const half2 value = real ? *slot : __float2half2_rn(0);
      page[at] =
          __hadd2(value, __hsub2(value, value));  // infinity becomes NaN, as when computed here
    } else if (real) {
      *slot = shape.coded ? CodedPair::load(rows, 2 * at).decoded() : page[at];
    }
  }
}

}  // namespace

void pick_outputs(const Launch& launch, const Batch* batch, const Pick& first, const Pick& second,
                  int outputs) {
  start(launch, pick_kernel, dim3(outputs, 2), kThreads, 0, batch, first, second);
}

void rms_norm(const Launch& launch, const Norm& args, int rows) {
  with_type(args.out_type, [&]<class T>(T) {
    start_small(launch, rms_norm_kernel<T>, rows, threads_for_row(args.size), args);
  });
}

void place_rows(const Launch& launch, const Place& args, int rows) {
  start(launch, place_kernel, rows, kThreads, 0, args);
}

void join(const Launch& launch, const float* result, const Joining& how, int size, float* x,
          int rows) {
  start_small(launch, join_kernel, rows, threads_for_row(size), result, how, size, x);
}

void activate(const Launch& launch, Activation activation, const void* in, DType in_type, void* out,
              DType out_type, std::size_t count) {
  const std::size_t chunks = count / kPad;
  const auto run = [&]<class In, class T>(In, T) {
    start_small(launch,
                inputs_of(activation) == 1 ? activate_kernel<In, T, 1> : activate_kernel<In, T, 2>,
                ceil_div<std::size_t>(chunks, kThreads), kThreads, activation,
                static_cast<const Chunk<In>*>(in), static_cast<Chunk<T>*>(out), chunks);
  };
  with_type(out_type, [&](auto type) { in_type == out_type ? run(type, type) : run(0.0F, type); });
}

void mix_layer_input(const Launch& launch, const LayerInput& args, int rows) {
  with_type(args.out_type,
            [&]<class T>(T) { start_small(launch, layer_input_kernel<T>, rows, kThreads, args); });
}

void soft_cap(const Launch& launch, float cap, float* x, std::size_t count) {
  start_small(launch, soft_cap_kernel, ceil_div<std::size_t>(count, kThreads), kThreads, cap, x,
              count);
}

void copy_kv(const Launch& launch, const KvCopy& args) {
  const int pages = ceil_div(args.tokens.end, kPageTokens) - args.tokens.begin / kPageTokens;
  start(launch, copy_kv_kernel, dim3(pages, args.heads.kv_heads, 2), kThreads, 0, args);
}

}  // namespace pd::cuda
