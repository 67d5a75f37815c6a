// Attention for runs of tokens on sm_90a. A block takes a tile's queries for two heads that share
// their KV, a warpgroup for each, through the context a page at a time. A third warpgroup fetches
// the pages. While one of the two works on its softmax, the other has the tensor cores.

#include "backends/cuda/kernels/pipeline.cuh"
#include "backends/cuda/kernels/softmax.cuh"
#include "backends/cuda/kernels/warpgroup.cuh"

namespace pd::cuda {
namespace {

constexpr int kHeads = 2;
constexpr int kLineNumbers = kLineBytes / sizeof(half);
constexpr int kPanelBytes = kPageTokens * kLineBytes;
static_assert(kTileTokens == kPageTokens);

// A matrix here is a page's keys, its values, or a head's queries: a panel of 64 lines for each 64
// numbers of a head. Keys and values take turns in one ring.
template <int kDim>
struct Matrices {
  static constexpr int kBytes = kDim / kLineNumbers * kPanelBytes;
  static constexpr int kSlots = kDim == 256 ? 5 : 8;
  // Shared memory cannot feed both operands at full speed, but registers hold no wider queries.
  static constexpr bool kSharedQueries = kDim == 256;
  static constexpr int kAllBytes = (kSlots + (kSharedQueries ? kHeads : 0)) * kBytes;

  __device__ static std::byte* at(int slot) { return aligned_shared() + slot * kBytes; }

  // By a warpgroup. Lines from `count` on become zeros: a stray NaN would survive a weight of 0.
  __device__ static void fetch(int slot, const half* from, int pitch, int count) {
    constexpr int kAtOnce = kWarpgroupThreads / 8;
    const int first = threadIdx.x / 8 % kAtOnce;
    std::byte* to = at(slot) + swizzled(first, threadIdx.x % 8);
#pragma unroll
    for (int line = 0; line < kPageTokens; line += kAtOnce) {
      const bool real = first + line < count;
      const half* mine = from + (real ? (first + line) * pitch : 0) + threadIdx.x % 8 * 8;
#pragma unroll
      for (int panel = 0; panel < kDim / kLineNumbers; ++panel) {
        fetch_or_zero(to + panel * kPanelBytes + line * kLineBytes, mine + panel * kLineNumbers,
                      real);
      }
    }
  }
};

template <int kDim>
__device__ void attend(const Attention& args, const Tile& tile, const TileView& view, int head,
                       Ring<Matrices<kDim>::kSlots>& ring) {
  using Shared = Matrices<kDim>;
  constexpr int kSteps = kDim / 16;
  const int warpgroup = threadIdx.x / kWarpgroupThreads;
  const auto index = [&](int r) -> int {
    return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * r;
  };
  const int pitch = args.heads.heads * kDim;
  const half* own =
      static_cast<const half*>(args.queries) + std::size_t{1} * tile.row * pitch + head * kDim;
  unsigned queries[kSteps][4];
  if constexpr (Shared::kSharedQueries) {
    Shared::fetch(Shared::kSlots + warpgroup, own, pitch, tile.count);
    finish_fetches();
    fence_for_async();
    asm volatile("barrier.sync %0, %1;" ::"r"(1 + warpgroup), "n"(kWarpgroupThreads) : "memory");
  } else {
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const half* query = own + min(index(i % 2), tile.count - 1) * pitch;
      queries[i / 4][i % 4] = reinterpret_cast<const unsigned*>(query)[i / 2 * 4 + threadIdx.x % 4];
    }
  }

  Cursor at;
  const auto next_slot = [&] {
    ring.wait_for_data(at);
    const int slot = at.slot;
    at.advance(Shared::kSlots);
    return slot;
  };
  float scores[kPageTokens / 8][4] = {};
  const auto score = [&](int slot) {
    const std::uint64_t keys = describe_matrix(Shared::at(slot));
    const std::uint64_t shared = describe_matrix(Shared::at(Shared::kSlots + warpgroup));
    const auto step = [&]<bool kAdds>(int s) {
      const int further = s / 4 * kPanelBytes / 16 + s % 4 * 2;
      if constexpr (Shared::kSharedQueries) {
        warpgroup_mma<kAdds>(scores, shared + further, keys + further);
      } else {
        warpgroup_mma<half, kPageTokens, kAdds>(scores, queries[s], keys + further);
      }
    };
    step.template operator()<false>(0);
#pragma unroll
    for (int s = 1; s < kSteps; ++s) step.template operator()<true>(s);
  };
  RunningSoftmax<kDim> softmax;
  unsigned weights[kPageTokens / 16][4];
  const auto add_values = [&](int slot) {
    constexpr int kWide = std::min(kDim, 128);
    const std::uint64_t values = describe_matrix(Shared::at(slot));
#pragma unroll
    for (int i = 0; i < kDim / kWide * 4; ++i) {
      const int further = i / 4 * (kWide / kLineNumbers) * kPanelBytes + i % 4 * 16 * kLineBytes;
      warpgroup_mma<half, kWide, true, true>(softmax.sums + i / 4 * kWide / 8, weights[i % 4],
                                             values + further / 16);
    }
  };
  const auto run = [&](const auto& products) {
    fence_for_async();
    pin(scores);
    pin(softmax.sums);
    begin_products();
    products();
    commit_products();
    wait_for_products();
    pin(scores);
    pin(softmax.sums);
  };

  const int first_keys = next_slot();
  run([&] { score(first_keys); });
  ring.release_for_warp(first_keys);
  for (int base = view.first_key() / kPageTokens * kPageTokens; base < view.end;
       base += kPageTokens) {
    softmax.weigh(
        scores, args.scale * kLog2E, view.hides_any(base, kPageTokens),
        [&](int r, int key) { return view.sees(index(r), base + key); }, weights);
    pin(weights);
    const int values = next_slot();
    if (base + kPageTokens >= view.end) {
      run([&] { add_values(values); });
      break;
    }
    const int keys = next_slot();
    run([&] {
      add_values(values);
      score(keys);
    });
    ring.release_for_warp(values);
    ring.release_for_warp(keys);
  }
#pragma unroll
  for (int r = 0; r < 2; ++r)
    softmax.finish(args, r, index(r) < tile.count, tile.row + index(r), head, 0);
}

// The grid is [KV heads and their pairs of heads][tiles].
template <int kDim>
__global__ void __launch_bounds__((kHeads + 1) * kWarpgroupThreads, 1)
    warpgroup_attention_kernel(const __grid_constant__ Attention args) {
  if constexpr (kHasWarpgroups) {
    using Shared = Matrices<kDim>;
    __shared__ Ring<Shared::kSlots> ring;
    let_next_start();
    if (blockIdx.y >= args.batch->tile_count) return wait_for_previous();
    const Tile tile = args.batch->tiles[blockIdx.y];
    const Row row = args.batch->rows[tile.row];
    const TileView view = {row.position, row.position + tile.count, args.window};
    const int pairs = gridDim.x / args.heads.kv_heads;
    const int kv_head = blockIdx.x / pairs;
    const int skipped = blockIdx.x % pairs * kHeads;
    const int heads = min(args.heads.group() - skipped, +kHeads);
    ring.init(kWarpgroupThreads, heads * 4);
    __syncthreads();
    wait_for_previous();

    const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroupThreads, 0);
    if (warpgroup == kHeads) {
      give_up_registers<40>();
      Cursor at;
      int base = view.first_key() / kPageTokens * kPageTokens;
      const half* page = key_at(args, row, kv_head, base);
      for (; base < view.end; base += kPageTokens) {
        const half* next = key_at(
            args, row, kv_head, min(base + kPageTokens, view.end - 1) / kPageTokens * kPageTokens);
#pragma unroll 1
        for (int is_value = 0; is_value < 2; ++is_value) {
          ring.wait_for_room(at);
          Shared::fetch(at.slot, page + is_value * kPageTokens * kDim, kDim, view.end - base);
          ring.full[at.slot].arrive_after_fetches();
          at.advance(Shared::kSlots);
        }
        page = next;
      }
      finish_fetches();
    } else {
      take_registers<232>();
      if (warpgroup < heads)
        attend<kDim>(args, tile, view, kv_head * args.heads.group() + skipped + warpgroup, ring);
    }
  }
}

}  // namespace

void attend_with_warpgroups(const Launch& launch, const Attention& args, int tiles) {
  const dim3 grid(args.heads.kv_heads * ceil_div(args.heads.group(), kHeads), tiles);
  with_padded_dim(args.heads, [&](auto dim) {
    if constexpr (dim() <= kMostWarpgroupDim) {
      start_large(launch, warpgroup_attention_kernel<dim()>, grid, (kHeads + 1) * kWarpgroupThreads,
                  Matrices<dim()>::kAllBytes + kSwizzleBytes, args);
    }
  });
}

}  // namespace pd::cuda
