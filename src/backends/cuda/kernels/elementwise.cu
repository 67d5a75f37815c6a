// The small kernels around the products: embedding, norm, activation and KV copies.

#include "backends/cuda/kernels/common.cuh"

namespace pd::cuda {
namespace {

constexpr int kThreads = 256;

template <class W>
__global__ void embed_kernel(const Embed args) {
  const int cols = args.embedding.cols;
  auto* hidden = reinterpret_cast<Chunk<float>*>(args.hidden + std::size_t{blockIdx.x} * cols);
  if (blockIdx.x >= args.batch->row_count) {
    for (int i = threadIdx.x; i < cols / kPad; i += kThreads) hidden[i] = {};
    return;
  }
  Row& row = args.batch->rows[blockIdx.x];
  const Token token = row.fed_from ? *row.fed_from : row.token;
  if (row.fed_from && threadIdx.x == 0) row.token = max(token, 0);

  const auto* table = static_cast<const Chunk<W>*>(args.embedding.data);
  for (int i = threadIdx.x; i < cols / kPad; i += kThreads) {
    const Chunk<W> stored = table[std::size_t{1} * max(token, 0) * (cols / kPad) + i];
    Chunk<float> wide;
    // A step that was queued behind a failed one must fail too.
#pragma unroll
    for (int j = 0; j < kPad; ++j)
      wide.at[j] = token == kNoToken ? NAN : static_cast<float>(stored.at[j]);
    hidden[i] = wide;
  }

  if (const int half = args.head_dim / 2; threadIdx.x < half) {
    float sin = 0;
    float cos = 0;
    sincosf(row.position * args.frequencies[threadIdx.x], &sin, &cos);
    float* angles = args.angles + blockIdx.x * args.head_dim + threadIdx.x;
    angles[0] = cos * args.rope_scale;
    angles[half] = sin * args.rope_scale;
  }
}

template <class T>
__global__ void rms_norm_kernel(const Norm args) {
  std::size_t row = blockIdx.x;
  if (args.outputs_of) {
    if (row >= args.outputs_of->output_count) return;
    row = args.outputs_of->outputs[row].row;
  }
  const int chunks = ceil_div(args.size, +kPad);
  const auto* x = reinterpret_cast<const Chunk<float>*>(args.x) + row * chunks;
  float squares = 0;
  for (int i = threadIdx.x; i < chunks; i += kThreads) {
    const Chunk<float> values = x[i];
#pragma unroll
    for (const float value : values.at) squares += value * value;
  }
  const float scale = rsqrtf(block_sum(squares) / args.size + args.eps);
  for (int i = threadIdx.x; i < chunks; i += kThreads) {
    const Chunk<float> values = x[i];
    const Chunk<float> gain = reinterpret_cast<const Chunk<float>*>(args.weight)[i];
    Chunk<T> out;
#pragma unroll
    for (int j = 0; j < kPad; ++j) out.at[j] = values.at[j] * scale * gain.at[j];
    static_cast<Chunk<T>*>(args.out)[std::size_t{blockIdx.x} * chunks + i] = out;
  }
}

template <class T>
__global__ void swiglu_kernel(const Chunk<T>* pairs, Chunk<T>* out, std::size_t chunks) {
  const std::size_t i = std::size_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i >= chunks) return;
  const Chunk<T> in[2] = {pairs[2 * i], pairs[2 * i + 1]};
  Chunk<T> result;
#pragma unroll
  for (int j = 0; j < kPad; ++j) {
    const T* pair = &in[2 * j / kPad].at[2 * j % kPad];
    result.at[j] = silu(static_cast<float>(pair[0])) * static_cast<float>(pair[1]);
  }
  out[i] = result;
}

// The grid is [pages][kv_heads][keys, values].
__global__ void copy_kv_kernel(const KvCopy args) {
  const Heads& shape = args.heads;
  const int pairs = shape.padded_dim() / 2;
  auto* page = reinterpret_cast<half2*>(args.pages[blockIdx.x]) +
               shape.keys_offset(args.layer, blockIdx.y) / 2 + blockIdx.z * kPageTokens * pairs;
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

void embed(const Launch& launch, const Embed& args, int rows) {
  with_type(args.embedding.type,
            [&]<class W>(W) { start(launch, embed_kernel<W>, rows, kThreads, 0, args); });
}

void rms_norm(const Launch& launch, const Norm& args, int rows) {
  with_type(args.out_type,
            [&]<class T>(T) { start(launch, rms_norm_kernel<T>, rows, kThreads, 0, args); });
}

void swiglu(const Launch& launch, const void* pairs, void* out, DType type, std::size_t count) {
  const std::size_t chunks = count / kPad;
  with_type(type, [&]<class T>(T) {
    start(launch, swiglu_kernel<T>, ceil_div<std::size_t>(chunks, kThreads), kThreads, 0,
          static_cast<const Chunk<T>*>(pairs), static_cast<Chunk<T>*>(out), chunks);
  });
}

void copy_kv(const Launch& launch, const KvCopy& args) {
  const int pages = ceil_div(args.tokens.end, kPageTokens) - args.tokens.begin / kPageTokens;
  start(launch, copy_kv_kernel, dim3(pages, args.heads.kv_heads, 2), kThreads, 0, args);
}

}  // namespace pd::cuda
