// The recurrence for runs of tokens, as matrix products on chunks of 32. With the chunk's tokens as
// the rows of Q, K and V, and S as it was before them:
//
//   W = T (V - recall K S)      what each token writes; Mamba-2 recalls nothing
//   Y = read Q S + P W
//   S = decay S + K' (keep W)
//
// T and P are lower triangles, and recall, read and keep are a factor for each token. None depends
// on S, so one kernel finds these terms for all chunks at once, and a second walks each run.

#include <cuda_pipeline_primitives.h>

#include "backends/cuda/kernels/recurrence.cuh"
#include "backends/cuda/kernels/tf32.cuh"

namespace pd::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kTileChunks = kTileTokens / kChunkTokens;
constexpr int kEighths = kChunkTokens / 8;
// A token's terms are its row of T, its row of P, and then its factors.
constexpr int kP = kChunkTokens;
enum { kRecall = 2 * kChunkTokens, kRead, kKeep, kDecay };

// The grid is [key heads][chunks].
__global__ void __launch_bounds__(kWarps * 32) terms_kernel(const Recurrence args) {
  // K K' and Q K' of the scaled keys and queries, and the scales.
  __shared__ alignas(16) float products[2][kChunkTokens][kChunkTokens + 4];
  __shared__ float scales[2][kChunkTokens];
  follow_previous();
  if (blockIdx.y / kTileChunks >= args.batch->tile_count) return;
  const LinearAttentionSpec& spec = args.spec;
  const Tile tile = args.batch->tiles[blockIdx.y / kTileChunks];
  const int skipped = blockIdx.y % kTileChunks * kChunkTokens;
  const int count = min(tile.count - skipped, +kChunkTokens);
  if (count <= 0) return;
  const int first_row = tile.row + skipped;
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int g = lane / 4;
  const int t = lane % 4;

  // A warp has 16 rows of one of the products.
  const int is_query = warp / 2;
  const auto token = [&](int i, bool query) {
    const MixedRow row(args, first_row + min(i, count - 1), blockIdx.x);
    return reinterpret_cast<const float4*>(query ? row.query : row.key) + t;
  };
  const int mine = warp % 2 * 16 + g;
  float sums[kEighths][4] = {};
  float squares[2] = {};
#pragma unroll 4
  for (int at = 0; at < padded_key_dim(spec) / 4; at += 4) {
    const float4 upper = token(mine, is_query)[at];
    const float4 lower = token(mine + 8, is_query)[at];
    squares[0] += upper.x * upper.x + upper.y * upper.y + upper.z * upper.z + upper.w * upper.w;
    squares[1] += lower.x * lower.x + lower.y * lower.y + lower.z * lower.z + lower.w * lower.w;
#pragma unroll
    for (int n = 0; n < kEighths; ++n) {
      const float4 key = token(n * 8 + g, false)[at];
      mma_tf32(sums[n], {upper.x, upper.y, lower.x, lower.y}, {key.x, key.y});
      mma_tf32(sums[n], {upper.z, upper.w, lower.z, lower.w}, {key.z, key.w});
    }
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float scale = unit_scale(spec, row_sum(squares[r]), is_query);
    if (t == 0) scales[is_query][mine + 8 * r] = scale;
  }
  __syncthreads();
#pragma unroll
  for (int at = 0; at < 4 * kEighths; ++at) {
    const int i = mine + at % 4 / 2 * 8;
    const int j = at / 4 * 8 + 2 * t + at % 2;
    products[is_query][i][j] = sums[at / 4][at % 4] * scales[is_query][i] * scales[0][j];
  }
  __syncthreads();

  // Now a warp has a head, and a lane a token and that column of T and P.
  const int group = spec.heads / spec.key_heads;
  for (int member = warp; member < group; member += kWarps) {
    const int head =
        spec.tiled ? member * spec.key_heads + blockIdx.x : blockIdx.x * group + member;
    const auto terms = [&](std::size_t i) {
      return args.terms + ((first_row + i) * spec.heads + head) * kChunkTerms;
    };
    const Update update =
        lane < count ? HeadRates(args, head).update(spec, steps_of(args, first_row + lane, head))
                     : Update{0, 0};
    float so_far = update.log_decay;
#pragma unroll
    for (int offset = 1; offset < 32; offset *= 2) {
      const float before = __shfl_up_sync(kAllLanes, so_far, offset);
      if (lane >= offset) so_far += before;
    }
    const float in_all = __shfl_sync(kAllLanes, so_far, 31);
    if (lane < count) {
      *reinterpret_cast<float4*>(terms(lane) + kRecall) = {
          expf(so_far) * scales[0][lane], expf(so_far) * scales[1][lane],
          expf(in_all - so_far) * scales[0][lane], expf(in_all)};
    }

    // T is solved for without its decays, which only multiply each entry.
    float column[kChunkTokens];
#pragma unroll
    for (int i = 0; i < kChunkTokens; ++i) {
      float rest = i == lane ? 1 : 0;
      if (spec.is_delta()) {
#pragma unroll
        for (int j = 0; j < i; ++j) rest -= products[0][i][j] * column[j];
      }
      column[i] = __shfl_sync(kAllLanes, update.strength, i) * rest;
      const float since = __shfl_sync(kAllLanes, so_far, i) - so_far;
      const float decay = lane <= i ? __expf(since) : 0;
      if (i >= count) continue;
      terms(i)[lane] = to_tf32(column[i] * decay);
      terms(i)[kP + lane] = to_tf32(products[1][i][lane] * decay);
    }
  }
}

// The padding of each spreads a warp's reads over the banks.
template <int kDim>
struct SharedChunk {
  float queries[kChunkTokens][kDim + 8];
  float keys[kChunkTokens][kDim + 8];
  float terms[kChunkTokens][kChunkTerms + 4];

  // As many as fit the shared memory of every card.
  static constexpr int kCopies = kDim == 128 ? 2 : 1;

  // Tokens past `count` are zeros, and so change nothing.
  __device__ void fetch(const Recurrence& args, int first_row, int count, int head) {
    const int key_head = args.spec.key_head(head);
    const int lane = threadIdx.x % 32;
    for (int i = threadIdx.x / 32 % kWarps; i < kChunkTokens; i += kWarps) {
      const std::size_t row = first_row + min(i, count - 1);
      const MixedRow from(args, row, key_head);
#pragma unroll
      for (int at = 0; at < kDim; at += 128) {
        fetch_or_zero(&queries[i][at + 4 * lane], from.query + at + 4 * lane, i < count);
        fetch_or_zero(&keys[i][at + 4 * lane], from.key + at + 4 * lane, i < count);
      }
      const float* own = args.terms + (row * args.spec.heads + head) * kChunkTerms;
      if (4 * lane < kChunkTerms) fetch_or_zero(&terms[i][4 * lane], own + 4 * lane, i < count);
    }
    __pipeline_commit();
  }
};

// The grid is [columns of S, 16 for each warp][heads][tiles], and a run's first tile does it all.
// A warp holds everything transposed, with its columns as the rows of its products. So each result
// is the next operand as it lies, and S stays in its registers, in fp32. As many warps again do
// nothing but fetch, since each instruction of the others adds to the run's time.
template <int kDim>
__global__ void __launch_bounds__(2 * kWarps * 32, 1) walk_kernel(const Recurrence args) {
  using Shared = SharedChunk<kDim>;
  using Tokens = float[kEighths][4];
  extern __shared__ uint4 shared[];
  follow_previous();
  if (blockIdx.z >= args.batch->tile_count) return;
  const Tile tile = args.batch->tiles[blockIdx.z];
  if (tile.run == 0) return;
  const LinearAttentionSpec& spec = args.spec;
  const int head = blockIdx.y;
  const int g = threadIdx.x % 32 / 4;
  const int t = threadIdx.x % 4;
  // For number e of a lane's part n: its column of S, and its token or its row of S.
  const auto col = [&](int e) -> int {
    return (blockIdx.x * kWarps + threadIdx.x / 32) * 16 + g + e / 2 * 8;
  };
  const auto along = [&](int n, int e) { return n * 8 + 2 * t + e % 2; };
  const auto each = [&]<int kParts>(float (&parts)[kParts][4], int count, const auto& use) {
#pragma unroll
    for (int at = 0; at < 4 * kParts; ++at) {
      const int i = along(at / 4, at % 4);
      if (i < count && col(at % 4) < spec.value_dim) use(parts[at / 4][at % 4], i, col(at % 4));
    }
  };
  const auto chunk_at = [&](int done) -> Shared& {
    return reinterpret_cast<Shared*>(shared)[done / kChunkTokens % Shared::kCopies];
  };
  const auto pair_at = [&](const float& first) {
    return reinterpret_cast<const float2*>(&first)[t];
  };

  const auto meet = [] { asm volatile("barrier.sync 0;" ::: "memory"); };
  if (threadIdx.x >= kWarps * 32) {
    for (int done = 0; done < tile.run; done += kChunkTokens) {
      chunk_at(done).fetch(args, tile.row + done, tile.run - done, head);
      __pipeline_wait_prior(0);
      meet();
      if (Shared::kCopies == 1) meet();
    }
    return;
  }

  float* state = matrix_in(args, args.batch->rows[tile.row].states[args.layer], head);
  float s[kDim / 8][4] = {};
  each(s, spec.key_dim, [&](float& one, int i, int j) { one = state[i * spec.value_dim + j]; });
  const float skip = args.skip ? args.skip[head] : 0;

  for (int done = 0; done < tile.run; done += kChunkTokens) {
    const std::size_t first_row = tile.row + done;
    const float* values = MixedRow(args, first_row, 0).values + head * spec.value_dim;
    // What lies past the run or the head is a repeat, and reaches nothing that is stored.
    Tokens v;
#pragma unroll
    for (int at = 0; at < 4 * kEighths; ++at) {
      const int i = min(along(at / 4, at % 4), tile.run - done - 1);
      v[at / 4][at % 4] = values[i * mixed_width(spec) + min(col(at % 4), spec.value_dim - 1)];
    }
    meet();
    const Shared& chunk = chunk_at(done);

    Tokens recalled = {};
    Tokens y = {};
#pragma unroll
    for (int d = 0; d < kDim / 8; ++d) {
      const float a[4] = {for_tf32(s[d][0]), for_tf32(s[d][1]), for_tf32(s[d][2]),
                          for_tf32(s[d][3])};
#pragma unroll
      for (int n = 0; n < kEighths; ++n) {
        mma_tf32(y[n], a, pair_at(chunk.queries[n * 8 + g][d * 8]));
        mma_tf32(recalled[n], a, pair_at(chunk.keys[n * 8 + g][d * 8]));
      }
    }
    // to += from * a lower triangle of the terms
    const auto add_product = [&](Tokens& to, const Tokens& from, int which) {
#pragma unroll
      for (int j = 0; j < kEighths; ++j) {
        const float a[4] = {for_tf32(from[j][0]), for_tf32(from[j][1]), for_tf32(from[j][2]),
                            for_tf32(from[j][3])};
#pragma unroll
        for (int n = j; n < kEighths; ++n)
          mma_tf32(to[n], a, pair_at(chunk.terms[n * 8 + g][which + j * 8]));
      }
    };
#pragma unroll
    for (int at = 0; at < 4 * kEighths; ++at) {
      const int n = at / 4;
      const int e = at % 4;
      const float* factors = chunk.terms[along(n, e)];
      y[n][e] = y[n][e] * factors[kRead] + skip * v[n][e];
      if (spec.is_delta()) v[n][e] -= recalled[n][e] * factors[kRecall];
    }
    Tokens written = {};
    add_product(written, v, 0);
    add_product(y, written, kP);

    const float decay = chunk.terms[0][kDecay];
#pragma unroll
    for (int at = 0; at < kDim / 2; ++at) s[at / 4][at % 4] *= decay;
#pragma unroll
    for (int j = 0; j < kEighths; ++j) {
      float a[4];
#pragma unroll
      for (int e = 0; e < 4; ++e) a[e] = for_tf32(written[j][e] * chunk.terms[along(j, e)][kKeep]);
#pragma unroll
      for (int d = 0; d < kDim / 8; ++d) {
        mma_tf32(s[d], a, {chunk.keys[along(j, 0)][d * 8 + g], chunk.keys[along(j, 1)][d * 8 + g]});
      }
    }
    float* out = args.y + (first_row * spec.heads + head) * spec.value_dim;
    each(y, tile.run - done,
         [&](float one, int i, int j) { out[i * spec.heads * spec.value_dim + j] = one; });
    if (Shared::kCopies == 1) meet();
  }
  each(s, spec.key_dim, [&](float one, int i, int j) { state[i * spec.value_dim + j] = one; });
}

template <int kDim>
void start_walk(const Launch& launch, const Recurrence& args, int tiles) {
  start_large(launch, walk_kernel<kDim>,
              dim3(ceil_div(args.spec.value_dim, 16 * kWarps), args.spec.heads, tiles),
              2 * kWarps * 32, SharedChunk<kDim>::kCopies * sizeof(SharedChunk<kDim>), args);
}

}  // namespace

void recur_tiles(const Launch& launch, const Recurrence& args, int tiles) {
  start_small(launch, terms_kernel, dim3(args.spec.key_heads, tiles * kTileChunks), kWarps * 32,
              args);
  (padded_key_dim(args.spec) == 128 ? start_walk<128> : start_walk<256>)(launch, args, tiles);
}

}  // namespace pd::cuda
