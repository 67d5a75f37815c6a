// Packed weights times several tokens. A block stays on its SM and takes tile after tile. Two of its
// warps fetch patches and two fetch tokens, into rings in shared memory. The other eight turn their
// strips into 16-bit numbers in registers, and multiply them from there, so that no unpacked weight
// is ever stored.

#include "backends/cuda/kernels/patch.cuh"
#include "backends/cuda/kernels/pipeline.cuh"
#include "backends/cuda/kernels/product.cuh"
#include "backends/cuda/kernels/tile_plan.h"
#include "backends/cuda/kernels/warpgroup.cuh"

namespace pd::cuda {
namespace {

constexpr int kFetchWarps = 2;  // of each kind
constexpr int kThreads = (kTileWarps + 2 * kFetchWarps) * 32;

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
    const Job job = {group_at(args, group, plan.group_size), rows * kTileWarps * plan.warp_strips,
                     {split * all / splits, (split + 1) * all / splits}, part};
    if (job.group.count == 0) return;
    use(job);
  }
}

template <int kStrips, int kTokens>
struct Stages {
  Ring<kMostSlots> patches;
  Ring<kMostSlots> spans;
  unsigned sources[kTokens];  // where each token begins in x, in units of kPad

  // A line for each token.
  __device__ static std::byte* span(int slot) {
    return aligned_shared() + slot * kTokens * kLineBytes;
  }
  __device__ static std::byte* patch(const TilePlan& plan, int slot, int strip) {
    return span(plan.span_slots) + (slot * kTileWarps * kStrips + strip) * plan.layout.patch;
  }

  __device__ void fetch_patches(const Product& args, const TilePlan& plan,
                                const WeightCopier& copier) {
    const DeviceMatrix& weight = args.weight;
    Cursor at;
    each_job(args, plan, [&](const Job& job) {
      const std::byte* expert = weight.data + job.group.expert * weight.expert_bytes;
      const int strips = min(weight.strips() - job.first_strip, kTileWarps * kStrips);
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

// A warp's share of a tile: strip `warp` of every kTileWarps, as the results of mma.
template <class P, class T, int kStrips, int kTokens, bool kWarpgroups>
class TileSums {
 public:
  __device__ TileSums(const Product& args, const TilePlan& plan, Stages<kStrips, kTokens>& stages)
      : args_(args), plan_(plan), stages_(stages) {}

  __device__ void run(const Job& job) {
    if (!(kWarpgroups && kTokens == kFewVisits) && job.group.count <= kTokens / 2) {
      multiply<kTokens / 2>(job);
    } else if (kStrips == 2 && job.group.count <= kTokens / 4 * 3) {
      multiply<(kStrips == 2 ? kTokens / 4 * 3 : kTokens)>(job);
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
  using Rows = RowPair<T>;
  using Operands = unsigned[4][4];
  static constexpr int kBlocks = kTokens / 8;

  __device__ static int warp() { return threadIdx.x / 32; }
  __device__ float* four(int i) { return sums_[i / kBlocks][i % kBlocks]; }

  // Warpgroup products run in the background, so one set of operands is unpacked while the other is
  // in use, and a span is given up one set later.
  template <int kWidth>
  __device__ void multiply(const Job& job) {
    const Scheme& scheme = args_.weight.scheme;
    float sums[kStrips][kWidth / 8][4] = {};
    Operands operands[2];
    int held = -1;
    for (int across = job.across.begin; across < job.across.end; ++across) {
      stages_.patches.wait_for_data(patch_at_);
      const auto patch = [&](int s) {
        return stages_.patch(plan_, patch_at_.slot, s * kTileWarps + warp());
      };
      Unpacker<P, T> unpackers[kStrips];
#pragma unroll
      for (int s = 0; s < kStrips; ++s)
        unpackers[s] = Unpacker<P, T>(typename P::Factors(patch(s), scheme));
      const int spans = min(args_.weight.spans_across() - across * kPatchSpans, +kPatchSpans);
#pragma unroll 1
      for (int first = 0; first < spans; first += 2 / kStrips) {
#pragma unroll
        for (int turn = 0; turn < 2; ++turn) {
          const int s = turn % kStrips;
          const int span = first + turn / kStrips;
          if (kStrips == 1 && span == spans) {
            if constexpr (kWarpgroups) wait_for_products<0>();
            break;
          }
          const typename P::Codes codes(patch(s) + plan_.layout.codes, span, scheme);
          unpackers[s].unpack(codes, span, operands[turn]);
          if (s == 0) stages_.spans.wait_for_data(span_at_);
          if (s == 0 && kWarpgroups && plan_.fence) fence_for_async();
          add_products<kWidth>(sums[s], operands[turn], stages_.span(span_at_.slot));
          if (s == 0 && held >= 0) stages_.spans.release(held);
          if (s < kStrips - 1) continue;
          if constexpr (kWarpgroups) {
            held = span_at_.slot;
          } else {
            stages_.spans.release(span_at_.slot);
          }
          span_at_.advance(plan_.span_slots);
        }
      }
      stages_.patches.release(patch_at_.slot);
      patch_at_.advance(plan_.patch_slots);
    }
    if constexpr (kWarpgroups) {
      wait_for_products<0>();
#pragma unroll
      for (auto& of_strip : sums) pin(of_strip);
      stages_.spans.release(held);
    }
#pragma unroll
    for (int i = 0; i < kStrips * kBlocks * 4; ++i) {
      const int n = i / 4 % kBlocks;
      four(i / 4)[i % 4] = n < kWidth / 8 ? sums[i / 4 / kBlocks][n][i % 4] : 0;
    }
  }

  template <int kWidth>
  __device__ static void add_products(float (&sums)[kWidth / 8][4], Operands& a,
                                      const std::byte* span) {
    if constexpr (kWarpgroups) {
      const std::uint64_t tokens = describe_matrix(span);
      pin(a);
      pin(sums);
      begin_products();
#pragma unroll
      for (int k = 0; k < 4; ++k) warpgroup_mma<T, kWidth>(sums, a[k], tokens + 2 * k);
      commit_products();
      wait_for_products<1>();
    } else {
      const int lane = threadIdx.x % 32;
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const std::byte* mine = span + swizzled(lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2);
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
    constexpr int kFours = kStrips * kBlocks;
    static_assert(kTileWarps * kFours * 32 * 4 <= SplitScratch::kPartSums);
    const auto part = [&](int index) {
      return reinterpret_cast<float4*>(args_.scratch.sums) +
             (index * kTileWarps + warp()) * kFours * 32 + threadIdx.x % 32;
    };
    const auto each_four = [&](const auto& use) {
#pragma unroll
      for (int i = 0; i < kFours; ++i) {
        if (i % kBlocks * 8 < job.group.count) use(four(i), i * 32);
      }
    };
    each_four([&](float* sums, int at) {
      __stcg(part(job.part) + at, {sums[0], sums[1], sums[2], sums[3]});
      sums[0] = sums[1] = sums[2] = sums[3] = 0;
    });
    __syncwarp();
    const int tile = job.part / plan_.splits;
    unsigned* arrivals = args_.scratch.arrivals + tile * kTileWarps + warp();
    if (!__any_sync(kAllLanes, threadIdx.x % 32 == 0 && arrives_last(arrivals, plan_.splits)))
      return false;
    __syncwarp();
    constexpr int kAtOnce = kTokens == kFewVisits ? 2 : 1;
    for (int first = 0; first < plan_.splits; first += kAtOnce) {
      float4 more[kAtOnce][kFours];
#pragma unroll
      for (int i = 0; i < kAtOnce * kFours; ++i) {
        const bool real = first + i / kFours < plan_.splits && i % kBlocks * 8 < job.group.count;
        const float4* from = part(tile * plan_.splits + first + i / kFours) + i % kFours * 32;
        more[i / kFours][i % kFours] = real ? __ldcg(from) : float4();
      }
#pragma unroll
      for (int i = 0; i < kAtOnce * kFours; ++i) {
        const float4& one = more[i / kFours][i % kFours];
        float* sums = four(i % kFours);
        sums[0] += one.x;
        sums[1] += one.y;
        sums[2] += one.z;
        sums[3] += one.w;
      }
    }
    return true;
  }

  // The loop stays rolled, for the code's size: the sums of the next tokens move down instead.
  template <Finish kWay>
  __device__ void finish(const Job& job) {
    constexpr int kAtOnce = kWay == Finish::kAny ? 1 : 4;
    Rows rows[kStrips];
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      const int strip = job.first_strip + s * kTileWarps + warp();
      rows[s] = Rows(args_, job.group.expert, strip * kStripRows + threadIdx.x % 32 / 4 * 2);
    }
#pragma unroll 1
    for (int first = 0; first < job.group.count; first += 8 * kAtOnce) {
      int visits[2 * kAtOnce];
#pragma unroll
      for (int i = 0; i < 2 * kAtOnce; ++i) {
        const int token = first + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
        visits[i] = token < job.group.count ? visit_at(args_, job.group, token) : -1;
      }
#pragma unroll
      for (int s = 0; s < kStrips; ++s) {
#pragma unroll
        for (int i = 0; i < 2 * kAtOnce; ++i) {
          const float (&sums)[4] = sums_[s][i / 2];
          if (visits[i] >= 0)
            rows[s].template finish<kWay>(args_, visits[i], sums[i % 2], sums[2 + i % 2]);
        }
#pragma unroll
        for (int i = 0; i < 4 * (kBlocks - kAtOnce); ++i)
          sums_[s][i / 4][i % 4] = sums_[s][i / 4 + kAtOnce][i % 4];
      }
    }
  }

  const Product& args_;
  const TilePlan& plan_;
  Stages<kStrips, kTokens>& stages_;
  Cursor patch_at_;
  Cursor span_at_;
  float sums_[kStrips][kBlocks][4];
};

template <class P, class T, int kTokens, bool kWarpgroups>
__global__ void __launch_bounds__(kThreads, kTokens == kFewVisits ? 2 : 1)
    packed_product_kernel(const __grid_constant__ Product args,
                          const __grid_constant__ TilePlan plan) {
  if constexpr (kHasWarpgroups || !kWarpgroups) {
    constexpr int kStrips = kWarpgroups && kTokens == kManyVisits ? 2 : 1;
    __shared__ Stages<kStrips, kTokens> stages;
    const WeightCopier copier(plan.bulk, args.groups.groups || plan.groups == 1);
    stages.patches.init(kFetchWarps * copier.arrivals(), kTileWarps);
    stages.spans.init(kFetchWarps * 32, kTileWarps);
    __syncthreads();
    begin_product(args);
    // Through a shuffle, the compiler knows that a warp's lanes agree.
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
    if (warp >= kTileWarps) {
      if constexpr (kStrips == 2) give_up_registers();
      if (warp < kTileWarps + kFetchWarps) {
        stages.fetch_patches(args, plan, copier);
      } else {
        wait_for_previous();
        stages.fetch_spans(args, plan);
      }
      finish_fetches();
    } else {
      if constexpr (kStrips == 2) take_registers();
      wait_for_previous();
      TileSums<P, T, kStrips, kTokens, kWarpgroups> sums(args, plan, stages);
      each_job(args, plan, [&](const Job& job) { sums.run(job); });
    }
  }
}

template <class P, class T>
auto kernel_for(int tokens, bool warpgroups) {
  if (tokens == kFewVisits) {
    return warpgroups ? packed_product_kernel<P, T, kFewVisits, true>
                      : packed_product_kernel<P, T, kFewVisits, false>;
  }
  return warpgroups ? packed_product_kernel<P, T, kManyVisits, true>
                    : packed_product_kernel<P, T, kManyVisits, false>;
}

}  // namespace

void packed_product(const Launch& launch, const Product& args) {
  const TilePlan plan = plan_tiles(launch.gpu, args);
  with_patch(args.weight.scheme, [&]<class P>(P) {
    const bool warpgroups = launch.gpu.warpgroups;
    const auto kernel = args.weight.type == DType::kF16
                            ? kernel_for<P, half>(plan.tokens, warpgroups)
                            : kernel_for<P, nv_bfloat16>(plan.tokens, warpgroups);
    start_large(launch, kernel, plan.blocks, kThreads, plan.shared_bytes + kSwizzleBytes, args,
                plan);
  });
}

}  // namespace pd::cuda
