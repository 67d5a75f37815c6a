// Packed weights times several tokens. A block stays on its SM and takes tile after tile. Two of its
// warps fetch patches and two fetch tokens, into rings in shared memory. The others turn a strip
// each into 16-bit numbers in registers, and multiply them from there, so that no unpacked weight
// is ever stored.

#include "backends/cuda/kernels/patch.cuh"
#include "backends/cuda/kernels/pipeline.cuh"
#include "backends/cuda/kernels/product.cuh"
#include "backends/cuda/kernels/tile_plan.h"
#include "backends/cuda/kernels/warpgroup.cuh"

namespace pd::cuda {
namespace {

constexpr int kFetchWarps = 2;  // of each kind

constexpr int threads_for(int warps) { return (warps + 2 * kFetchWarps) * 32; }

struct Job {
  VisitGroup group;
  int first_strip;
  Range across;  // in patches
  int part;      // among those of all split tiles; negative for a whole tile
};

// Tiles that run together share their weights and their tokens in the cache.
template <class Use>
__device__ void each_job(const Product& args, const TilePlan& plan, const Use& use) {
  for (int index = blockIdx.x; index < plan.jobs; index += gridDim.x) {
    const int part = index - plan.whole_tiles;
    const int tile = part < 0 ? index : plan.whole_tiles + part / plan.splits;
    const bool by_group = args.groups.groups != nullptr;
    const int group = by_group ? tile / plan.row_tiles : tile % plan.groups;
    const int rows = by_group ? tile % plan.row_tiles : tile / plan.groups;
    const int all = args.weight.patches_across();
    const int splits = part < 0 ? 1 : plan.splits;
    const int split = part % splits;
    const Job job = {group_at(args, group, plan.group_size), rows * plan.warps,
                     {split * all / splits, (split + 1) * all / splits}, part};
    if (job.group.count == 0) return;
    use(job);
  }
}

template <int kWarps, int kTokens>
struct Stages {
  struct Declared {
    Ring<kMostSlots> patches;
    Ring<kMostSlots> spans;
    unsigned sources[kTokens];  // where each token begins in x, in units of kPad
  };
  Ring<kMostSlots>& patches;
  Ring<kMostSlots>& spans;
  unsigned* sources;
  std::byte* slots = kept_at_hand(aligned_shared());

  __device__ explicit Stages(Declared* shared) : patches(shared->patches), spans(shared->spans), sources(shared->sources) {}

  // A line for each token.
  __device__ std::byte* span(int slot) const { return slots + slot * kTokens * kLineBytes; }
  __device__ std::byte* patch(const TilePlan& plan, int slot, int strip) const {
    return span(plan.span_slots) + (slot * kWarps + strip) * plan.layout.patch;
  }

  __device__ void fetch_patches(const Product& args, const TilePlan& plan,
                                const WeightCopier& copier) {
    const DeviceMatrix& weight = args.weight;
    Cursor at;
    each_job(args, plan, [&](const Job& job) {
      const std::byte* expert = weight.data + job.group.expert * weight.expert_bytes;
      const int strips = min(weight.strips() - job.first_strip, kWarps);
      for (int across = job.across.begin; across < job.across.end; ++across) {
        patches.wait_for_room(at);
#pragma unroll 1
        for (int s = threadIdx.x / 32 % kFetchWarps; s < strips; s += kFetchWarps) {
          copier.start(patch(plan, at.slot, s),
                       expert + plan.layout.offset(job.first_strip + s, across),
                       plan.layout.size(across), patches.full[at.slot]);
        }
        copier.commit(patches.full[at.slot]);
        at.advance(plan.patch_slots);
      }
    });
  }

  // Eight lanes take a line. Lines past the group's count keep whatever was there, as do the patches
  // past the last strip: each only reaches its own sums.
  __device__ void fetch_spans(const Product& args, const TilePlan& plan) {
    constexpr int kAtOnce = kFetchWarps * 4;
    const int first = threadIdx.x / 8 % kAtOnce;
    const int piece = threadIdx.x % 8;
    const int pieces = args.weight.cols / kPad;
    Cursor at;
    each_job(args, plan, [&](const Job& job) {
      __syncwarp();
      for (int i = first + piece * kAtOnce; i < job.group.count; i += 8 * kAtOnce)
        sources[i] = visit_at(args, job.group, i) / args.visits_per_row * pieces;
      __syncwarp();
      const int end = min(job.across.end * kPatchSpans, args.weight.spans_across());
      for (int index = job.across.begin * kPatchSpans; index < end; ++index) {
        const int mine = index * 8 + piece;
        const uint4* x = static_cast<const uint4*>(args.x) + min(mine, pieces - 1);
        std::byte* to = span(at.slot) + swizzled(first, piece);
        spans.wait_for_room(at);
#pragma unroll 4
        for (int i = first; i < job.group.count; i += kAtOnce)
          fetch_or_zero(to + (i - first) * kLineBytes, x + sources[i], mine < pieces);
        spans.full[at.slot].arrive_after_fetches();
        at.advance(plan.span_slots);
      }
    });
  }
};

// A warp's share of a tile: a strip, as the results of mma.
template <class P, class T, int kWarps, int kTokens, bool kWarpgroups>
class TileSums {
 public:
  __device__ TileSums(const Product& args, const TilePlan& plan, Stages<kWarps, kTokens>& stages)
      : args_(args), plan_(plan), stages_(stages) {}

  __device__ void run(const Job& job) {
    if (job.group.count <= kTokens / 2) {
      multiply<kTokens / 2>(job);
    } else if (kWide && job.group.count <= kTokens / 4 * 3) {
      multiply<(kWide ? kTokens / 4 * 3 : kTokens)>(job);
    } else {
      multiply<kTokens>(job);
    }
    if (job.part >= 0 && !join_parts(job)) return;
    switch (way_to_finish(args_)) {
      case Finish::kStores:
        return finish<Finish::kStores>(job);
      case Finish::kAdds:
        return finish<Finish::kAdds>(job);
      case Finish::kGates:
        return finish<Finish::kGates>(job);
      case Finish::kAny:
        return finish<Finish::kAny>(job);
    }
  }

 private:
  using Operands = unsigned[2][4];
  static constexpr int kBlocks = kTokens / 8;
  static constexpr bool kWide = kWarpgroups && kTokens == kManyVisits;
  // Warpgroup products run in the background, so one group of a span is unpacked while the other is
  // in use, and the span is given up one group later. A wide tile has no registers for that, but
  // enough other warps.
  static constexpr bool kOverlaps = kWarpgroups && !kWide;

  __device__ static int warp() { return uniform(threadIdx.x / 32); }

  template <int kWidth>
  __device__ void multiply(const Job& job) {
    const Scheme& scheme = args_.weight.scheme;
    float sums[kWidth / 8][4] = {};
    Operands operands[2];
    int held = -1;
    const int strip = warp();
    for (int across = job.across.begin; across < job.across.end; ++across) {
      stages_.patches.wait_for_data(patch_at_);
      const std::byte* patch = stages_.patch(plan_, patch_at_.slot, strip);
      const Unpacker<P, T> unpacker(typename P::Factors(patch, scheme));
      const int spans = min(args_.weight.spans_across() - across * kPatchSpans, +kPatchSpans);
#pragma unroll 1
      for (int span = 0; span < spans; ++span) {
        const typename P::Codes codes(patch + plan_.layout.codes, span, scheme);
        unpacker.unpack(codes, span, 0, operands[0]);
        stages_.spans.wait_for_data(span_at_);
        if (kWarpgroups && plan_.fence) fence_for_async();
        add_products<kWidth>(sums, operands[0], stages_.span(span_at_.slot), 0);
        if (kOverlaps && held >= 0) stages_.spans.release(held);
        unpacker.unpack(codes, span, 1, operands[1]);
        add_products<kWidth>(sums, operands[1], stages_.span(span_at_.slot), 1);
        held = span_at_.slot;
        if constexpr (!kOverlaps) stages_.spans.release(held);
        span_at_.advance(plan_.span_slots);
      }
      stages_.patches.release(patch_at_.slot);
      patch_at_.advance(plan_.patch_slots);
    }
    if constexpr (kWarpgroups) {
      wait_for_products<0>();
      pin(sums);
    }
    if constexpr (kOverlaps) stages_.spans.release(held);
#pragma unroll
    for (int i = 0; i < kBlocks * 4; ++i) sums_[i / 4][i % 4] = i < kWidth / 2 ? sums[i / 4][i % 4] : 0;
  }

  template <int kWidth>
  __device__ static void add_products(float (&sums)[kWidth / 8][4], Operands& a,
                                      const std::byte* span, int group) {
    if constexpr (kWarpgroups) {
      const std::uint64_t tokens = describe_matrix(span) + 4 * group;
      pin(a);
      pin(sums);
      begin_products();
#pragma unroll
      for (int k = 0; k < 2; ++k) warpgroup_mma<T, kWidth>(sums, a[k], tokens + 2 * k);
      commit_products();
      wait_for_products<kOverlaps ? 1 : 0>();
    } else {
      const int lane = threadIdx.x % 32;
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        const std::byte* mine = span + swizzled(lane / 16 * 8 + lane % 8, 4 * group + 2 * k + lane / 8 % 2);
#pragma unroll
        for (int n = 0; n < kWidth / 8; n += 2) {
          const uint4 b = load_matrices<false>(mine + n * kSwizzleBytes);
          mma<T>(sums[n], a[k][0], a[k][1], a[k][2], a[k][3], b.x, b.y);
          mma<T>(sums[n + 1], a[k][0], a[k][1], a[k][2], a[k][3], b.z, b.w);
        }
      }
    }
  }

  // The last warp to finish its part gets the whole, which it adds up in a fixed order.
  __device__ bool join_parts(const Job& job) {
    static_assert(kWarps * kBlocks * 32 * 4 <= SplitScratch::kPartSums && kWarps <= SplitScratch::kPartArrivals);
    constexpr int kPartFours = kWarps * kBlocks * 32;
    const int tile = job.part / plan_.splits;
    float4* first_part = reinterpret_cast<float4*>(args_.scratch.sums) + tile * plan_.splits * kPartFours +
                         warp() * kBlocks * 32 + threadIdx.x % 32;
    float4* own = first_part + (job.part - tile * plan_.splits) * kPartFours;
#pragma unroll
    for (int n = 0; n < kBlocks; ++n) {
      float (&sums)[4] = sums_[n];
      if (n * 8 < job.group.count) __stcg(own + n * 32, {sums[0], sums[1], sums[2], sums[3]});
      sums[0] = sums[1] = sums[2] = sums[3] = 0;
    }
    unsigned* arrivals = args_.scratch.arrivals + tile * kWarps + warp();
    __syncwarp();
    if (!__any_sync(kAllLanes, threadIdx.x % 32 == 0 && arrives_last(arrivals, plan_.splits)))
      return false;
    __syncwarp();
    // As many loads are in flight as there are registers for.
    constexpr int kLoads = kWarps == kTileWarps ? 16 : 8;
    constexpr int kParts = ceil_div(kLoads, kBlocks);
#pragma unroll 1
    for (int first = 0; first < plan_.splits; first += kParts) {
#pragma unroll
      for (int done = 0; done < kParts * kBlocks; done += kLoads) {
        float4 more[kLoads];
#pragma unroll
        for (int i = done; i < done + kLoads; ++i) {
          const bool real = first + i / kBlocks < plan_.splits && i % kBlocks * 8 < job.group.count;
          more[i - done] = real ? __ldcg(first_part + (first + i / kBlocks) * kPartFours + i % kBlocks * 32) : float4();
        }
#pragma unroll
        for (int i = done; i < done + kLoads; ++i) {
          float (&sums)[4] = sums_[i % kBlocks];
          sums[0] += more[i - done].x;
          sums[1] += more[i - done].y;
          sums[2] += more[i - done].z;
          sums[3] += more[i - done].w;
        }
      }
    }
    return true;
  }

  // The loop stays rolled, for the code's size: the sums of the next tokens move down instead.
  template <Finish kWay>
  __device__ void finish(const Job& job) {
    constexpr int kAtOnce = kWay == Finish::kAny ? 1 : 4;
    const RowPair<T> rows(args_, job.group.expert, (job.first_strip + warp()) * kStripRows + threadIdx.x % 32 / 4 * 2);
#pragma unroll 1
    for (int first = 0; first < job.group.count; first += 8 * kAtOnce) {
      int visits[2 * kAtOnce];
#pragma unroll
      for (int i = 0; i < 2 * kAtOnce; ++i) {
        const int token = first + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
        visits[i] = token < job.group.count ? visit_at(args_, job.group, token) : -1;
      }
#pragma unroll
      for (int i = 0; i < 2 * kAtOnce; ++i) {
        const float (&sums)[4] = sums_[i / 2];
        if (visits[i] >= 0) rows.template finish<kWay>(args_, visits[i], sums[i % 2], sums[2 + i % 2]);
      }
#pragma unroll
      for (int i = 0; i < 4 * (kBlocks - kAtOnce); ++i) sums_[i / 4][i % 4] = sums_[i / 4 + kAtOnce][i % 4];
    }
  }

  const Product& args_;
  const TilePlan& plan_;
  Stages<kWarps, kTokens>& stages_;
  Cursor patch_at_;
  Cursor span_at_;
  float sums_[kBlocks][4];
};

template <class P, class T, int kWarps, int kTokens, bool kWarpgroups>
__global__ void __launch_bounds__(threads_for(kWarps), 1)
    packed_product_kernel(const __grid_constant__ Product args,
                          const __grid_constant__ TilePlan plan) {
  if constexpr (kHasWarpgroups || !kWarpgroups) {
    constexpr bool kShortOfRegisters = kWarps == kTallTileWarps && kTokens == kManyVisits;
    __shared__ typename Stages<kWarps, kTokens>::Declared declared;
    Stages<kWarps, kTokens> stages(kept_at_hand(&declared));
    const WeightCopier copier(plan.bulk, args.groups.groups || plan.groups == 1);
    stages.patches.init(kFetchWarps * copier.arrivals(), kWarps);
    stages.spans.init(kFetchWarps * 32, kWarps);
    __syncthreads();
    begin_product(args);
    const int warp = uniform(threadIdx.x / 32);
    if (warp >= kWarps) {
      if constexpr (kShortOfRegisters) give_up_registers<32>();
      if (warp < kWarps + kFetchWarps) {
        stages.fetch_patches(args, plan, copier);
      } else {
        wait_for_previous();
        stages.fetch_spans(args, plan);
      }
      finish_fetches();
    } else {
      if constexpr (kShortOfRegisters) take_registers<112>();
      wait_for_previous();
      TileSums<P, T, kWarps, kTokens, kWarpgroups> sums(args, plan, stages);
      each_job(args, plan, [&](const Job& job) { sums.run(job); });
    }
  }
}

template <class P, class T>
auto kernel_for(const TilePlan& plan, bool warpgroups) {
  const bool few = plan.tokens == kFewVisits;
  if (!warpgroups) {
    return few ? packed_product_kernel<P, T, kTileWarps, kFewVisits, false>
               : packed_product_kernel<P, T, kTileWarps, kManyVisits, false>;
  }
  if (plan.warps == kTileWarps) return packed_product_kernel<P, T, kTileWarps, kFewVisits, true>;
  return few ? packed_product_kernel<P, T, kTallTileWarps, kFewVisits, true>
             : packed_product_kernel<P, T, kTallTileWarps, kManyVisits, true>;
}

}  // namespace

void packed_product(const Launch& launch, const Product& args) {
  const TilePlan plan = plan_tiles(launch.gpu, args);
  with_patch(args.weight.scheme, [&]<class P>(P) {
    const bool warpgroups = launch.gpu.warpgroups;
    const auto kernel = args.weight.type == DType::kF16
                            ? kernel_for<P, half>(plan, warpgroups)
                            : kernel_for<P, nv_bfloat16>(plan, warpgroups);
    start_large(launch, kernel, plan.blocks, threads_for(plan.warps), plan.shared_bytes + kSwizzleBytes, args,
                plan);
  });
}

}  // namespace pd::cuda
