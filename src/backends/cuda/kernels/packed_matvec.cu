// A few tokens times packed weights. A block has an SM to itself and takes some strips. Its warps
// share out their patches, column by column, and each keeps a ring of them on their way into shared
// memory, from before the input even exists.

#include <cstdio>
#include "backends/cuda/kernels/matvec.cuh"
#include "backends/cuda/kernels/matvec_plan.h"
#include "backends/cuda/kernels/patch_input.cuh"
#include "backends/cuda/kernels/pipeline.cuh"

namespace pd::cuda {
namespace {

__device__ void mark(const MatvecPlan& plan, int i) {  // TUNE
  if (plan.trace && threadIdx.x == 0 && blockIdx.y + blockIdx.z == 0 && (blockIdx.x == 0 || blockIdx.x == gridDim.x - 1)) {
    unsigned long long t;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t) :: "memory");
    plan.trace[(blockIdx.x ? 8 : 0) + i] = t;
  }
}

// Exact for a numerator below 2^20, and far quicker than dividing whole numbers.
__device__ int quotient(int above, int below) { return __fdividef(above + 0.5F, below); }

// The patches that a warp has left.
struct Walk {
  int left;
  int strip;  // among the block's
  int across;
  int term;  // of a sum over choices

  __device__ void next_column(const DeviceMatrix& weight) {
    strip = 0;
    if (++across < weight.patches_across()) return;
    across = 0;
    ++term;
  }
};

// What a warp knows of its work.
struct Share {
  const Matvec& args;
  const MatvecPlan& plan;
  const MatvecPlan::Part& part;
  int warp;
  int block;   // among the part's
  int strips;  // of the block
  Choice of_lane;

  __device__ int terms() const { return args.chosen.summed ? args.chosen.count : 1; }
  __device__ int expert(int term) const { return __shfl_sync(kAllLanes, of_lane.expert, term); }
  __device__ float weight(int term) const {
    return args.chosen.summed ? __shfl_sync(kAllLanes, of_lane.weight, term) : 1;
  }

  __device__ Walk walk() const {
    const int across = part.weight.patches_across();
    const auto first_of = [&](int index) { return quotient(index * across * terms() * strips + plan.warps - 1, plan.warps); };
    const int first = first_of(warp);
    const int column = quotient(first, strips);
    const int term = quotient(column, across);
    return {first_of(warp + 1) - first, first - column * strips, column - term * across, term};
  }
};

class PatchQueue {
 public:
  __device__ PatchQueue(const Share& share, const Walk& walk, std::byte* slots, Barrier* barriers)
      : share_(share), slots_(slots), barriers_(barriers), copier_(share.plan.bulk, true), next_(walk) {
    if (threadIdx.x % 32 < share.part.slots) barriers[threadIdx.x % 32].init(copier_.arrivals());
    publish_barriers();
    __syncwarp();
    find_column();
  }

  __device__ void fill(int begin, int end) {
#pragma unroll 1
    for (int slot = begin; slot < min(end, share_.part.slots); ++slot) fetch(slot);
  }

  __device__ const std::byte* front() {
    barriers_[at_.slot].wait(at_.parity);
    return slots_ + at_.slot * share_.part.layout.patch;
  }

  __device__ void pop() {
    __syncwarp();
    fetch(at_.slot);
    at_.advance(share_.part.slots);
  }

 private:
  __device__ void find_column() {
    const auto& [weight, layout, first_block, blocks, strips, slots] = share_.part;
    from_ = weight.data + share_.expert(next_.term) * weight.expert_bytes +
            layout.offset(share_.block + next_.strip * blocks, next_.across);
    bytes_ = layout.size(next_.across);
  }

  __device__ void fetch(int slot) {
    const MatvecPlan::Part& part = share_.part;
    if (next_.left-- <= 0) {
      if (next_.left == -1 - min(share_.plan.ahead.lag, part.slots - 1)) look_ahead();
      return;
    }
    copier_.start(slots_ + slot * part.layout.patch, from_, bytes_, barriers_[slot]);
    copier_.commit(barriers_[slot]);
    from_ += part.layout.offset(part.blocks, 0);
    if (++next_.strip < share_.strips) return;
    next_.next_column(part.weight);
    find_column();
  }

  // Keeps the memory busy until the next kernel can ask for itself.
  __device__ void look_ahead() const {
    const MatvecPlan::Ahead& ahead = share_.plan.ahead;
    const std::byte* first = ahead.data + share_.expert(0) * ahead.expert_bytes;
    const int warps = gridDim.x * share_.plan.warps;
#pragma unroll 1
    for (int i = share_.warp * gridDim.x + blockIdx.x; i < ahead.pieces; i += warps) {
      const int strip = quotient(i, ahead.strip_pieces);
      prefetch_in_bulk(first + strip * ahead.strip_bytes + (i - strip * ahead.strip_pieces) * ahead.piece_bytes,
                       ahead.piece_bytes, ahead.policy);
    }
  }

  const Share& share_;
  std::byte* slots_;
  Barrier* barriers_;
  WeightCopier copier_;
  Cursor at_;
  Walk next_;  // to fetch
  const std::byte* from_;
  int bytes_;
};

// A column of the input, with the norm's gains. Tokens past the last repeat it.
template <int kTokens>
struct Column {
  LaneNumbers x[kTokens];
  LaneNumbers gains;

  __device__ void load_gains(const Share& share, const Walk& at) {
    gains = LaneNumbers(share.args.norm, at.across, share.part.weight.cols);
  }

  __device__ void load_input(const Share& share, const Walk& at) {
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const int token = min(blockIdx.z * kTokens + t, share.args.tokens - 1);
      x[t] = LaneNumbers(input_of(share.args, token, blockIdx.y + at.term), at.across,
                         share.part.weight.cols);
    }
  }
};

template <int kTokens>
using StripSums = float[kTokens][kStripRows];

// Adds the warp's patches to its `sums`. The warp that has a column's first patch counts its squares.
template <class P, int kTokens>
__device__ void multiply(const Share& share, Walk walk, Column<kTokens> column, PatchQueue& queue,
                         StripSums<kTokens>* sums, float (&squares)[kTokens]) {
  const MatvecPlan::Part& part = share.part;
  const int lane = threadIdx.x % 32;
  bool traced = false;
  while (walk.left > 0) {
    const float weight = share.weight(walk.term);
    PatchInput<P> inputs[kTokens];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      float more = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float2& x = column.x[t].at[i];
        more += x.x * x.x + x.y * x.y;
        x.x *= share.args.norm ? column.gains.at[i].x : weight;
        x.y *= share.args.norm ? column.gains.at[i].y : weight;
      }
      if (walk.strip == 0) squares[t] += more;
      inputs[t] = PatchInput<P>(column.x[t]);
    }
    const int first = walk.strip;
    const int end = min(first + walk.left, share.strips);
    walk.left -= end - first;
    walk.next_column(part.weight);
    const auto load_next = [&] {
      if (walk.left == 0) return;
      column.load_gains(share, walk);
      column.load_input(share, walk);
    };
    // Several tokens leave no registers for loading early.
    if (kTokens == 1) load_next();
    if (share.plan.trace && !traced) { mark(share.plan, 3); queue.front(); mark(share.plan, 4); traced = true; }
#pragma unroll 1
    for (int s = first; s < end; ++s) {
      float2 products[kTokens];
      PatchInput<P>::times(inputs, queue.front(), part.layout, part.weight.scheme, products);
      queue.pop();
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        // Lanes 0 and 1 of each four end with a row each.
        const auto [even, odd] = products[t];
        float sum = (lane % 2 == 1 ? odd : even) + __shfl_xor_sync(kAllLanes, lane % 2 == 1 ? even : odd, 1);
        sum += __shfl_xor_sync(kAllLanes, sum, 2);
        if (lane % 4 < 2) sums[s][t][lane / 4 * 2 + lane % 2] += sum;
      }
    }
    if (kTokens > 1) {
      column = {};
      load_next();
    }
  }
}

template <int kTokens, int kWarps, int kBlocks>
__global__ void __launch_bounds__(kWarps * 32, kBlocks)
    packed_matvec_kernel(const __grid_constant__ Matvec args,
                         const __grid_constant__ MatvecPlan plan) {
  constexpr int kStripSums = kTokens * kStripRows;
  extern __shared__ uint4 shared[];
  __shared__ Barrier barriers[kWarps][kMostWarpSlots];
  __shared__ float squares_of[kWarps][kTokens];
  mark(plan, 0);
  int which = 0;
#pragma unroll
  for (int i = 1; i < kMostParts; ++i) which += blockIdx.x >= plan.parts[i].first_block;
  const MatvecPlan::Part& part = plan.parts[which];
  const DeviceMatrix& weight = part.weight;
  const int lane = threadIdx.x % 32;
  // Through a shuffle, the compiler knows that a warp's lanes agree.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  const int block = blockIdx.x - part.first_block;
  Share share = {args, plan, part, warp, block, quotient(weight.strips() - 1 - block, part.blocks) + 1};
  const Walk walk = share.walk();
  auto* sums_of = reinterpret_cast<StripSums<kTokens>*>(shared);  // [warp][strip]
  auto* slots = reinterpret_cast<std::byte*>(sums_of + plan.warps * part.strips);
  Column<kTokens> column;
  column.load_gains(share, walk);
  if (args.norm && threadIdx.x * 32 < weight.cols) prefetch(args.norm + threadIdx.x * 32);

  begin_matvec(args);
  share.of_lane = choice_at(args, blockIdx.y + min(lane, share.terms() - 1));
  PatchQueue queue(share, walk, slots + warp * part.slots * part.layout.patch, barriers[warp]);
  queue.fill(0, plan.early);
  const int results = share.strips * kStripSums;
  const auto all_of_warp = [&](int index) { return &sums_of[index * part.strips][0][0]; };
  for (int i = lane; i < results; i += 32) all_of_warp(warp)[i] = 0;
  __syncwarp();
  mark(plan, 1);
  wait_for_previous();
  mark(plan, 2);

  if (walk.left > 0) column.load_input(share, walk);
  queue.fill(plan.early, 8);
  const auto result_at = [&](int i) -> Result {
    const int token = blockIdx.z * kTokens + i / kStripRows % kTokens;
    const int row = (block + i / kStripSums * part.blocks) * kStripRows + i % kStripRows;
    return {token, row < weight.rows && token < args.tokens ? row : -1};
  };
  const auto addend_at = [&](int i) {
    const Result result = result_at(i);
    float addend = result.residual(args, weight);
#pragma unroll 4
    for (int term = 0; term < (args.bias ? share.terms() : 0); ++term)
      addend += share.weight(term) * result.bias(args, weight, share.expert(term));
    return addend;
  };
  float addend = warp * 32 < results ? addend_at(threadIdx.x) : 0;
  float squares[kTokens] = {};
  with_patch(weight.scheme, [&]<class P>(P) {
    multiply<P>(share, walk, column, queue, sums_of + warp * part.strips, squares);
  });
  mark(plan, 5);
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    if (args.norm) squares[t] = warp_sum(squares[t]);
    if (lane == 0) squares_of[warp][t] = squares[t];
  }
  __syncthreads();
  mark(plan, 6);

  for (int i = threadIdx.x; i - lane < results; i += blockDim.x) {
    if (i >= blockDim.x) addend = addend_at(i);
    float total = 0;
    float all_squares = 0;
#pragma unroll
    for (int from = 0; from < kWarps; ++from) {
      if (from >= plan.warps) continue;
      total += all_of_warp(from)[min(i, results - 1)];
      all_squares += squares_of[from][i / kStripRows % kTokens];
    }
    result_at(i).finish(args, weight, total, all_squares, addend);
  }
  mark(plan, 7);
}

unsigned long long* next_trace(const MatvecPlan& plan, const Matvec& args) {  // TUNE
  static unsigned long long* all = nullptr;
  static int used = 0;
  if (!getenv("TRACE") || used == 4096) return nullptr;
  if (!all) {
    all = static_cast<unsigned long long*>(aligned_alloc(4096, 4096 * 256));
    memset(all, 0, 4096 * 256);
    check(cudaHostRegister(all, 4096 * 256, cudaHostRegisterMapped));
    atexit([] { FILE* f = fopen(getenv("TRACE"), "w"); fwrite(all, 256, used, f); fclose(f); });
  }
  unsigned long long* mine = all + 32 * used++;
  mine[16] = plan.parts[0].weight.rows; mine[17] = plan.parts[0].weight.cols; mine[18] = plan.blocks; mine[19] = plan.parts[0].slots;
  check(cudaHostGetDevicePointer(reinterpret_cast<void**>(&mine), mine, 0));
  return mine;
}

}  // namespace

void packed_matvec(const Launch& launch, std::span<const DeviceMatrix> parts, const Matvec& args) {
  MatvecPlan plan = plan_matvec(launch.gpu, parts, args);
  plan.trace = next_trace(plan, args);
  const dim3 grid(plan.blocks, args.chosen.summed ? 1 : args.chosen.count,
                  ceil_div(args.tokens, plan.tokens));
  start_large(launch,
              plan.tokens > 1 ? packed_matvec_kernel<kFewTokens, most_warps_for(kFewTokens), 1>
              : tune("M_WARPS", 16) == 12 ? packed_matvec_kernel<1, 12, 2>
                                          : packed_matvec_kernel<1, most_warps_for(1), 1>,
              grid, plan.warps * 32, plan.shared_bytes, args, plan);
}

}  // namespace pd::cuda
