// Attention for runs of tokens. One kernel finishes the heads and stores the KV. In the next, a
// block takes 64 queries of one head through the context a page at a time, with a running softmax,
// while the following page is on its way into shared memory.

#include <cuda_pipeline_primitives.h>

#include "backends/cuda/kernels/attention.cuh"

namespace pd::cuda {
namespace {

constexpr int kThreads = kTileTokens / 16 * 32;  // a warp for each 16 queries
constexpr int kRowPadding = 8;                   // puts neighbouring rows in different banks
constexpr int kWarpHeads = 4;                    // enough loads in flight to fill the bus

// The grid is [rows][heads of all three kinds, a warp for each kWarpHeads].
template <int kDim>
__global__ void finish_heads_kernel(const Attention args) {
  const Heads& shape = args.heads;
  const int index = blockIdx.x;
  const int first = (blockIdx.y * blockDim.x + threadIdx.x) / 32 * kWarpHeads;
  const int last = shape.heads + 2 * shape.kv_heads - 1;
  if (index < args.batch->single_count || index >= args.batch->row_count || first > last) return;
  const Row row = args.batch->rows[index];
  const auto finisher = [&](int i) {
    return HeadFinisher<kDim>(args, index, min(first + i, last));
  };
  const HeadFinisher<kDim> finishers[kWarpHeads] = {finisher(0), finisher(1), finisher(2),
                                                    finisher(3)};
  typename HeadFinisher<kDim>::Raw raws[kWarpHeads];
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

// Keys, then values.
template <int kDim>
using SharedPage = half[2 * kPageTokens][kDim + kRowPadding];

// Positions that were never written arrive as zeros: a stray NaN would survive a weight of 0.
template <int kDim>
__device__ void fetch_page(SharedPage<kDim>& to, const half* from, int stored) {
#pragma unroll
  for (int pass = 0; pass < 2 * kPageTokens * kDim / 8 / kThreads; ++pass) {
    const int at = (pass * kThreads + threadIdx.x) * 8;
    const auto address = static_cast<unsigned>(__cvta_generic_to_shared(&to[at / kDim][at % kDim]));
    const int bytes = at / kDim % kPageTokens < stored ? 16 : 0;
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from + at),
                 "r"(bytes)
                 : "memory");
  }
  __pipeline_commit();
}

// The grid is [heads][tiles]. Lane (g, t) works for the warp's queries g and g + 8.
template <int kDim>
__global__ void __launch_bounds__(kThreads) prefill_attention_kernel(const Attention args) {
  extern __shared__ uint4 shared[];
  auto* pages = reinterpret_cast<SharedPage<kDim>*>(shared);
  if (blockIdx.y >= args.batch->tile_count) return;
  const Heads& shape = args.heads;
  const Tile tile = args.batch->tiles[blockIdx.y];
  const Row row = args.batch->rows[tile.row];
  const int head = blockIdx.x;
  const int kv_head = head / shape.group();
  const int lane = threadIdx.x % 32;
  const int t = lane % 4;
  const int mine = threadIdx.x / 32 * 16 + lane / 4;
  const int end = row.position + tile.count;
  const float scale = score_scale(shape.dim);

  int base = first_visible(row.position, args.window) / kPageTokens * kPageTokens;
  fetch_page<kDim>(pages[0], key_at(args, row, kv_head, base), end - base);

  unsigned query[kDim / 16][4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const std::size_t index = tile.row + min(mine + i % 2 * 8, tile.count - 1);
    const half* from = static_cast<const half*>(args.queries) + (index * shape.heads + head) * kDim;
#pragma unroll
    for (int s = 0; s < kDim / 16; ++s) {
      query[s][i] = *reinterpret_cast<const unsigned*>(from + s * 16 + i / 2 * 8 + 2 * t);
    }
  }

  float sums[kDim / 8][4] = {};
  float largest[2] = {kNoScore, kNoScore};
  float total[2] = {};
  for (int turn = 0; base < end; base += kPageTokens, turn ^= 1) {
    __pipeline_wait_prior(0);
    __syncthreads();
    if (const int next = base + kPageTokens; next < end) {
      fetch_page<kDim>(pages[turn ^ 1], key_at(args, row, kv_head, next), end - next);
    }
    const SharedPage<kDim>& page = pages[turn];

    float scores[kPageTokens / 8][4] = {};
#pragma unroll
    for (int s = 0; s < kDim / 16; s += 2) {
#pragma unroll
      for (int j = 0; j < kPageTokens / 8; ++j) {
        const uint4 k = load_matrices<false>(&page[j * 8 + lane % 8][s * 16 + lane / 8 * 8]);
        mma(scores[j], query[s][0], query[s][1], query[s][2], query[s][3], k.x, k.y);
        mma(scores[j], query[s + 1][0], query[s + 1][1], query[s + 1][2], query[s + 1][3], k.z,
            k.w);
      }
    }

    if (base + kPageTokens > row.position + 1 || base < first_visible(end - 1, args.window)) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int position = row.position + mine + i / 2 * 8;
#pragma unroll
        for (int j = 0; j < kPageTokens / 8; ++j) {
          const int key = base + j * 8 + 2 * t + i % 2;
          if (key > position || key < first_visible(position, args.window))
            scores[j][i] = -INFINITY;
        }
      }
    }

    unsigned weights[kPageTokens / 8][2];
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
      for (int j = 0; j < kPageTokens / 8; ++j) {
        const float low = exp2f(scores[j][2 * r] * scale - peak);
        const float high = exp2f(scores[j][2 * r + 1] * scale - peak);
        total[r] += low + high;
        weights[j][r] = pack_pair(low, high);
      }
    }

#pragma unroll
    for (int j = 0; j < kPageTokens / 8; j += 2) {
#pragma unroll
      for (int n = 0; n < kDim / 8; n += 2) {
        const uint4 v =
            load_matrices<true>(&page[kPageTokens + j * 8 + lane % 16][n * 8 + lane / 16 * 8]);
        mma(sums[n], weights[j][0], weights[j][1], weights[j + 1][0], weights[j + 1][1], v.x, v.y);
        mma(sums[n + 1], weights[j][0], weights[j][1], weights[j + 1][0], weights[j + 1][1], v.z,
            v.w);
      }
    }
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float share = 1 / row_sum(total[r]);
    if (mine + r * 8 >= tile.count) continue;
    const std::size_t at =
        std::size_t{1} * (tile.row + mine + r * 8) * shape.q_width() + head * shape.dim;
#pragma unroll
    for (int n = 0; n < kDim / 8; ++n) {
      const int i = n * 8 + 2 * t;
      if (i < shape.dim)
        store_pair(args.out_type, args.out, at + i, sums[n][2 * r] * share,
                   sums[n][2 * r + 1] * share);
    }
  }
}

template <int kDim>
void start_tiles(const Launch& launch, const Attention& args, int rows, int tiles) {
  constexpr int kFinishers = 2;
  const int all_heads = args.heads.heads + 2 * args.heads.kv_heads;
  start(launch, finish_heads_kernel<kDim>, dim3(rows, ceil_div(all_heads, kFinishers * kWarpHeads)),
        kFinishers * 32, 0, args);
  constexpr int kShared = 2 * sizeof(SharedPage<kDim>);
  check(cudaFuncSetAttribute(prefill_attention_kernel<kDim>,
                             cudaFuncAttributeMaxDynamicSharedMemorySize, kShared));
  start(launch, prefill_attention_kernel<kDim>, dim3(args.heads.heads, tiles), kThreads, kShared,
        args);
}

}  // namespace

std::size_t tile_shared_bytes(const Heads& heads) {
  return 2 * (heads.padded_dim() == 64 ? sizeof(SharedPage<64>) : sizeof(SharedPage<128>));
}

void attend_tiles(const Launch& launch, const Attention& args, int rows, int tiles) {
  (args.heads.padded_dim() == 64 ? start_tiles<64> : start_tiles<128>)(launch, args, rows, tiles);
}

}  // namespace pd::cuda
