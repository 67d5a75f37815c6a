// Attention for one new token. A block takes up to eight query heads of one KV head as the rows of
// a tensor-core product, so each key and value is read once, straight into registers. Its warps
// share out the context; a long one is also split over blocks. The last to finish joins a few
// of them, and a second kernel joins many. Guesses fill the product's other rows, up to 16.
// In q8 the codes are read instead, a chunk ahead, and become f16 in those same registers.

#include "backends/cuda/kernels/attention.cuh"

namespace pd::cuda {
namespace {

constexpr int kWarps = kBlockHeads;  // one to finish each query

// How a run's rows are dealt to blocks, and who joins a context's splits.
struct Dealing {
  int block_rows = 1;
  int blocks_per_run = 1;
  bool last_block_joins = true;
};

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

  __device__ void insert(int first_new, unsigned count, const half (&new_kv)[kRunRows][2][kDim]) {
    each([&](uint4& to, int is_value, int key, int i) {
      if (const unsigned row = key - first_new; row < count)
        to = *reinterpret_cast<const uint4*>(&new_kv[row][is_value][i]);
    });
  }
};

// What a KvChunk is made from in q8. Whole warps call its functions.
template <int kDim>
struct CodedChunk {
  using Plain = KvChunk<kDim>;
  static constexpr int kWordNumbers = 4 * q8::kBlock;  // that a word of scales serves
  static constexpr int kKeyWords = Plain::kSlice / kWordNumbers;
  static_assert(Plain::kKeys * kKeyWords == 32);

  uint2 codes[2 * Plain::kKeys * Plain::kSlice / (32 * 8)];  // for each register of the KvChunk
  unsigned scales[2];  // the keys' and the values', dealt out to the lanes to save registers

  // `kv` only says which numbers a lane takes.
  __device__ void load(Plain& kv, const CodedRows& keys, int stored) {
    const CodedRows from[2] = {keys, keys.values(kDim)};
    const int own_key = threadIdx.x % 32 / kKeyWords;
    const int word = (own_key * kDim + Plain::first()) / kWordNumbers + threadIdx.x % kKeyWords;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      scales[side] =
          own_key < stored ? reinterpret_cast<const unsigned*>(from[side].scales)[word] : 0;
    }
    int piece = 0;
    kv.each([&](uint4& /*to*/, int is_value, int key, int i) {
      const auto* eight = reinterpret_cast<const uint2*>(from[is_value].codes + key * kDim + i);
      codes[piece++] = key < stored ? *eight : uint2();
    });
  }

  __device__ void decode(Plain& kv) const {
    int piece = 0;
    kv.each([&](uint4& to, int is_value, int key, int i) {
      const unsigned block = static_cast<unsigned>(i - Plain::first()) / q8::kBlock;
      const unsigned four = __shfl_sync(kAllLanes, scales[is_value], key * kKeyWords + block / 4);
      to = decode_eight(codes[piece++], __byte_perm(four, 0, 0x4440 + block % 4));
    });
  }

  // Half of the warp asks for the keys' lines, and half for the values'.
  __device__ static void look_ahead(const CodedRows& keys) {
    constexpr int kLine = 128;
    const CodedRows from = threadIdx.x % 32 < 16 ? keys : keys.values(kDim);
    const int at = threadIdx.x % 16 * kLine;
    prefetch(from.codes + at / Plain::kSlice * kDim + Plain::first() + at % Plain::kSlice);
    if (at < Plain::kKeys * kDim / q8::kBlock) prefetch(from.scales + at);
  }
};

__device__ inline unsigned word(const uint4& words, int i) {
  return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

// A warp's running softmax. Lane (g, t) works for query g of each half of the product's rows.
template <int kDim, int kHalves>
struct Running {
  static constexpr int kSlice = slice_of(kDim);
  float largest[2] = {kNoScore, kNoScore};
  float total[2] = {};
  // For e < 2, [n][2 * half + e] is number n / 8 * 64 + (2t + e) * 8 + n % 8 of the slice.
  float sums[kSlice / 8][2 * kHalves] = {};

  // `visible` counts from the start of the sequence, and the chunk's first key is at `base`.
  __device__ void add(const KvChunk<kDim>& kv, const uint4 (&query)[2][kSlice / 32],
                      const Range (&visible)[kHalves], int base, float scale) {
    constexpr int kTiles = KvChunk<kDim>::kKeys / 8;
    float scores[kTiles][4] = {};
#pragma unroll
    for (int j = 0; j < kTiles; ++j) {
#pragma unroll
      for (int s = 0; s < kSlice / 32; ++s) {
        const uint4 upper = query[0][s];
        const uint4 lower = query[1][s];
        mma(scores[j], upper.x, lower.x, upper.y, lower.y, kv.keys[j][s].x, kv.keys[j][s].y);
        mma(scores[j], upper.z, lower.z, upper.w, lower.w, kv.keys[j][s].z, kv.keys[j][s].w);
      }
    }
    add_up_slices<kDim / kSlice, kWarps, 2 * kHalves * kTiles>(
        [&](int i) -> float& { return scores[i / (2 * kHalves)][i % (2 * kHalves)]; });
    float shrink[kHalves];
    unsigned weights[2][kTiles] = {};
#pragma unroll
    for (int h = 0; h < kHalves; ++h) {
      float peak = largest[h];
#pragma unroll
      for (int at = 0; at < 2 * kTiles; ++at) {
        const int key = base + at / 2 * 8 + threadIdx.x % 4 * 2 + at % 2;
        float& score = scores[at / 2][2 * h + at % 2];
        score = key >= visible[h].begin && key < visible[h].end ? score * scale : -INFINITY;
        peak = fmaxf(peak, score);
      }
      peak = row_max(peak);
      shrink[h] = exp2f(largest[h] - peak);
      largest[h] = peak;
      total[h] *= shrink[h];
#pragma unroll
      for (int j = 0; j < kTiles; ++j) {
        const float low = exp2f(scores[j][2 * h] - peak);
        const float high = exp2f(scores[j][2 * h + 1] - peak);
        total[h] += low + high;
        weights[h][j] = pack_pair(low, high);
      }
    }
#pragma unroll
    for (int n = 0; n < kSlice / 8; ++n) {
      float c[4] = {};
#pragma unroll
      for (int e = 0; e < 2 * kHalves; ++e) c[e] = sums[n][e] * shrink[e / 2];
      const auto column = [&](int j) {
        return __byte_perm(word(kv.values[2 * j][n / 8], n % 8 / 2),
                           word(kv.values[2 * j + 1][n / 8], n % 8 / 2), n % 2 ? 0x7632 : 0x5410);
      };
#pragma unroll
      for (int j = 0; j < kTiles; j += 2) {
        mma(c, weights[0][j], weights[1][j], weights[0][j + 1], weights[1][j + 1], column(j),
            column(j + 1));
      }
#pragma unroll
      for (int e = 0; e < 2 * kHalves; ++e) sums[n][e] = c[e];
    }
  }

  // A partial result is a head's kDim sums, its largest score and its total weight.
  __device__ void write(int h, float* partial) const {
    const int t = threadIdx.x % 4;
    const int first = KvChunk<kDim>::first();
#pragma unroll
    for (int n = 0; n < kSlice / 8; n += 4) {
#pragma unroll
      for (int e = 2 * h; e < 2 * h + 2; ++e) {
        *reinterpret_cast<float4*>(partial + first + n / 8 * 64 + (2 * t + e % 2) * 8 + n % 8) = {
            sums[n][e], sums[n + 1][e], sums[n + 2][e], sums[n + 3][e]};
      }
    }
    const float all = row_sum(total[h]);
    if (t == 0 && first == 0) *reinterpret_cast<float2*>(partial + kDim) = {largest[h], all};
  }
};

// The heads and the rows of a block. Its queries go through the heads of one row after another.
template <bool kInRuns>
struct Queries {
  int kv_head;
  int skipped;  // of the heads that share it
  int heads;
  int first_row = blockIdx.z;
  int rows = 0;    // none if the grid is larger than the batch
  int before = 0;  // rows of their run

  __device__ Queries(const Attention& args, const Dealing dealing) {
    const Heads& shape = args.heads;
    const int blocks_per_kv_head = ceil_div(shape.group(), +kBlockHeads);
    kv_head = blockIdx.y / blocks_per_kv_head;
    skipped = blockIdx.y % blocks_per_kv_head * kBlockHeads;
    heads = min(shape.group() - skipped, +kBlockHeads);
    if (!kInRuns) {
      rows = blockIdx.z < args.batch->single_count;
    } else if (blockIdx.z / dealing.blocks_per_run < args.batch->run_count) {
      // A lone run is known without a further trip to memory.
      const Tile run = args.batch->run_count == 1
                           ? Tile{0, args.batch->single_count}
                           : args.batch->runs[blockIdx.z / dealing.blocks_per_run];
      before = blockIdx.z % dealing.blocks_per_run * dealing.block_rows;
      first_row = run.row + before;
      rows = max(min(run.count - before, dealing.block_rows), 0);
    }
  }

  __device__ int count() const { return kInRuns ? rows * heads : heads; }
  __device__ int row_of(int query) const { return kInRuns ? quotient(query, heads) : 0; }
  __device__ int head_of(const Heads& shape, int query) const {
    return kv_head * shape.group() + skipped + query - row_of(query) * heads;
  }

  __device__ void store(const Attention& args, int query, int i, Joined joined) const {
    if (i >= args.heads.dim) return;
    const std::size_t row = first_row + row_of(query);
    const int head = head_of(args.heads, query);
    const float share = share_of(args, head, joined.largest, joined.total);
    const int col = head * args.heads.dim + i;
    if (args.gates_at >= 0) apply_gates(args, row, col, joined.sums.x, joined.sums.y);
    store_pair(args.out_type, args.out, row * args.heads.q_width() + col, joined.sums.x * share,
               joined.sums.y * share);
  }
};

// How many chunks some rows attend to, and how many of `most` splits take part.
template <int kDim>
struct Context {
  int first;
  int last;
  int chunks;
  int splits;

  __device__ Context(int position, int rows, int window, int most)
      : first(first_visible(position, window)),
        last(position + rows - 1),
        chunks(last / chunk_keys(kDim) - first / chunk_keys(kDim) + 1),
        splits(min(ceil_div(chunks, teams_of(kDim)), most)) {}
};

// Numbers i and i + 1 of a partial result. `part` counts the splits of all head blocks and rows.
template <int kDim>
__device__ float2* partial_at(const Attention& args, int part, int query, int i) {
  return reinterpret_cast<float2*>(args.partials + (part * 2 * kBlockHeads + query) * (kDim + 2) +
                                   i);
}

// The grid is [splits][head blocks][rows, or the blocks of each run].
template <int kDim, bool kInRuns, bool kCoded>
__global__ void __launch_bounds__(kWarps * 32, 1)
    decode_attention_kernel(const Attention args, const Dealing dealing) {
  constexpr int kHalves = kInRuns ? 2 : 1;
  constexpr int kKeys = KvChunk<kDim>::kKeys;
  constexpr int kTeams = teams_of(kDim);
  __shared__ alignas(16) union {
    struct {
      half queries[kHalves * kBlockHeads][kDim + 32];
      half new_kv[kRunRows][2][kDim];
    } in;
    float of_teams[kTeams][kBlockHeads][kDim + 4];
  } shared;

  let_next_start();
  const Queries<kInRuns> mine(args, dealing);
  if (mine.rows == 0) return;
  const Row row = args.batch->rows[mine.first_row];
  const Heads& shape = args.heads;
  const int warp = threadIdx.x / 32;
  const int team = warp / (kWarps / kTeams);
  const int g = threadIdx.x % 32 / 4;

  const Context<kDim> context(row.position, kInRuns ? mine.rows : 1, args.window, gridDim.x);
  const int splits = context.splits;
  if (blockIdx.x >= splits) return;
  // The block makes the KV of these positions itself, since other blocks may not have yet.
  const Range fresh = {row.position - mine.before, context.last + 1};

  // Earlier positions are fetched while the projection before this kernel is still running.
  KvChunk<kDim> kv;
  [[maybe_unused]] CodedChunk<kDim> coded;
  int base = (context.first / kKeys + blockIdx.x * kTeams + team) * kKeys;
  // Teams of several warps keep in step, so one that has no keys left goes on with none.
  const auto goes_on = [&] { return base - (kTeams == kWarps ? 0 : team * kKeys) <= context.last; };
  const auto fetch = [&] {
    if (!goes_on()) return;
    const int at = kTeams == kWarps ? base : min(base, context.last);
    const int next = base + splits * kTeams * kKeys;
    if constexpr (kCoded) {
      coded.load(kv, coded_key_at<kDim>(args, row, mine.kv_head, at), fresh.begin - base);
      if (next < fresh.begin) coded.look_ahead(coded_key_at<kDim>(args, row, mine.kv_head, next));
    } else {
      kv.load(key_at(args, row, mine.kv_head, at), fresh.begin - base);
      if (next < fresh.begin) kv.look_ahead(key_at(args, row, mine.kv_head, next));
    }
  };
  fetch();

  // In each half, a warp finishes one query, and one new key or value.
  const int is_value = warp % 2;
  const auto new_row = [&](int h) { return (h * kWarps + warp) / 2; };
  HeadFinisher<kDim> of_query[kHalves];
  HeadFinisher<kDim> of_kv[kHalves];
  [[maybe_unused]] uint4* in_page[kHalves];
  [[maybe_unused]] CodedRows coded_in_page[kHalves];
  Range visible[kHalves];
#pragma unroll
  for (int h = 0; h < kHalves; ++h) {
    const int query = min(h * kWarps + warp, mine.count() - 1);
    const int head = mine.head_of(shape, query);
    of_query[h] = HeadFinisher<kDim>(args, mine.first_row + mine.row_of(query),
                                     row.position + mine.row_of(query), head);
    const int position = min(fresh.begin + new_row(h), context.last);
    of_kv[h] = HeadFinisher<kDim>(
        args, mine.first_row + position - row.position, position,
        args.shares_kv ? head : shape.heads + is_value * shape.kv_heads + mine.kv_head);
    if constexpr (kCoded) {
      const CodedRows key = coded_key_at<kDim>(args, row, mine.kv_head, position);
      coded_in_page[h] = is_value ? key.values(kDim) : key;
    } else {
      in_page[h] = reinterpret_cast<uint4*>(key_at(args, row, mine.kv_head, position) +
                                            is_value * kPageTokens * kDim);
    }
    const int own = row.position + mine.row_of(min(h * kBlockHeads + g, mine.count() - 1));
    visible[h] = {first_visible(own, args.window), own + 1};
  }
  if constexpr (kCoded) {
    if (goes_on()) coded.decode(kv);
  }
  wait_for_previous();

  typename HeadFinisher<kDim>::Raw raw_query[kHalves];
  typename HeadFinisher<kDim>::Raw raw_kv[kHalves];
#pragma unroll
  for (int h = 0; h < kHalves; ++h) {
    raw_query[h] = of_query[h].read();
    raw_kv[h] = of_kv[h].read();
  }
  const auto at_hand = [&](int h) {
    return reinterpret_cast<uint4*>(shared.in.new_kv[new_row(h)][is_value]);
  };
  const auto stores = [&](int h) {
    return new_row(h) >= mine.before && new_row(h) < fresh.size() && blockIdx.x == 0 &&
           mine.skipped == 0 && !args.shares_kv;
  };
#pragma unroll
  for (int h = 0; h < kHalves; ++h) {
    if (new_row(h) < fresh.size() && args.shares_kv) {
      for (int i = threadIdx.x % 32; i < kDim / 8; i += 32) {
        if constexpr (kCoded) {
          const auto [codes, scales] = coded_in_page[h];
          at_hand(h)[i] = decode_eight(__ldcg(reinterpret_cast<const uint2*>(codes) + i),
                                       __ldcg(scales + i * 8 / q8::kBlock));
        } else {
          at_hand(h)[i] = __ldcg(in_page[h] + i);
        }
      }
    } else if (new_row(h) < fresh.size()) {
      half* head = shared.in.new_kv[new_row(h)][is_value];
      of_kv[h].write(raw_kv[h], head);
      if constexpr (kCoded) code_head<kDim>(head, coded_in_page[h], stores(h));
    }
    of_query[h].write(raw_query[h], shared.in.queries[h * kWarps + warp]);
  }
  __syncthreads();
  if constexpr (!kCoded) {
#pragma unroll
    for (int h = 0; h < kHalves; ++h) {
      if (!stores(h)) continue;
      for (int i = threadIdx.x % 32; i < kDim / 8; i += 32) in_page[h][i] = at_hand(h)[i];
    }
  }
  if (const unsigned i = threadIdx.x - 64; i < mine.rows && blockIdx.x == 0 && blockIdx.y == 0)
    clear_padding(args, mine.first_row + i);

  const bool is_busy = goes_on();
  Running<kDim, kHalves> running;
  if (is_busy) {
    uint4 query[2][slice_of(kDim) / 32] = {};
#pragma unroll
    for (int at = 0; at < kHalves * slice_of(kDim) / 32; ++at) {
      query[at % kHalves][at / kHalves] = *reinterpret_cast<const uint4*>(
          &shared.in.queries[at % kHalves * kBlockHeads + g]
                            [kv.first() + at / kHalves * 32 + threadIdx.x % 4 * 8]);
    }
    while (goes_on()) {
      if (fresh.begin - base < kKeys) kv.insert(fresh.begin - base, fresh.size(), shared.in.new_kv);
      const int now = base;
      base += splits * kTeams * kKeys;
      if constexpr (kCoded) fetch();
      running.add(kv, query, visible, now, args.scale * kLog2E);
      if constexpr (kCoded) {
        if (goes_on()) coded.decode(kv);
      } else {
        fetch();
      }
    }
  }

  const auto each_pair = [&](int queries, const auto& use) {
    for (int at = 2 * threadIdx.x; at < queries * kDim; at += 2 * blockDim.x)
      use(at / kDim, at % kDim);
  };
  const int group = blockIdx.z * gridDim.y + blockIdx.y;
  const auto partial = [&](int split, int query, int i) {
    return partial_at<kDim>(args, group * gridDim.x + split, query, i);
  };

  const int busy_teams = min(context.chunks - static_cast<int>(blockIdx.x) * kTeams, +kTeams);
#pragma unroll
  for (int h = 0; h < kHalves; ++h) {
    if (h > 0 && mine.count() <= kBlockHeads) break;
    __syncthreads();
    if (is_busy) running.write(h, shared.of_teams[team][g]);
    __syncthreads();
    each_pair(min(mine.count() - h * kBlockHeads, +kBlockHeads), [&](int within, int i) {
      const Joined joined = Joined::of<kDim>(busy_teams, i, [&](int part, int at) {
        return *reinterpret_cast<const float2*>(&shared.of_teams[part][within][at]);
      });
      const int query = h * kBlockHeads + within;
      if (splits == 1) return mine.store(args, query, i, joined);
      *partial(blockIdx.x, query, i) = joined.sums;
      if (i == 0) *partial(blockIdx.x, query, kDim) = {joined.largest, joined.total};
    });
  }
  if (splits == 1 || !dealing.last_block_joins) return;

  __syncthreads();
  const bool last = threadIdx.x == 0 && arrives_last(args.arrivals + group, splits);
  if (!__syncthreads_or(last)) return;
  each_pair(mine.count(), [&](int query, int i) {
    mine.store(args, query, i, Joined::of<kDim>(splits, i, [&](int part, int at) {
                 return __ldcg(partial(part, query, at));
               }));
  });
}

// The grid is [64 numbers of a block's queries] and then as above. The warps share out the splits.
template <int kDim, bool kInRuns>
__global__ void join_splits_kernel(const Attention args, const Dealing dealing, int most_splits) {
  __shared__ float2 of_warps[kWarps][2][32];
  let_next_start();
  const Queries<kInRuns> mine(args, dealing);
  if (mine.rows == 0) return;
  const int splits =
      Context<kDim>(args.batch->rows[mine.first_row].position, mine.rows, args.window, most_splits)
          .splits;
  const int query = blockIdx.x * 64 / kDim;
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int i = blockIdx.x * 64 % kDim + 2 * lane;
  wait_for_previous();
  if (splits == 1 || query >= mine.count()) return;

  const int first = (blockIdx.z * gridDim.y + blockIdx.y) * most_splits + warp;
  const Joined some = Joined::of<kDim>(ceil_div(splits - warp, +kWarps), i, [&](int part, int at) {
    return *partial_at<kDim>(args, first + part * kWarps, query, at);
  });
  of_warps[warp][0][lane] = some.sums;
  of_warps[warp][1][lane] = {some.largest, some.total};
  __syncthreads();
  if (warp > 0) return;
  mine.store(args, query, i, Joined::of<kDim>(kWarps, i, [&](int part, int at) {
               return of_warps[part][at == kDim][lane];
             }));
}

// Spare SMs take some of a run's rows, since a block is quicker with fewer queries.
Dealing deal(const Gpu& gpu, const Heads& heads, Runs runs, int splits) {
  constexpr int kFewSplits = 8;
  const auto blocks = [&](int rows) {
    return splits * heads.head_blocks() * runs.count * ceil_div(runs.longest, rows);
  };
  int rows = 1;
  while (rows < std::min(heads.block_rows(), runs.longest) && blocks(rows) > gpu.multiprocessors)
    ++rows;
  const bool is_few = rows * std::min(heads.group(), kBlockHeads) <= kBlockHeads;
  return {rows, ceil_div(runs.longest, rows), splits <= (is_few ? kFewSplits : 1)};
}

template <int kDim, bool kInRuns>
void attend(const Launch& launch, const Attention& args, Runs runs, int splits) {
  const auto kernel = args.heads.coded ? decode_attention_kernel<kDim, kInRuns, true>
                                       : decode_attention_kernel<kDim, kInRuns, false>;
  const Dealing dealing = deal(launch.gpu, args.heads, runs, splits);
  dim3 grid(splits, args.heads.head_blocks(), runs.count * dealing.blocks_per_run);
  share_sms(launch, kernel);
  start(launch, kernel, grid, kWarps * 32, 0, args, dealing);
  if (dealing.last_block_joins) return;
  grid.x = (kInRuns ? 2 : 1) * kBlockHeads * kDim / 64;
  start_small(launch, join_splits_kernel<kDim, kInRuns>, grid, kWarps * 32, args, dealing, splits);
}

}  // namespace

int positions_per_split(const Heads& heads) {
  return teams_of(heads.padded_dim()) * chunk_keys(heads.padded_dim());
}

void attend_singles(const Launch& launch, const Attention& args, Runs runs, int splits) {
  with_padded_dim(args.heads, [&](auto dim) {
    (runs.longest > 1 ? attend<dim(), true> : attend<dim(), false>)(launch, args, runs, splits);
  });
}

}  // namespace pd::cuda
