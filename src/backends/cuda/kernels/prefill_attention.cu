// Attention for runs of tokens. One kernel finishes the heads and stores the KV. In the next, a
// block takes 64 queries of one head through the context a page or less at a time, with a running
// softmax, while the following keys and values are on their way into shared memory.

#include <cuda_pipeline_primitives.h>

#include "backends/cuda/kernels/attention.cuh"

namespace pd::cuda {
namespace {

constexpr int kRowPadding = 8;  // puts neighbouring rows in different banks

template <int kDim>
struct Tiling {
  // How much of a head one warp takes; a team of warps has 16 queries.
  static constexpr int kSlice = std::min(kDim, 256);
  static constexpr int kSlices = kDim / kSlice;
  static constexpr int kWarps = kTileTokens / 16 * kSlices;
  // Two such runs fit the shared memory of every card.
  static constexpr int kKeys = std::min(+kPageTokens, 8192 / kDim);
  using Run = half[2 * kKeys][kDim + kRowPadding];  // keys, then values
  // For a warp that finishes heads: enough loads in flight to fill the bus.
  static constexpr int kWarpHeads = std::min(4, 512 / kDim);
};

__host__ __device__ int heads_to_finish(const Attention& args) {
  return args.heads.heads + (args.shares_kv ? 0 : 2 * args.heads.kv_heads);
}

// The grid is [rows][heads of all three kinds, a warp for each kWarpHeads].
template <int kDim>
__global__ void finish_heads_kernel(const Attention args) {
  constexpr int kWarpHeads = Tiling<kDim>::kWarpHeads;
  const Heads& shape = args.heads;
  const int index = blockIdx.x;
  const int first = (blockIdx.y * blockDim.x + threadIdx.x) / 32 * kWarpHeads;
  const int last = heads_to_finish(args) - 1;
  if (index < args.batch->single_count || index >= args.batch->row_count || first > last) return;
  const Row row = args.batch->rows[index];
  if (blockIdx.y == 0 && threadIdx.x == 0) clear_padding(args, index);
  HeadFinisher<kDim> finishers[kWarpHeads];
  typename HeadFinisher<kDim>::Raw raws[kWarpHeads];
#pragma unroll
  for (int i = 0; i < kWarpHeads; ++i)
    finishers[i] = HeadFinisher<kDim>(args, index, row.position, min(first + i, last));
#pragma unroll
  for (int i = 0; i < kWarpHeads; ++i) raws[i] = finishers[i].read();
#pragma unroll
  for (int i = 0; i < kWarpHeads; ++i) {
    const int head = first + i;
    const int kv = head - shape.heads;
    if (head > last) return;
    finishers[i].write(raws[i], kv < 0 ? static_cast<half*>(args.queries) +
                                             (std::size_t{1} * index * shape.heads + head) * kDim
                                       : key_at(args, row, kv % shape.kv_heads, row.position) +
                                             kv / shape.kv_heads * kPageTokens * kDim);
  }
}

// Four 8 x 8 matrices; lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed>
__device__ uint4 load_matrices(const half* row) {
  const auto address = static_cast<unsigned>(__cvta_generic_to_shared(row));
  uint4 m;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address)
                 : "memory");
  }
  return m;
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
    fetch_or_zero(&to[is_value * kKeys + key][col],
                  from + (is_value * kPageTokens + key) * kDim + col, key < stored);
  }
  __pipeline_commit();
}

// The grid is [heads][tiles]. Lane (g, t) works for the warp's queries g and g + 8.
template <int kDim>
__global__ void __launch_bounds__(Tiling<kDim>::kWarps * 32)
    prefill_attention_kernel(const Attention args) {
  using Run = typename Tiling<kDim>::Run;
  constexpr int kSlice = Tiling<kDim>::kSlice;
  constexpr int kSlices = Tiling<kDim>::kSlices;
  constexpr int kKeys = Tiling<kDim>::kKeys;
  extern __shared__ uint4 shared[];
  auto* runs = reinterpret_cast<Run*>(shared);
  if (blockIdx.y >= args.batch->tile_count) return;
  const Heads& shape = args.heads;
  const Tile tile = args.batch->tiles[blockIdx.y];
  const Row row = args.batch->rows[tile.row];
  const int head = blockIdx.x;
  const int kv_head = head / shape.group();
  const int lane = threadIdx.x % 32;
  const int t = lane % 4;
  const int mine = threadIdx.x / 32 / kSlices * 16 + lane / 4;
  const int slice = threadIdx.x / 32 % kSlices * kSlice;
  const int end = row.position + tile.count;
  const float scale = args.scale * kLog2E;

  int base = first_visible(row.position, args.window) / kKeys * kKeys;
  fetch_run<kDim>(runs[0], key_at(args, row, kv_head, base), end - base);

  unsigned query[kSlice / 16][4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const std::size_t index = tile.row + min(mine + i % 2 * 8, tile.count - 1);
    const half* from = static_cast<const half*>(args.queries) + (index * shape.heads + head) * kDim;
#pragma unroll
    for (int s = 0; s < kSlice / 16; ++s) {
      query[s][i] = *reinterpret_cast<const unsigned*>(from + slice + s * 16 + i / 2 * 8 + 2 * t);
    }
  }

  float sums[kSlice / 8][4] = {};
  float largest[2] = {kNoScore, kNoScore};
  float total[2] = {};
  for (int turn = 0; base < end; base += kKeys, turn ^= 1) {
    __pipeline_wait_prior(0);
    __syncthreads();
    if (const int next = base + kKeys; next < end) {
      fetch_run<kDim>(runs[turn ^ 1], key_at(args, row, kv_head, next), end - next);
    }
    const Run& run = runs[turn];

    float scores[kKeys / 8][4] = {};
#pragma unroll
    for (int s = 0; s < kSlice / 16; s += 2) {
#pragma unroll
      for (int j = 0; j < kKeys / 8; ++j) {
        const uint4 k = load_matrices<false>(&run[j * 8 + lane % 8][slice + s * 16 + lane / 8 * 8]);
        mma(scores[j], query[s][0], query[s][1], query[s][2], query[s][3], k.x, k.y);
        mma(scores[j], query[s + 1][0], query[s + 1][1], query[s + 1][2], query[s + 1][3], k.z,
            k.w);
      }
    }

    add_up_slices<kSlices, Tiling<kDim>::kWarps, kKeys / 2>(
        [&](int i) -> float& { return scores[i / 4][i % 4]; });

    if (base + kKeys > row.position + 1 || base < first_visible(end - 1, args.window)) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int position = row.position + mine + i / 2 * 8;
#pragma unroll
        for (int j = 0; j < kKeys / 8; ++j) {
          const int key = base + j * 8 + 2 * t + i % 2;
          if (key > position || key < first_visible(position, args.window))
            scores[j][i] = -INFINITY;
        }
      }
    }

    unsigned weights[kKeys / 8][2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float peak = -INFINITY;
#pragma unroll
      for (const auto& score : scores) peak = fmaxf(peak, fmaxf(score[2 * r], score[2 * r + 1]));
      peak = fmaxf(row_max(peak) * scale, largest[r]);
      const float shrink = exp2f(largest[r] - peak);
      largest[r] = peak;
      total[r] *= shrink;
#pragma unroll
      for (auto& sum : sums) {
        sum[2 * r] *= shrink;
        sum[2 * r + 1] *= shrink;
      }
#pragma unroll
      for (int j = 0; j < kKeys / 8; ++j) {
        const float low = exp2f(scores[j][2 * r] * scale - peak);
        const float high = exp2f(scores[j][2 * r + 1] * scale - peak);
        total[r] += low + high;
        weights[j][r] = pack_pair(low, high);
      }
    }

#pragma unroll
    for (int j = 0; j < kKeys / 8; j += 2) {
#pragma unroll
      for (int n = 0; n < kSlice / 8; n += 2) {
        const uint4 v =
            load_matrices<true>(&run[kKeys + j * 8 + lane % 16][slice + n * 8 + lane / 16 * 8]);
        mma(sums[n], weights[j][0], weights[j][1], weights[j + 1][0], weights[j + 1][1], v.x, v.y);
        mma(sums[n + 1], weights[j][0], weights[j][1], weights[j + 1][0], weights[j + 1][1], v.z,
            v.w);
      }
    }
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float share = share_of(args, head, largest[r], row_sum(total[r]));
    if (mine + r * 8 >= tile.count) continue;
    const std::size_t index = tile.row + mine + r * 8;
    const auto each_pair = [&](const auto& use) {
#pragma unroll
      for (int n = 0; n < kSlice / 8; ++n) {
        const int i = slice + n * 8 + 2 * t;
        if (i < shape.dim) use(head * shape.dim + i, sums[n][2 * r], sums[n][2 * r + 1]);
      }
    };
    if (args.gates_at >= 0)
      each_pair([&](int col, float& low, float& high) { apply_gates(args, index, col, low, high); });
    with_type(args.out_type, [&]<class T>(T) {
      T* out = static_cast<T*>(args.out) + index * shape.q_width();
      each_pair([&](int col, float low, float high) { store_pair(out + col, low * share, high * share); });
    });
  }
}

}  // namespace

void attend_tiles(const Launch& launch, const Attention& args, int rows, int tiles) {
  with_padded_dim(args.heads, [&](auto dim) {
    using Tiles = Tiling<dim()>;
    constexpr int kFinishers = 2;
    const int blocks = ceil_div(heads_to_finish(args), kFinishers * Tiles::kWarpHeads);
    start(launch, finish_heads_kernel<dim()>, dim3(rows, blocks), kFinishers * 32, 0, args);
    constexpr int kShared = 2 * sizeof(typename Tiles::Run);
    const auto kernel = prefill_attention_kernel<dim()>;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kShared));
    start(launch, kernel, dim3(args.heads.heads, tiles), Tiles::kWarps * 32, kShared, args);
  });
}

}  // namespace pd::cuda
