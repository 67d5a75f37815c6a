// Tokens' rows of a table, plain or packed, and the angles of their positions.

#include "backends/cuda/kernels/patch.cuh"

namespace pd::cuda {
namespace {

constexpr int kThreads = 512;

// Both call use(column, that number and the next) for this thread's share of a row.
template <class W, class Use>
__device__ void each_pair(W, const DeviceMatrix& table, int row, const Use& use) {
  const int chunks = table.cols / kPad;
  for (int i = threadIdx.x; i < chunks; i += kThreads) {
    const Chunk<W> stored =
        reinterpret_cast<const Chunk<W>*>(table.data)[std::size_t{1} * row * chunks + i];
#pragma unroll
    for (int j = 0; j < kPad; j += 2) use(i * kPad + j, float2{stored.at[j], stored.at[j + 1]});
  }
}

template <class Codes, class Factors, class Use>
__device__ void each_pair(Patch<Codes, Factors>, const DeviceMatrix& table, int row,
                          const Use& use) {
  const PatchLayout layout = table.layout();
#pragma unroll 2
  for (int index = threadIdx.x / 32; index < table.spans_across(); index += kThreads / 32) {
    const std::byte* patch = table.data + layout.offset(row / kStripRows, index / kPatchSpans);
    const int span = index % kPatchSpans;
    each_weight_pair(Codes(patch + layout.codes, span, table.scheme), Factors(patch, table.scheme),
                     span, [&](int col, int odd, float2 weights) {
                       col += index * kSpanCols;
                       if (threadIdx.x % 32 / 4 * 2 + odd == row % kStripRows && col < table.cols)
                         use(col, weights);
                     });
  }
}

// W is the type of a plain table, or the Patch of a packed one.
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
  each_pair(W(), args.table, max(token, 0), [&](int col, float2 numbers) {
    // A step that was queued behind a failed one must fail too.
    if (token == kNoToken) numbers.x = NAN;
    squares += numbers.x * numbers.x + numbers.y * numbers.y;
    store_pair(out + col, numbers.x * args.scale, numbers.y * args.scale);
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
