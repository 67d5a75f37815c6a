// Packed weights times several tokens. A block stays on its SM and takes tile after tile. Two of
// its warps fetch patches and two fetch tokens, into rings in shared memory. The others turn a
// strip each into 16-bit numbers in registers, and multiply them from there, so that no unpacked
// weight is ever stored.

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
    const Job job = {group_at(args, group, plan.group_size),
                     rows * plan.warps,
                     {split * all / splits, (split + 1) * all / splits},
                     part};
    if (job.group.count == 0) return;
    use(job);
  }
}

template <int kWarps, int kTokens, bool kWarpgroups>
struct Stages {
  static constexpr int kSlotSpans = spans_per_slot(kTokens, kWarpgroups);

  struct Declared {
    Ring<kMostSlots> patches;
    Ring<kMostSlots> spans;
  };
  Ring<kMostSlots>& patches;
  Ring<kMostSlots>& spans;
  std::byte* slots = kept_at_hand(aligned_shared());

  __device__ explicit Stages(Declared* shared) : patches(shared->patches), spans(shared->spans) {}

  // A line for each token.
  __device__ std::byte* span(int slot, int index = 0) const {
    return slots + (slot * kSlotSpans + index) * kTokens * kLineBytes;
  }
  __device__ std::byte* patch(const TilePlan& plan, int slot, int strip) const {
    return span(plan.span_slots) + (slot * kWarps + strip) * plan.layout.patch;
  }

  __device__ void fetch_patches(const Product& args, const TilePlan& plan,
                                const WeightCopier& copier) {
    const DeviceMatrix& weight = args.weight;
    Cursor at;
    each_job(args, plan, [&](const Job& job) {
      const std::byte* expert = weight.of_expert(job.group.expert);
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

  // Eight lanes take a line. Lines past the group's count may keep whatever was there, as do the
  // patches past the last strip: each only reaches its own sums.
  __device__ void fetch_spans(const Product& args, const TilePlan& plan) {
    constexpr int kAtOnce = kFetchWarps * 4;
    const int first = threadIdx.x / 8 % kAtOnce;
    const int piece = threadIdx.x % 8;
    const int pieces = args.weight.cols / kPad;
    Cursor at;
    each_job(args, plan, [&](const Job& job) {
      unsigned sources[kTokens / kAtOnce];  // where each token begins in x, in units of kPad
#pragma unroll
      for (int i = 0; i < kTokens / kAtOnce; ++i) {
        const int visit = visit_at(args, job.group, min(first + i * kAtOnce, job.group.count - 1));
        sources[i] = quotient(visit, args.visits_per_row) * pieces;
      }
      const int end = min(job.across.end * kPatchSpans, args.weight.spans_across());
#pragma unroll 1
      for (int index = job.across.begin * kPatchSpans; index < end; index += kSlotSpans) {
        spans.wait_for_room(at);
#pragma unroll
        for (int s = 0; s < kSlotSpans; ++s) {
          const int mine = (index + s) * 8 + piece;
          const uint4* x = static_cast<const uint4*>(args.x) + min(mine, pieces - 1);
          std::byte* to = span(at.slot, s) + swizzled(first, piece);
          asm("" : "+l"(x));  // so that each address is one instruction
#pragma unroll
          for (int i = 0; i < kTokens / kAtOnce; ++i) {
            if (i % (kTokens / 32) == 0 && i * kAtOnce >= job.group.count) break;
            fetch_or_zero(to + i * kAtOnce * kLineBytes, x + sources[i], mine < pieces);
          }
        }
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
  __device__ TileSums(const Product& args, const TilePlan& plan,
                      Stages<kWarps, kTokens, kWarpgroups>& stages)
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
  using Operands = unsigned[4][4];
  static constexpr int kSlotSpans = spans_per_slot(kTokens, kWarpgroups);
  static constexpr int kBlocks = kTokens / 8;
  static constexpr bool kWide = kWarpgroups && kTokens == kManyVisits;

  __device__ static int warp() { return uniform(threadIdx.x / 32); }

  template <int kWidth>
  __device__ void multiply(const Job& job) {
    const Scheme& scheme = args_.weight.scheme;
    float sums[kWidth / 8][4] = {};
    const int strip = warp();
    for (int across = job.across.begin; across < job.across.end; ++across) {
      stages_.patches.wait_for_data(patch_at_);
      const std::byte* patch = stages_.patch(plan_, patch_at_.slot, strip);
      const Unpacker<P, T> unpacker(typename P::Factors(patch, scheme));
      const int spans = min(args_.weight.spans_across() - across * kPatchSpans, +kPatchSpans);
      // Spans that a slot has and the patch lacks meet only zeros.
#pragma unroll 1
      for (int first = 0; first < (kSlotSpans == kPatchSpans ? 1 : spans); ++first) {
#pragma unroll
        for (int s = 0; s < kSlotSpans; ++s) {
          const typename P::Codes codes(patch + plan_.layout.codes, first + s, scheme);
          Operands operands;
          unpacker.unpack(codes, first + s, operands);
          if (s == 0) stages_.spans.wait_for_data(span_at_);
          if (s == 0 && kWarpgroups) fence_for_async();
          add_products<kWidth>(sums, operands, stages_.span(span_at_.slot), s);
        }
        kWarpgroups ? stages_.spans.release_for_warp(span_at_.slot)
                    : stages_.spans.release(span_at_.slot);
        span_at_.advance(plan_.span_slots);
      }
      stages_.patches.release(patch_at_.slot);
      patch_at_.advance(plan_.patch_slots);
    }
#pragma unroll
    for (int i = 0; i < kBlocks * 4; ++i)
      sums_[i / 4][i % 4] = i < kWidth / 2 ? sums[i / 4][i % 4] : 0;
  }

  template <int kWidth>
  __device__ static void add_products(float (&sums)[kWidth / 8][4], Operands& a,
                                      const std::byte* slot, int span) {
    const int further = span * kTokens * kLineBytes;
    if constexpr (kWarpgroups) {
      const std::uint64_t tokens = describe_matrix(slot) + further / 16;
      pin(a);
      pin(sums);
      begin_products();
#pragma unroll
      for (int k = 0; k < 4; ++k) warpgroup_mma<T, kWidth>(sums, a[k], tokens + 2 * k);
      commit_products();
      // Meanwhile, other warps unpack.
      wait_for_products();
      pin(sums);
    } else {
      const int lane = threadIdx.x % 32;
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const std::byte* mine =
            slot + further + swizzled(lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2);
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
    static_assert(kWarps * kBlocks * 32 * 4 <= SplitScratch::kPartSums &&
                  kWarps <= SplitScratch::kPartArrivals);
    constexpr int kPartFours = kWarps * kBlocks * 32;
    const int tile = job.part / plan_.splits;
    float4* first_part = reinterpret_cast<float4*>(args_.scratch.sums) +
                         tile * plan_.splits * kPartFours + warp() * kBlocks * 32 +
                         threadIdx.x % 32;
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
          more[i - done] =
              real ? __ldcg(first_part + (first + i / kBlocks) * kPartFours + i % kBlocks * 32)
                   : float4();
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
    const RowPair<T> rows(args_, job.group.expert,
                          (job.first_strip + warp()) * kStripRows + threadIdx.x % 32 / 4 * 2);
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
        if (visits[i] >= 0)
          rows.template finish<kWay>(args_, visits[i], sums[i % 2], sums[2 + i % 2]);
      }
#pragma unroll
      for (int i = 0; i < 4 * (kBlocks - kAtOnce); ++i)
        sums_[i / 4][i % 4] = sums_[i / 4 + kAtOnce][i % 4];
    }
  }

  const Product& args_;
  const TilePlan& plan_;
  Stages<kWarps, kTokens, kWarpgroups>& stages_;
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
    __shared__ typename Stages<kWarps, kTokens, kWarpgroups>::Declared declared;
    Stages<kWarps, kTokens, kWarpgroups> stages(kept_at_hand(&declared));
    const WeightCopier copier(plan.bulk, args.groups.groups || plan.groups == 1);
    stages.patches.init(kFetchWarps * copier.arrivals(), kWarps * 32);
    stages.spans.init(kFetchWarps * 32, kWarps * (kWarpgroups ? 1 : 32));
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
    start_large(launch, kernel, plan.blocks, threads_for(plan.warps),
                plan.shared_bytes + kSwizzleBytes, args, plan);
  });
}

}  // namespace pd::cuda
