// Tokens' rows of a table, plain or packed, and the angles of their positions.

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

// W is the type of a plain table, or the PatchType of a packed one.
template <class W>
__global__ void lookup_kernel(const Lookup args) {
  const int cols = args.table.cols;
  float* out = args.out + std::size_t{blockIdx.x} * cols;
  if (blockIdx.x >= args.batch->row_count) {
    for (int i = threadIdx.x; i < cols; i += kThreads) out[i] = 0;
    return;
  }
  Row& row = args.batch->rows[blockIdx.x];
  const Token token = row.fed_from ? *row.fed_from : row.token;
  if (row.fed_from && threadIdx.x == 0) row.token = max(token, 0);
  float squares = 0;
  each_chunk(W(), args.table, max(token, 0), [&](int i, Chunk<float> numbers) {
    // A step that was queued behind a failed one must fail too.
    if (token == kNoToken) numbers.at[0] = NAN;
#pragma unroll
    for (float& number : numbers.at) {
      squares += number * number;
      number *= args.scale;
    }
    reinterpret_cast<Chunk<float>*>(out)[i] = numbers;
  });
  if (args.eps >= 0) {
    const float scale = rsqrtf(block_sum(squares) / args.norm_size + args.eps);
    for (int i = threadIdx.x; i < cols; i += kThreads) out[i] *= scale;
  }

  for (int pair = threadIdx.x; pair < args.pairs; pair += kThreads) {
    const auto [frequency, scale] = args.turns[pair];
    float sin = 0;
    float cos = 0;
    sincosf(row.position * frequency, &sin, &cos);
    args.angles[blockIdx.x * args.pairs + pair] = {cos * scale, sin * scale};
  }
}

}  // namespace

void look_up(const Launch& launch, const Lookup& args, int rows) {
  const auto run = [&]<class W>(W) { start(launch, lookup_kernel<W>, rows, kThreads, 0, args); };
  if (args.table.packed) return with_patch(args.table.scheme, run);
  with_type(args.table.type, run);
}

}  // namespace pd::cuda
