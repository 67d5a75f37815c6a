// The small kernels around the products: norms, activations and copies.

#include "backends/cuda/kernels/common.cuh"

namespace pd::cuda {
namespace {

constexpr int kThreads = 256;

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

// What rms multiplies a row by. `chunk_at(i)` gives its numbers; the whole block calls it.
template <class ChunkAt>
__device__ float rms_scale(int size, float eps, const ChunkAt& chunk_at) {
  float squares = 0;
  for (int i = threadIdx.x; i * kPad < size; i += kThreads) {
    const Chunk<float> values = chunk_at(i);
#pragma unroll
    for (const float value : values.at) squares += value * value;
  }
  return rsqrtf(block_sum(squares) / size + eps);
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

// Weights have left the cache since the last step.
__device__ void prefetch_vector(const float* vector, int size) {
  if (vector && blockIdx.x == 0 && threadIdx.x * 32 < size) prefetch(vector + threadIdx.x * 32);
}

template <class T>
__global__ void rms_norm_kernel(const Norm args) {
  prefetch_vector(args.weight, args.size);
  follow_previous();
  const auto x = [&](int i) { return of_row(args.x, args.size, i); };
  const float scale = args.weight ? rms_scale(args.size, args.eps, x) : 1;
  for (int i = threadIdx.x; i * kPad < args.size; i += kThreads) {
    const Chunk<float> values = x(i);
    const Chunk<float> gain = of_vector(args.weight, i, 1);
    Chunk<T> out;
#pragma unroll
    for (int j = 0; j < kPad; ++j) out.at[j] = values.at[j] * scale * gain.at[j];
    of_row(static_cast<T*>(args.out), args.size, i) = out;
  }
}

__global__ void join_kernel(const float* result, const Joining how, int size, float* x) {
  prefetch_vector(how.norm, size);
  follow_previous();
  const auto biased = [&](int i) {
    Chunk<float> values = of_row(result, size, i);
    const Chunk<float> bias = of_vector(how.bias, i, 0);
#pragma unroll
    for (int j = 0; j < kPad; ++j) values.at[j] += bias.at[j];
    return values;
  };
  const float scale = how.norm ? rms_scale(size, how.eps, biased) : 1;
  for (int i = threadIdx.x; i * kPad < size; i += kThreads) {
    const Chunk<float> values = biased(i);
    const Chunk<float> gain = of_vector(how.norm, i, 1);
    Chunk<float> sums = of_row(x, size, i);
#pragma unroll
    for (int j = 0; j < kPad; ++j)
      sums.at[j] = (sums.at[j] + values.at[j] * scale * gain.at[j]) * how.scale;
    of_row(x, size, i) = sums;
  }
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
  const float scale = rms_scale(size, args.spec.projection_eps,
                                [&](int i) { return of_row(args.projected, size, i); });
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

// The grid is [pages][kv_heads][keys, values].
__global__ void copy_kv_kernel(const KvCopy args) {
  const Heads& shape = args.heads;
  const int pairs = shape.padded_dim() / 2;
  auto* page = reinterpret_cast<half2*>(args.pages[blockIdx.x]) +
               (args.kv_offset + shape.keys_offset(blockIdx.y)) / 2 +
               blockIdx.z * kPageTokens * pairs;
  const int base = (args.tokens.begin / kPageTokens + blockIdx.x) * kPageTokens;
  for (int at = threadIdx.x; at < kPageTokens * pairs; at += blockDim.x) {
    const int token = base + at / pairs - args.tokens.begin;
    if (token < 0 || token >= args.tokens.size()) continue;
    const std::size_t head =
        (std::size_t{blockIdx.z} * args.tokens.size() + token) * shape.kv_heads + blockIdx.y;
    half2* slot = reinterpret_cast<half2*>(args.slab) + head * (shape.dim / 2) + at % pairs;
    const bool real = at % pairs < shape.dim / 2;
    if (args.into_pages) {
      const half2 value = real ? *slot : __float2half2_rn(0);
      page[at] =
          __hadd2(value, __hsub2(value, value));  // infinity becomes NaN, as when computed here
    } else if (real) {
      *slot = page[at];
    }
  }
}

}  // namespace

void pick_outputs(const Launch& launch, const Batch* batch, const Pick& first, const Pick& second,
                  int outputs) {
  start(launch, pick_kernel, dim3(outputs, 2), kThreads, 0, batch, first, second);
}

void rms_norm(const Launch& launch, const Norm& args, int rows) {
  with_type(args.out_type,
            [&]<class T>(T) { start_small(launch, rms_norm_kernel<T>, rows, kThreads, args); });
}

void join(const Launch& launch, const float* result, const Joining& how, int size, float* x,
          int rows) {
  start_small(launch, join_kernel, rows, kThreads, result, how, size, x);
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
