// A few tokens times packed weights. A block takes some strips, and has an SM to itself: if two
// could share one, some SMs would get two and others none. Its warps share out their patches,
// column by column, and each keeps a ring of them on their way into shared memory, from before the
// input even exists. A layer is several such kernels of a few microseconds, so all that can be
// worked out before the wait is.

#include "backends/cuda/kernels/matvec.cuh"
#include "backends/cuda/kernels/matvec_plan.h"
#include "backends/cuda/kernels/patch_input.cuh"
#include "backends/cuda/kernels/pipeline.cuh"

namespace pd::cuda {
namespace {

using Part = MatvecPlan::Part;
constexpr int kWarps = kMatvecWarps;

template <class T>
__device__ T of_lane(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

// A warp's patches. Each lane knows about one.
struct Patches {
  int count;
  int strip;  // among the block's
  int across;
  int term;  // of a sum over choices
  float weight = 1;

  __device__ Patches(const Part& part, unsigned warp) {
    const int first = warp * part.patches / kWarps;
    count = (warp + 1) * part.patches / kWarps - first;
    const int mine = min(first + threadIdx.x % 32, part.patches - 1);
    const int column = quotient(mine, part.strips);
    strip = mine - column * part.strips;
    term = quotient(column, part.across);
    across = column - term * part.across;
  }
};

class PatchQueue {
 public:
  __device__ PatchQueue(const Part& part, bool bulk, std::byte* slots, Barrier* barriers)
      : part_(part), slots_(slots), barriers_(barriers), copier_(bulk, true) {
    if (threadIdx.x % 32 < kMostWarpSlots) barriers[threadIdx.x % 32].init(copier_.arrivals());
    publish_barriers();
    __syncwarp();
  }

  // `strips` is where the block's begin, for the lane's patch.
  __device__ void start(const Patches& patches, const std::byte* strips) {
    from_ = strips + part_.layout.offset(patches.strip, patches.across);
    bytes_ = part_.layout.size(patches.across);
    count_ = patches.count;
#pragma unroll 1
    for (int slot = 0; slot < part_.slots; ++slot) fetch(slot, slot);
  }

  __device__ const std::byte* front() {
    barriers_[at_.slot].wait(at_.parity);
    return slots_ + at_.slot * part_.layout.patch;
  }

  __device__ void pop(int index) {
    fetch(index + part_.slots, at_.slot);
    at_.advance(part_.slots);
  }

 private:
  __device__ void fetch(int index, int slot) {
    if (index >= count_) return;
    __syncwarp();
    const auto* from =
        reinterpret_cast<const std::byte*>(of_lane(reinterpret_cast<std::uintptr_t>(from_), index));
    copier_.start(slots_ + slot * part_.layout.patch, from, of_lane(bytes_, index),
                  barriers_[slot]);
    copier_.commit(barriers_[slot]);
  }

  const Part& part_;
  std::byte* slots_;
  Barrier* barriers_;
  WeightCopier copier_;
  Cursor at_;
  const std::byte* from_;
  int bytes_;
  int count_;
};

// The grid is [patches across][quads]. Tokens past the last repeat it.
__global__ void make_quads_kernel(const Matvec args, int cols) {
  let_next_start();
  const LaneColumns columns(blockIdx.x, cols, args.norm);
  const int warp = threadIdx.x / 32;
  const int token = min(blockIdx.y * kQuadTokens + warp, args.tokens - 1);
  wait_for_previous();
  const FixedPoint x(LaneNumbers(args.x + token * args.x_step + columns.first), columns);
  static_cast<Quad*>(args.quads)[blockIdx.x * gridDim.y + blockIdx.y].set(warp, x);
}

// Where a warp finds the input for a patch. `find` reads only what the step does not change. The
// warp that has a column's first patch counts its squares.
class OneToken {
 public:
  __device__ void find(const Matvec& args, const Part& part, const Patches& patches, int index) {
    columns_ = LaneColumns(of_lane(patches.across, index), part.weight.cols, args.norm);
    const int choice = blockIdx.y + of_lane(patches.term, index);
    from_ = args.x + (blockIdx.z * args.x_step + choice * args.chosen.x_step + columns_.first);
  }

  __device__ void start_loading() { x_ = LaneNumbers(from_); }

  template <class P>
  __device__ TokenInput<P> take(float weight, bool counted) {
    const FixedPoint x(x_, columns_);
    squares_ += counted ? x.squares : 0;
    return {x, weight};
  }

  __device__ void store_squares(float (&squares)[1][kWarps], int warp) const {
    const float all = warp_sum(squares_);
    if (threadIdx.x % 32 == 0) squares[0][warp] = all;
  }

 private:
  LaneColumns columns_;
  const float* from_;
  LaneNumbers x_;
  float squares_ = 0;
};

// These leave no registers for loading the next column early.
template <int kQuads>
class SomeQuads {
 public:
  __device__ void find(const Matvec& args, const Part&, const Patches& patches, int index) {
    from_ = static_cast<const Quad*>(args.quads) +
            (of_lane(patches.across, index) * gridDim.z + blockIdx.z) * kQuads;
  }

  __device__ void start_loading() {}

  template <class P>
  __device__ QuadsInput<P, kQuads> take(float /*weight*/, bool counted) {
    const QuadsInput<P, kQuads> input(from_);
#pragma unroll
    for (int q = 0; q < kQuads; ++q) squares_[q] += counted ? input.squares(q) : 0;
    return input;
  }

  __device__ void store_squares(float (&squares)[kQuads * kQuadTokens][kWarps], int warp) const {
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
      if (threadIdx.x % 32 < kQuadTokens)
        squares[q * kQuadTokens + threadIdx.x % 32][warp] = squares_[q];
    }
  }

 private:
  const Quad* from_;
  float squares_[kQuads] = {};
};

// Adds the warp's patches to its `sums`, which are [strip][token][row].
template <class P, int kTokens, class Source>
__device__ void multiply(const Matvec& args, const Part& part, const Patches& patches,
                         Source& source, PatchQueue& queue, float* sums) {
  for (int index = 0; index < patches.count;) {
    const int first_strip = of_lane(patches.strip, index);
    const int end = min(index + part.strips - first_strip, patches.count);
    const auto input = source.template take<P>(of_lane(patches.weight, index), first_strip == 0);
    if (end < patches.count) {
      source.find(args, part, patches, end);
      source.start_loading();
    }
    float* of_strip = sums + first_strip * kTokens * kStripRows;
#pragma unroll 1
    for (; index < end; ++index, of_strip += kTokens * kStripRows) {
      input.multiply(queue.front(), part.layout, part.weight.scheme, of_strip);
      queue.pop(index);
    }
  }
}

template <int kCount, class Term>
__device__ float sum_of(const Term& term) {
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i % 4] += term(i);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// With 120 registers, a block of make_quads_kernel fits on the same SM.
template <int kTokens>
__global__ void
#if CUDART_VERSION >= 12040
__maxnreg__(120)
#else
__launch_bounds__(kWarps * 32, 1)
#endif
    packed_matvec_kernel(const __grid_constant__ Matvec args,
                         const __grid_constant__ MatvecPlan plan) {
  extern __shared__ uint4 shared[];
  __shared__ Barrier barriers[kWarps][kMostWarpSlots];
  __shared__ alignas(16) float squares_of[kTokens][kWarps];
  int which = 0;
#pragma unroll
  for (int i = 1; i < kMostParts; ++i) which += blockIdx.x >= plan.first_block[i];
  const Part& part = plan.parts[which];
  const DeviceMatrix& weight = part.weight;
  // The last block goes back, to have as many strips as the others.
  const int own_strip = (blockIdx.x - plan.first_block[which]) * part.strips;
  const int first_strip = min(own_strip, weight.strips() - part.strips);
  const int warp = uniform(threadIdx.x / 32);
  const int warp_sums = part.strips * kTokens * kStripRows;
  auto* sums = kept_at_hand(reinterpret_cast<float*>(shared));
  auto* slots = reinterpret_cast<std::byte*>(sums + kWarps * warp_sums);
  Patches patches(part, warp);
  PatchQueue queue(part, plan.bulk, slots + warp * part.slots * part.layout.patch,
                   kept_at_hand(barriers[warp]));
  const auto start_fetching = [&] {
    let_next_start();
    const Choice choice = choice_at(args, blockIdx.y + patches.term);
    queue.start(patches, weight.of_expert(choice.expert) + part.layout.offset(first_strip, 0));
    if (args.chosen.summed) patches.weight = choice.weight;
  };
  if (!args.chosen.fresh) start_fetching();

  std::conditional_t<kTokens == 1, OneToken, SomeQuads<ceil_div(kTokens, +kQuadTokens)>> source;
  source.find(args, part, patches, 0);
  if (kTokens == 1 && args.norm && threadIdx.x * 32 < weight.cols)
    prefetch(args.norm + threadIdx.x * 32);
#pragma unroll 1
  for (int i = threadIdx.x % 32; i < warp_sums; i += 32) sums[warp * warp_sums + i] = 0;
  __syncwarp();

  // Each team has a thread for each row, and the teams share out the tokens.
  const int rows = part.strips * kStripRows;
  const int team_size = round_up(rows, 32);
  const int teams = kTokens == 1 ? 1 : quotient(kWarps * 32, team_size);
  const int team = kTokens == 1 ? warp * 32 >= rows : quotient(warp * 32, team_size);
  const int tokens = team < teams ? min(args.tokens - blockIdx.z * kTokens, kTokens) : 0;
  const int mine = threadIdx.x - team * team_size;
  const int row = first_strip * kStripRows + mine;
  const Result result(args, weight, mine < rows && row >= own_strip * kStripRows ? row : INT_MAX,
                      blockIdx.z * kTokens + team, team < tokens);
  float bias = args.chosen.fresh ? 0 : result.bias(args);
  wait_for_previous();

  source.start_loading();
  float residual = result.residual(args);
  if (args.chosen.fresh) {
    start_fetching();
    bias = result.bias(args);
  }
  with_patch(weight.scheme, [&]<class P>(P) {
    multiply<P, kTokens>(args, part, patches, source, queue, sums + warp * warp_sums);
  });
  if (args.norm) source.store_squares(squares_of, warp);
  __syncthreads();

  const int at = min(mine, rows - 1);
  sums += at / kStripRows * kTokens * kStripRows + at % kStripRows;
#pragma unroll 1
  for (int t = team; t < tokens; t += teams) {
    const float total =
        sum_of<kWarps>([&](int from) { return sums[from * warp_sums + t * kStripRows]; });
    const float squares = sum_of<kWarps>([&](int from) { return squares_of[t][from]; });
    const Result of_token = result.further(args, t - team);
    if (t > team) residual = of_token.residual(args);
    of_token.finish(args, total, squares, bias + residual);
    if (kTokens == 1) break;
  }
}

}  // namespace

void packed_matvec(const Launch& launch, std::span<const DeviceMatrix> parts, const Matvec& args) {
  const MatvecPlan plan = plan_matvec(launch.gpu, parts, args);
  const dim3 grid(plan.blocks, args.chosen.summed ? 1 : args.chosen.count,
                  ceil_div(args.tokens, plan.tokens));
  if (plan.tokens > 1) {
    start_small(launch, make_quads_kernel,
                dim3(parts.front().patches_across(), grid.z * plan.tokens / kQuadTokens),
                kQuadTokens * 32, args, parts.front().cols);
  }
  const auto kernel = plan.tokens == 1             ? packed_matvec_kernel<1>
                      : plan.tokens == kQuadTokens ? packed_matvec_kernel<kQuadTokens>
                                                   : packed_matvec_kernel<kFewTokens>;
  start_large(launch, kernel, grid, kWarps * 32, plan.shared_bytes, args, plan);
}

}  // namespace pd::cuda
