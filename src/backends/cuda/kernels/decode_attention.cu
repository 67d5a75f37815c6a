// Attention for one new token. A block takes up to eight query heads of one KV head as the rows of
// a tensor-core product, so each key and value is read once, straight into registers. Its warps
// share out the context; a long one is also split over blocks. The last to finish joins a few
// of them, and a second kernel joins many.

#include "backends/cuda/kernels/attention.cuh"

namespace pd::cuda {
namespace {

constexpr int kWarps = kBlockHeads;  // one to finish each query
constexpr int kFewSplits = 8;

// How much of a head one warp takes.
__host__ __device__ constexpr int slice_of(int padded_dim) { return std::min(padded_dim, 128); }
__host__ __device__ constexpr int chunk_keys(int padded_dim) { return 2048 / slice_of(padded_dim); }
__host__ __device__ constexpr int teams_of(int padded_dim) {
  return kWarps * slice_of(padded_dim) / padded_dim;
}

// The keys and values that a warp works on at once. A sum does not care for the order of its
// terms, so each lane takes 16 adjacent bytes instead of the scattered ones that mma suggests.
template <int kDim>
struct KvChunk {
  static constexpr int kKeys = chunk_keys(kDim);
  static constexpr int kSlice = slice_of(kDim);
  uint4 keys[kKeys / 8][kSlice / 32];
  uint4 values[kKeys / 4][kSlice / 64];

  // Where in the head the warp's slice begins.
  __device__ static int first() { return threadIdx.x / 32 % (kDim / kSlice) * kSlice; }

  // Calls visit(register, is_value, key within the chunk, first number within the head).
  template <class Visit>
  __device__ void each(const Visit& visit) {
    const int g = threadIdx.x % 32 / 4;
    const int t = threadIdx.x % 4;
#pragma unroll
    for (int j = 0; j < kKeys / 8; ++j) {
#pragma unroll
      for (int s = 0; s < kSlice / 32; ++s)
        visit(keys[j][s], 0, j * 8 + g, first() + s * 32 + t * 8);
    }
#pragma unroll
    for (int j = 0; j < kKeys / 4; ++j) {
#pragma unroll
      for (int s = 0; s < kSlice / 64; ++s)
        visit(values[j][s], 1, j / 2 * 8 + 2 * t + j % 2, first() + s * 64 + g * 8);
    }
  }

  __device__ void load(const half* first_key, int stored) {
    each([&](uint4& to, int is_value, int key, int i) {
      const half* from = first_key + (is_value * kPageTokens + key) * kDim + i;
      to = key < stored ? *reinterpret_cast<const uint4*>(from) : uint4();
    });
  }

  // Asks for a later chunk as far as the cache, which takes no registers.
  __device__ static void look_ahead(const half* first_key) {
    constexpr int kLine = 64;
    const int at = threadIdx.x % 32 * kLine;
    const half* key = first_key + at / kSlice * kDim + first() + at % kSlice;
    prefetch(key);
    prefetch(key + kPageTokens * kDim);
  }

  __device__ void insert(int new_key, const half (&key_and_value)[2][kDim]) {
    each([&](uint4& to, int is_value, int key, int i) {
      if (key == new_key) to = *reinterpret_cast<const uint4*>(&key_and_value[is_value][i]);
    });
  }
};

__device__ inline unsigned word(const uint4& words, int i) {
  return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

// A warp's running softmax. Lane (g, t) works for head g.
template <int kDim>
struct Running {
  static constexpr int kSlice = slice_of(kDim);
  float largest = kNoScore;
  float total = 0;
  // For e < 2, [n][e] is number n / 8 * 64 + (2t + e) * 8 + n % 8 of the slice.
  float sums[kSlice / 8][4] = {};

  // `visible` counts from the chunk's first key.
  __device__ void add(const KvChunk<kDim>& kv, const uint4 (&query)[kSlice / 32], Range visible,
                      float scale) {
    constexpr int kTiles = KvChunk<kDim>::kKeys / 8;
    float scores[kTiles][4] = {};
    float peak = largest;
#pragma unroll
    for (int j = 0; j < kTiles; ++j) {
#pragma unroll
      for (int s = 0; s < kSlice / 32; ++s) {
        mma(scores[j], query[s].x, 0, query[s].y, 0, kv.keys[j][s].x, kv.keys[j][s].y);
        mma(scores[j], query[s].z, 0, query[s].w, 0, kv.keys[j][s].z, kv.keys[j][s].w);
      }
    }
    add_up_slices<kDim / kSlice, kWarps, 2 * kTiles>(
        [&](int i) -> float& { return scores[i / 2][i % 2]; });
#pragma unroll
    for (int j = 0; j < kTiles; ++j) {
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const int key = j * 8 + threadIdx.x % 4 * 2 + e;
        scores[j][e] = key >= visible.begin && key < visible.end ? scores[j][e] * scale : -INFINITY;
        peak = fmaxf(peak, scores[j][e]);
      }
    }
    peak = row_max(peak);
    const float shrink = exp2f(largest - peak);
    largest = peak;
    total *= shrink;
    unsigned weights[kTiles];
#pragma unroll
    for (int j = 0; j < kTiles; ++j) {
      const float low = exp2f(scores[j][0] - peak);
      const float high = exp2f(scores[j][1] - peak);
      total += low + high;
      weights[j] = pack_pair(low, high);
    }
#pragma unroll
    for (int n = 0; n < kSlice / 8; ++n) {
      float c[4] = {sums[n][0] * shrink, sums[n][1] * shrink};
      const auto column = [&](int j) {
        return __byte_perm(word(kv.values[2 * j][n / 8], n % 8 / 2),
                           word(kv.values[2 * j + 1][n / 8], n % 8 / 2), n % 2 ? 0x7632 : 0x5410);
      };
#pragma unroll
      for (int j = 0; j < kTiles; j += 2)
        mma(c, weights[j], 0, weights[j + 1], 0, column(j), column(j + 1));
      sums[n][0] = c[0];
      sums[n][1] = c[1];
    }
  }

  // A partial result is a head's kDim sums, its largest score and its total weight.
  __device__ void write(float* partial) const {
    const int t = threadIdx.x % 4;
    const int first = KvChunk<kDim>::first();
#pragma unroll
    for (int n = 0; n < kSlice / 8; n += 4) {
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        *reinterpret_cast<float4*>(partial + first + n / 8 * 64 + (2 * t + e) * 8 + n % 8) = {
            sums[n][e], sums[n + 1][e], sums[n + 2][e], sums[n + 3][e]};
      }
    }
    const float all = row_sum(total);
    if (t == 0 && first == 0) *reinterpret_cast<float2*>(partial + kDim) = {largest, all};
  }
};

// How many chunks a row attends to, and how many of `most` splits take part.
template <int kDim>
struct Context {
  int first;
  int chunks;
  int splits;

  __device__ Context(int position, int window, int most)
      : first(first_visible(position, window)),
        chunks(position / chunk_keys(kDim) - first / chunk_keys(kDim) + 1),
        splits(min(ceil_div(chunks, teams_of(kDim)), most)) {}
};

// The heads of a block.
struct BlockHeads {
  int kv_head;
  int skipped;  // of those that share it
  int first;
  int count;

  __device__ BlockHeads(const Heads& shape, int index) {
    const int blocks_per_kv_head = ceil_div(shape.group(), +kBlockHeads);
    kv_head = index / blocks_per_kv_head;
    skipped = index % blocks_per_kv_head * kBlockHeads;
    first = kv_head * shape.group() + skipped;
    count = min(shape.group() - skipped, +kBlockHeads);
  }
};

// Numbers i and i + 1 of a partial result. `part` counts the splits of all head blocks and rows.
template <int kDim>
__device__ float2* partial_at(const Attention& args, int part, int head, int i) {
  return reinterpret_cast<float2*>(args.partials + (part * kBlockHeads + head) * (kDim + 2) + i);
}

__device__ void store_result(const Attention& args, std::size_t row, int head, int i,
                             Joined joined) {
  if (i >= args.heads.dim) return;
  const float share = share_of(args, head, joined.largest, joined.total);
  const int col = head * args.heads.dim + i;
  if (args.gates_at >= 0) apply_gates(args, row, col, joined.sums.x, joined.sums.y);
  store_pair(args.out_type, args.out, row * args.heads.q_width() + col, joined.sums.x * share,
             joined.sums.y * share);
}

// The grid is [splits][head blocks][rows].
template <int kDim>
__global__ void __launch_bounds__(kWarps * 32, 1) decode_attention_kernel(const Attention args) {
  constexpr int kKeys = KvChunk<kDim>::kKeys;
  constexpr int kTeams = teams_of(kDim);
  __shared__ alignas(16) half queries[kBlockHeads][kDim + 32];
  __shared__ alignas(16) half key_and_value[2][kDim];
  __shared__ alignas(16) float of_teams[kTeams][kBlockHeads][kDim + 4];

  let_next_start();
  if (blockIdx.z >= args.batch->single_count) return;
  const Row row = args.batch->rows[blockIdx.z];
  const Heads& shape = args.heads;
  const int warp = threadIdx.x / 32;
  const int team = warp / (kWarps / kTeams);
  const int g = threadIdx.x % 32 / 4;

  const Context<kDim> context(row.position, args.window, gridDim.x);
  const int first = context.first;
  const int splits = context.splits;
  if (blockIdx.x >= splits) return;
  const auto [kv_head, skipped, first_head, heads] = BlockHeads(shape, blockIdx.y);

  // Earlier positions are fetched while the projection before this kernel is still running.
  KvChunk<kDim> kv;
  int base = (first / kKeys + blockIdx.x * kTeams + team) * kKeys;
  // Teams of several warps keep in step, so one that has no keys left goes on with none.
  const auto goes_on = [&] { return base - (kTeams == kWarps ? 0 : team * kKeys) <= row.position; };
  const auto fetch = [&] {
    if (!goes_on()) return;
    const int at = kTeams == kWarps ? base : min(base, row.position);
    kv.load(key_at(args, row, kv_head, at), row.position - base);
    if (const int next = base + splits * kTeams * kKeys; next < row.position)
      kv.look_ahead(key_at(args, row, kv_head, next));
  };
  fetch();
  const int is_value = warp % 2;
  auto* in_page = reinterpret_cast<uint4*>(key_at(args, row, kv_head, row.position) +
                                           is_value * kPageTokens * kDim);
  auto* at_hand = reinterpret_cast<uint4*>(key_and_value[is_value]);
  const int query_head = first_head + min(warp, heads - 1);
  const int own_head = shape.heads + is_value * shape.kv_heads + kv_head;
  const HeadFinisher<kDim> of_query(args, blockIdx.z, row.position, query_head);
  const HeadFinisher<kDim> of_kv(args, blockIdx.z, row.position,
                                 args.shares_kv ? query_head : own_head);
  wait_for_previous();

  const auto raw_query = of_query.read();
  const auto raw_kv = of_kv.read();
  if (warp < 2 && args.shares_kv) {
    for (int i = threadIdx.x % 32; i < kDim / 8; i += 32) at_hand[i] = __ldcg(in_page + i);
  } else if (warp < 2) {
    of_kv.write(raw_kv, key_and_value[is_value]);
  }
  of_query.write(raw_query, queries[warp]);
  __syncthreads();
  if (warp < 2 && blockIdx.x == 0 && skipped == 0 && !args.shares_kv) {
    for (int i = threadIdx.x % 32; i < kDim / 8; i += 32) in_page[i] = at_hand[i];
  }
  if (threadIdx.x == 64 && blockIdx.x == 0 && blockIdx.y == 0) clear_padding(args, blockIdx.z);

  if (goes_on()) {
    uint4 query[slice_of(kDim) / 32];
#pragma unroll
    for (int s = 0; s < slice_of(kDim) / 32; ++s) {
      query[s] =
          *reinterpret_cast<const uint4*>(&queries[g][kv.first() + s * 32 + threadIdx.x % 4 * 8]);
    }
    Running<kDim> running;
    while (goes_on()) {
      if (row.position - base < kKeys) kv.insert(row.position - base, key_and_value);
      running.add(kv, query, {first - base, row.position + 1 - base}, args.scale * kLog2E);
      base += splits * kTeams * kKeys;
      fetch();
    }
    running.write(of_teams[team][g]);
  }
  __syncthreads();

  const auto each_pair = [&](const auto& use) {
    for (int at = 2 * threadIdx.x; at < heads * kDim; at += 2 * blockDim.x)
      use(at / kDim, at % kDim);
  };
  const auto finish = [&](int head, int i, const Joined& joined) {
    store_result(args, blockIdx.z, first_head + head, i, joined);
  };
  const int group = blockIdx.z * gridDim.y + blockIdx.y;
  const auto partial = [&](int split, int head, int i) {
    return partial_at<kDim>(args, group * gridDim.x + split, head, i);
  };

  const int busy_teams = min(context.chunks - static_cast<int>(blockIdx.x) * kTeams, +kTeams);
  each_pair([&](int head, int i) {
    const Joined joined = Joined::of<kDim>(busy_teams, i, [&](int part, int at) {
      return *reinterpret_cast<const float2*>(&of_teams[part][head][at]);
    });
    if (splits == 1) return finish(head, i, joined);
    *partial(blockIdx.x, head, i) = joined.sums;
    if (i == 0) *partial(blockIdx.x, head, kDim) = {joined.largest, joined.total};
  });
  if (splits == 1 || gridDim.x > kFewSplits) return;

  __syncthreads();
  const bool last = threadIdx.x == 0 && arrives_last(args.arrivals + group, splits);
  if (!__syncthreads_or(last)) return;
  each_pair([&](int head, int i) {
    finish(head, i, Joined::of<kDim>(splits, i, [&](int part, int at) {
             return __ldcg(partial(part, head, at));
           }));
  });
}

// The grid is [runs of 64 numbers of a block's heads][head blocks][rows], and the warps share out
// the splits.
template <int kDim>
__global__ void join_splits_kernel(const Attention args, int most_splits) {
  __shared__ float2 of_warps[kWarps][2][32];
  let_next_start();
  if (blockIdx.z >= args.batch->single_count) return;
  const int splits =
      Context<kDim>(args.batch->rows[blockIdx.z].position, args.window, most_splits).splits;
  const BlockHeads heads(args.heads, blockIdx.y);
  const int head = blockIdx.x * 64 / kDim;
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int i = blockIdx.x * 64 % kDim + 2 * lane;
  wait_for_previous();
  if (splits == 1 || head >= heads.count) return;

  const int first = (blockIdx.z * gridDim.y + blockIdx.y) * most_splits + warp;
  const Joined some = Joined::of<kDim>(ceil_div(splits - warp, +kWarps), i, [&](int part, int at) {
    return *partial_at<kDim>(args, first + part * kWarps, head, at);
  });
  of_warps[warp][0][lane] = some.sums;
  of_warps[warp][1][lane] = {some.largest, some.total};
  __syncthreads();
  if (warp > 0) return;
  store_result(args, blockIdx.z, heads.first + head, i,
               Joined::of<kDim>(
                   kWarps, i, [&](int part, int at) { return of_warps[part][at == kDim][lane]; }));
}

}  // namespace

int positions_per_split(const Heads& heads) {
  return teams_of(heads.padded_dim()) * chunk_keys(heads.padded_dim());
}

void attend_singles(const Launch& launch, const Attention& args, int rows, int splits) {
  with_padded_dim(args.heads, [&](auto dim) {
    const auto kernel = decode_attention_kernel<dim()>;
    share_sms(launch, kernel);
    start(launch, kernel, dim3(splits, args.heads.head_blocks(), rows), kWarps * 32, 0, args);
    if (splits <= kFewSplits) return;
    start_small(launch, join_splits_kernel<dim()>,
                dim3(kBlockHeads * dim() / 64, args.heads.head_blocks(), rows), kWarps * 32, args,
                splits);
  });
}

}  // namespace pd::cuda
