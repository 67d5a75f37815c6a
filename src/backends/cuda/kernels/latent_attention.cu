// Attention over one row for each position, which is both the key and the value of every head. So a
// block's queries are any 32 visits of one sequence, and the same kernel serves a token and a tile.

#include <cuda_pipeline_primitives.h>

#include "backends/cuda/kernels/latent.h"
#include "backends/cuda/kernels/query_tile.cuh"

namespace pd::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kSlices = kThreads / 32 / (kLatentBlockVisits / 16);
constexpr int kKeys = 32;
constexpr int kPartial = kMaxLatentRow + 2;  // the sums, the largest score and the total weight
using Queries = QueryTile<kMaxLatentRow, kSlices, kThreads / 32, kKeys>;
using Coded = CodedRun<kKeys, kMaxLatentRow, kThreads>;  // takes the place of the second Keys
static_assert(sizeof(Coded) <= sizeof(Queries::Keys));

__device__ half* latent_at(const LatentAttention& args, const Row& row, int position) {
  return page_part(args.place, row, position) + position % kPageTokens * latent_pitch(args.spec);
}

__device__ CodedRows coded_latent_at(const LatentAttention& args, const Row& row, int position) {
  return CodedRows::at(page_part(args.place, row, position), 0,
                       coded_pitch(latent_pitch(args.spec)), position);
}

// The whole block stores a row in q8. `number(i)` gives it in f16, and zeros beyond its end.
template <class Number>
__device__ void store_coded(const CodedRows& row, int pitch, const Number& number) {
  for (int first = 0; first < pitch; first += 2 * kThreads) {
    const int i = first + 2 * threadIdx.x;
    const CodedPair pair = CodedPair::of(__halves2half2(number(i), number(i + 1)));
    if (i < pitch) pair.store(row, i);
  }
}

// Number i of a row's raw rotary part, after RoPE.
__device__ float turned(const LatentAttention& args, int row, const float* raw, int i) {
  const int pairs = args.spec.rope_dim / 2;
  const int pair = i < pairs ? i : i - pairs;
  const auto [cos, sin] = args.angles[row * args.all_pairs + pair];
  return i < pairs ? raw[i] * cos - raw[i + pairs] * sin : raw[i] * cos + raw[pair] * sin;
}

// The grid is [rows].
__global__ void store_latents_kernel(const LatentAttention args, Choice* choices) {
  follow_previous();
  const LatentAttentionSpec& spec = args.spec;
  const int index = blockIdx.x;
  if (index >= args.batch->row_count) return;
  for (int head = threadIdx.x; head < spec.heads; head += kThreads)
    choices[index * spec.heads + head] = {head, 1};

  const float* raw = args.kv + std::size_t{1} * index * latent_pitch(spec);
  float squares = 0;
  for (int i = threadIdx.x; i < spec.latent; i += kThreads) squares += raw[i] * raw[i];
  const float scale = rsqrtf(block_sum(squares) / spec.latent + args.eps);
  const Row row = args.batch->rows[index];
  const auto number = [&](int i) {
    const int rotary = i - spec.latent;
    return to_checked_half(rotary < 0               ? raw[i] * scale * args.latent_norm[i]
                           : rotary < spec.rope_dim ? turned(args, index, raw + spec.latent, rotary)
                                                    : 0);
  };
  if (args.coded)
    return store_coded(coded_latent_at(args, row, row.position), coded_pitch(latent_pitch(spec)),
                       number);
  half* out = latent_at(args, row, row.position);
  for (int i = threadIdx.x; i < latent_pitch(spec); i += kThreads) out[i] = number(i);
}

// The grid is [blocks of visits][singles or tiles][splits]. Splits take turns with the context.
template <bool kSingles, bool kCoded>
__global__ void __launch_bounds__(kThreads) latent_attention_kernel(const LatentAttention args) {
  extern __shared__ uint4 shared[];
  auto* runs = reinterpret_cast<Queries::Keys*>(shared);
  follow_previous();
  const Batch& batch = *args.batch;
  if (blockIdx.y >= (kSingles ? batch.single_count : batch.tile_count)) return;
  const LatentAttentionSpec& spec = args.spec;
  const Tile tile = kSingles ? Tile{static_cast<int>(blockIdx.y), 1} : batch.tiles[blockIdx.y];
  const int visits = tile.count * spec.heads;
  const int first_visit = blockIdx.x * kLatentBlockVisits;
  if (first_visit >= visits) return;
  const Row row = batch.rows[tile.row];
  const int pitch = kCoded ? coded_pitch(latent_pitch(spec)) : latent_pitch(spec);
  const int width = round_up(spec.latent, +kPad);
  const int end =
      row.position + (min(first_visit + kLatentBlockVisits, visits) - 1) / spec.heads + 1;
  const auto visit_of = [&](int r) { return min(first_visit + Queries::index(r), visits - 1); };
  const int tokens[2] = {visit_of(0) / spec.heads, visit_of(1) / spec.heads};

  [[maybe_unused]] auto* coded = reinterpret_cast<Coded*>(runs + 1);
  const auto fetch = [&]([[maybe_unused]] Queries::Keys& to, int base) {
    if (base >= end) return;
    if constexpr (kCoded) {
      coded->fetch(coded_latent_at(args, row, base), pitch);
    } else {
      const half* from = latent_at(args, row, base);
      for (int at = threadIdx.x * kPad; at < kKeys * kMaxLatentRow; at += kThreads * kPad) {
        const int key = at / kMaxLatentRow;
        const int i = at % kMaxLatentRow;
        fetch_or_zero(&to[key][i], from + key * pitch + min(i, pitch - kPad),
                      base + key < end && i < pitch);
      }
    }
    __pipeline_commit();
  };
  int base = blockIdx.z * kKeys;
  fetch(runs[0], base);

  Queries queries;
  queries.load([&](int r, int i) {
    const int index = tile.row + tokens[r];
    const int head = visit_of(r) - tokens[r] * spec.heads;
    const float* absorbed = args.absorbed + (std::size_t{1} * index * spec.heads + head) * width;
    const float* raw = args.q + std::size_t{1} * index * args.q_width +
                       spec.heads * spec.plain_dim + head * spec.rope_dim;
    const int rotary = i - spec.latent;
    if (rotary < 0) return pack_pair(absorbed[i], absorbed[i + 1]);
    if (rotary >= spec.rope_dim) return 0U;
    return pack_pair(turned(args, index, raw, rotary), turned(args, index, raw, rotary + 1));
  });
  for (int turn = 0; base < end; base += gridDim.z * kKeys, turn ^= 1) {
    __pipeline_wait_prior(0);
    __syncthreads();
    Queries::Keys& run = runs[kCoded ? 0 : turn];
    if constexpr (kCoded) {
      coded->decode(run, pitch, end - base);
      __syncthreads();
    }
    fetch(runs[turn ^ 1], base + gridDim.z * kKeys);
    queries.add(run, run, spec.score_scale * kLog2E, base + kKeys > row.position + 1,
                [&](int r, int key) { return base + key <= row.position + tokens[r]; });
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float total = row_sum(queries.total[r]);
    if (first_visit + Queries::index(r) >= visits) continue;
    if (kSingles) {
      float* partial =
          args.partials +
          ((blockIdx.y * gridDim.z + blockIdx.z) * spec.heads + visit_of(r)) * kPartial;
      queries.each_pair(r, Queries::slice(), spec.latent,
                        [&](int i, float low, float high) { store_pair(partial + i, low, high); });
      if (Queries::slice() == 0 && threadIdx.x % 4 == 0)
        store_pair(partial + kMaxLatentRow, queries.largest[r], total);
    } else {
      const std::size_t at = (std::size_t{1} * tile.row * spec.heads + visit_of(r)) * width;
      const float share = 1 / total;
      queries.each_pair(r, Queries::slice(), width, [&](int i, float low, float high) {
        const float kept = i < spec.latent ? share : 0;
        store_pair(args.out_type, args.out, at + i, low * kept, high * kept);
      });
    }
  }
}

// The grid is [heads][singles].
__global__ void join_splits_kernel(const LatentAttention args, int splits) {
  follow_previous();
  if (blockIdx.y >= args.batch->single_count) return;
  const LatentAttentionSpec& spec = args.spec;
  const int width = round_up(spec.latent, +kPad);
  const float* first = args.partials + (blockIdx.y * splits * spec.heads + blockIdx.x) * kPartial;
  for (int i = 2 * threadIdx.x; i < width; i += 2 * kThreads) {
    const Joined joined =
        Joined::of<kMaxLatentRow>(splits, min(i, spec.latent - 2), [&](int split, int at) {
          return *reinterpret_cast<const float2*>(first + split * spec.heads * kPartial + at);
        });
    const float share = i < spec.latent ? 1 / joined.total : 0;
    store_pair(args.out_type, args.out,
               (std::size_t{blockIdx.y} * spec.heads + blockIdx.x) * width + i,
               joined.sums.x * share, joined.sums.y * share);
  }
}

// The grid is [rows][columns of the result].
template <class T>
__global__ void move_heads_kernel(const MoveHeads args) {
  follow_previous();
  const std::size_t row = blockIdx.x;
  const int col = blockIdx.y * kThreads + threadIdx.x;
  if (col >= args.to_layout.row_pitch) return;
  const int head = col / args.to_layout.head_pitch;
  const int i = col % args.to_layout.head_pitch;
  const float* from = args.from + row * args.from_layout.row_pitch;
  static_cast<T*>(args.to)[row * args.to_layout.row_pitch + col] =
      head < args.heads && i < args.dim ? from[head * args.from_layout.head_pitch + i] : 0.0F;
}

// The grid is [tokens]. A slab has the first half of every row, and then the second.
__global__ void copy_latents_kernel(const KvCopy args) {
  const int size = args.heads.dim;
  const int pitch = round_up(size, +kPad);
  const int position = args.tokens.begin + blockIdx.x;
  half* part = reinterpret_cast<half*>(
                   args.pages[position / kPageTokens - args.tokens.begin / kPageTokens]) +
               args.kv_offset;
  const auto slot = [&](int i) {
    return reinterpret_cast<half*>(args.slab) +
           (std::size_t{i >= size / 2} * args.tokens.size() + blockIdx.x) * (size / 2) +
           i % (size / 2);
  };
  const auto imported = [&](int i) {
    return to_checked_half(i < size ? static_cast<float>(*slot(i)) : 0);
  };
  if (args.heads.coded) {
    const CodedRows row = CodedRows::at(part, 0, coded_pitch(size), position);
    if (args.into_pages) return store_coded(row, coded_pitch(size), imported);
    for (int i = threadIdx.x; i < size; i += kThreads) {
      const half2 pair = CodedPair::load(row, i - i % 2).decoded();
      *slot(i) = i % 2 ? __high2half(pair) : __low2half(pair);
    }
    return;
  }
  half* row = part + position % kPageTokens * pitch;
  for (int i = threadIdx.x; i < pitch; i += kThreads) {
    if (args.into_pages) {
      row[i] = imported(i);
    } else if (i < size) {
      *slot(i) = row[i];
    }
  }
}

template <bool kSingles>
void start_attention(const Launch& launch, const LatentAttention& args, int count, int splits) {
  const int visits = args.spec.heads * (kSingles ? 1 : kTileTokens);
  start_large(launch,
              args.coded ? latent_attention_kernel<kSingles, true>
                         : latent_attention_kernel<kSingles, false>,
              dim3(ceil_div(visits, kLatentBlockVisits), count, splits), kThreads,
              2 * sizeof(Queries::Keys), args);
}

}  // namespace

void store_latents(const Launch& launch, const LatentAttention& args, Choice* choices, int rows) {
  start_small(launch, store_latents_kernel, rows, kThreads, args, choices);
}

void attend_latent_singles(const Launch& launch, const LatentAttention& args, int rows,
                           int splits) {
  start_attention<true>(launch, args, rows, splits);
  start_small(launch, join_splits_kernel, dim3(args.spec.heads, rows), kThreads, args, splits);
}

void attend_latent_tiles(const Launch& launch, const LatentAttention& args, int tiles) {
  start_attention<false>(launch, args, tiles, 1);
}

void move_heads(const Launch& launch, const MoveHeads& args, int rows) {
  with_type(args.to_type, [&]<class T>(T) {
    start_small(launch, move_heads_kernel<T>,
                dim3(rows, ceil_div(args.to_layout.row_pitch, kThreads)), kThreads, args);
  });
}

void copy_latents(const Launch& launch, const KvCopy& copy) {
  start(launch, copy_latents_kernel, copy.tokens.size(), kThreads, 0, copy);
}

}  // namespace pd::cuda
