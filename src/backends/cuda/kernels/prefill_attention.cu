// Attention for runs of tokens. One kernel finishes the heads and stores the KV. In the next, a
// block takes 64 queries of one head through the context a page or less at a time, with a running
// softmax, while the following keys and values are on their way into shared memory. In q8 their
// codes are, and the block turns them into f16 there.

#include <cuda_pipeline_primitives.h>

#include "backends/cuda/kernels/query_tile.cuh"

namespace pd::cuda {
namespace {

template <int kDim>
struct Tiling {
  static constexpr int kSlices = ceil_div(kDim, 256);
  static constexpr int kWarps = kTileTokens / 16 * kSlices;
  // Two such runs fit the shared memory of every card.
  static constexpr int kKeys = std::min(+kPageTokens, 8192 / kDim);
  using Queries = QueryTile<kDim, kSlices, kWarps, kKeys>;
  using Run = typename Queries::Keys[2];             // keys, then values
  using Coded = CodedRun<kKeys, kDim, kWarps * 32>;  // two of these take a second Run's place
  static_assert(2 * sizeof(Coded) <= sizeof(Run));
};

constexpr int kMostFinishingWarps = 4;

__host__ __device__ int heads_to_finish(const Attention& args) {
  return args.heads.heads + (args.shares_kv ? 0 : 2 * args.heads.kv_heads);
}

// The grid is [rows][heads of all three kinds, a warp for each kWarpHeads].
template <int kDim, int kWarpHeads, bool kCoded>
__global__ void finish_heads_kernel(const Attention args) {
  const Heads& shape = args.heads;
  const int index = blockIdx.x;
  const int first = (blockIdx.y * blockDim.x + threadIdx.x) / 32 * kWarpHeads;
  const int last = heads_to_finish(args) - 1;
  let_next_start();
  const Batch batch = *args.batch;
  if (index < batch.single_count || index >= batch.row_count || first > last) return;
  const Row row = batch.rows[index];
  HeadFinisher<kDim> finishers[kWarpHeads];
  typename HeadFinisher<kDim>::Raw raws[kWarpHeads];
#pragma unroll
  for (int i = 0; i < kWarpHeads; ++i)
    finishers[i] = HeadFinisher<kDim>(args, index, row.position, min(first + i, last));
  half* queries = static_cast<half*>(args.queries) + std::size_t{1} * index * shape.heads * kDim;
  half* keys =
      kCoded ? page_part(args.place, row, row.position) : key_at(args, row, 0, row.position);
  wait_for_previous();
#pragma unroll
  for (int i = 0; i < kWarpHeads; ++i) raws[i] = finishers[i].read();
#pragma unroll
  for (int i = 0; i < kWarpHeads; ++i) {
    const int head = first + i;
    const int kv = head - shape.heads;
    const int is_value = kv >= shape.kv_heads;
    if (head > last) break;
    const int kv_head = kv - is_value * shape.kv_heads;
    if constexpr (kCoded) {
      __shared__ alignas(16) half of_warps[kMostFinishingWarps][kDim];
      half* own = of_warps[threadIdx.x / 32];
      finishers[i].write(raws[i], kv < 0 ? queries + head * kDim : own);
      if (kv >= 0)
        code_head<kDim>(own, CodedRows::at(keys, 2 * kv_head + is_value, kDim, row.position), true);
    } else {
      finishers[i].write(
          raws[i], kv < 0 ? queries + head * kDim
                          : keys + shape.keys_offset(kv_head) + is_value * kPageTokens * kDim);
    }
  }
  if (blockIdx.y == 0 && threadIdx.x == 0) clear_padding(args, index);
}

// Several heads to a warp keep enough loads in flight to fill the bus, but a few rows are done
// sooner with one.
template <int kDim, bool kCoded>
void finish_heads(const Launch& launch, const Attention& args, int rows) {
  constexpr int kMany = std::min(4, 512 / kDim);
  constexpr int kWarpsPerSm = 64;
  const int heads = heads_to_finish(args);
  const bool few = rows * heads <= kWarpsPerSm * launch.gpu.multiprocessors;
  const int warps = few ? kMostFinishingWarps : 2;
  start_small(launch,
              few ? finish_heads_kernel<kDim, 1, kCoded> : finish_heads_kernel<kDim, kMany, kCoded>,
              dim3(rows, ceil_div(heads, warps * (few ? 1 : kMany))), warps * 32, args);
}

// Positions that were never written arrive as zeros: a stray NaN would survive a weight of 0.
template <int kDim>
__device__ void fetch_run(typename Tiling<kDim>::Run& to, const half* from, int stored) {
  constexpr int kKeys = Tiling<kDim>::kKeys;
  constexpr int kPassRows = Tiling<kDim>::kWarps * 32 * 8 / kDim;
  const int col = threadIdx.x * 8 % kDim;
#pragma unroll
  for (int first = 0; first < 2 * kKeys; first += kPassRows) {
    const int is_value = first / kKeys;
    const int key = first % kKeys + threadIdx.x * 8 / kDim;
    fetch_or_zero(&to[is_value][key][col], from + (is_value * kPageTokens + key) * kDim + col,
                  key < stored);
  }
  __pipeline_commit();
}

// The grid is [heads][tiles].
template <int kDim, bool kCoded>
__global__ void __launch_bounds__(Tiling<kDim>::kWarps * 32)
    prefill_attention_kernel(const Attention args) {
  constexpr int kKeys = Tiling<kDim>::kKeys;
  extern __shared__ uint4 shared[];
  auto* runs = reinterpret_cast<typename Tiling<kDim>::Run*>(shared);
  follow_previous();
  if (blockIdx.y >= args.batch->tile_count) return;
  const Heads& shape = args.heads;
  const Tile tile = args.batch->tiles[blockIdx.y];
  const Row row = args.batch->rows[tile.row];
  const int head = blockIdx.x;
  const int kv_head = head / shape.group();
  const int end = row.position + tile.count;
  const TileView view = {row.position, end, args.window};

  [[maybe_unused]] auto* coded = reinterpret_cast<typename Tiling<kDim>::Coded*>(runs + 1);
  const auto fetch = [&](int turn, int position) {
    if constexpr (kCoded) {
      const CodedRows keys = coded_key_at<kDim>(args, row, kv_head, position);
      coded[0].fetch(keys, kDim);
      coded[1].fetch(keys.values(kDim), kDim);
      __pipeline_commit();
    } else {
      fetch_run<kDim>(runs[turn], key_at(args, row, kv_head, position), end - position);
    }
  };

  int base = view.first_key() / kKeys * kKeys;
  fetch(0, base);
  typename Tiling<kDim>::Queries queries;
  queries.load([&](int r, int i) {
    const std::size_t index = tile.row + min(queries.index(r), tile.count - 1);
    const half* from = static_cast<const half*>(args.queries) + (index * shape.heads + head) * kDim;
    return *reinterpret_cast<const unsigned*>(from + i);
  });

  for (int turn = 0; base < end; base += kKeys, turn ^= 1) {
    __pipeline_wait_prior(0);
    __syncthreads();
    auto& run = runs[kCoded ? 0 : turn];
    if constexpr (kCoded) {
      coded[0].decode(run[0], kDim, end - base);
      coded[1].decode(run[1], kDim, end - base);
      __syncthreads();
    }
    if (const int next = base + kKeys; next < end) fetch(turn ^ 1, next);
    queries.add(run[0], run[1], args.scale * kLog2E, view.hides_any(base, kKeys),
                [&](int r, int key) { return view.sees(queries.index(r), base + key); });
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int index = queries.index(r);
    queries.finish(args, r, index < tile.count, tile.row + index, head, queries.slice());
  }
}

}  // namespace

void attend_tiles(const Launch& launch, const Attention& args, int rows, int tiles,
                  bool short_context) {
  with_padded_dim(args.heads, [&](auto dim) {
    using Tiles = Tiling<dim()>;
    const bool coded = args.heads.coded;
    (coded ? finish_heads<dim(), true> : finish_heads<dim(), false>)(launch, args, rows);
    // That kernel takes longer to get going, and reads only f16.
    if (launch.gpu.warpgroups && !coded && !short_context && dim() <= kMostWarpgroupDim)
      return attend_with_warpgroups(launch, args, tiles);
    start_large(
        launch,
        coded ? prefill_attention_kernel<dim(), true> : prefill_attention_kernel<dim(), false>,
        dim3(args.heads.heads, tiles), Tiles::kWarps * 32, 2 * sizeof(typename Tiles::Run), args);
  });
}

}  // namespace pd::cuda
