// The small kernels around the products: embedding, norm, activation and KV copies.

#include "backends/cuda/kernels/coded_patch.cuh"

namespace pd::cuda {
namespace {

constexpr int kThreads = 256;

// Both call use(index, chunk) for this thread's share of a row.
template <class W, class Use>
__device__ void each_chunk(W, const DeviceMatrix& table, int row, const Use& use) {
  const int chunks = table.cols / kPad;
  for (int i = threadIdx.x; i < chunks; i += kThreads) {
    const Chunk<W> stored =
        reinterpret_cast<const Chunk<W>*>(table.data)[std::size_t{1} * row * chunks + i];
    Chunk<float> wide;
#pragma unroll
    for (int j = 0; j < kPad; ++j) wide.at[j] = stored.at[j];
    use(i, wide);
  }
}

template <class P, class Use>
__device__ void each_chunk(PatchType<P>, const DeviceMatrix& table, int row, const Use& use) {
  for (int across = threadIdx.x / 32; across < table.patches_across(); across += kThreads / 32) {
    const P patch(table, row / kStripRows, across);
#pragma unroll
    for (int j = 0; j < kPatchGroups; ++j) {
      const Chunk<float> wide = row % kStripRows < 8 ? patch.weights(j, 0, table.scheme)
                                                     : patch.weights(j, 1, table.scheme);
      const int col = across * kPatchCols + j * kGroupCols + threadIdx.x % 4 * kPad;
      if (threadIdx.x % 32 / 4 == row % 8 && col < table.cols) use(col / kPad, wide);
    }
  }
}

// W is the type of a plain embedding, or the PatchType of a packed one.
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
  each_chunk(W(), args.embedding, max(token, 0), [&](int i, Chunk<float> numbers) {
    // A step that was queued behind a failed one must fail too.
    if (token == kNoToken) numbers.at[0] = NAN;
    hidden[i] = numbers;
  });

  if (const int half = args.head_dim / 2; threadIdx.x < half) {
    float sin = 0;
    float cos = 0;
    sincosf(row.position * args.frequencies[threadIdx.x], &sin, &cos);
    float* angles = args.angles + blockIdx.x * args.head_dim + threadIdx.x;
    angles[0] = cos * args.rope_scale;
    angles[half] = sin * args.rope_scale;
  }
}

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

template <class T>
__global__ void rms_norm_kernel(const Norm args) {
  let_next_start();
  const std::size_t row = blockIdx.x;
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
    static_cast<Chunk<T>*>(args.out)[row * chunks + i] = out;
  }
}

template <class T>
__global__ void swiglu_kernel(const Chunk<T>* pairs, Chunk<T>* out, std::size_t chunks) {
  let_next_start();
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
  const auto run = [&]<class W>(W) { start(launch, embed_kernel<W>, rows, kThreads, 0, args); };
  if (args.embedding.packed) return with_patch(args.embedding.scheme, run);
  with_type(args.embedding.type, run);
}

void pick_outputs(const Launch& launch, const Batch* batch, const Pick& first, const Pick& second,
                  int outputs) {
  start(launch, pick_kernel, dim3(outputs, 2), kThreads, 0, batch, first, second);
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
