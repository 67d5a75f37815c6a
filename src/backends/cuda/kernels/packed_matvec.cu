// A few tokens times packed weights. A block takes some strips, and has an SM to itself: if two
// could share one, some SMs would get two and others none. Its warps
// share out their patches, column by column, and each keeps a ring of them on their way into shared
// memory, from before the input even exists. A layer is several such kernels of a few microseconds,
// so all that can be worked out before the wait is.

#include "backends/cuda/kernels/matvec.cuh"
#include "backends/cuda/kernels/matvec_plan.h"
#include "backends/cuda/kernels/patch_input.cuh"
#include "backends/cuda/kernels/pipeline.cuh"

namespace pd::cuda {
namespace {

using Part = MatvecPlan::Part;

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

  __device__ Patches(const Part& part, unsigned warp, unsigned warps) {
    const int first = warp * part.patches / warps;
    count = (warp + 1) * part.patches / warps - first;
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

// The input's column for a patch. Tokens past the last repeat it, and groups past the last repeat
// that, to be cleared before use.
template <int kTokens>
struct Column {
  LaneNumbers x[kTokens];
  LaneNumbers gains;
  int offset;  // within the token's input
  bool real;

  __device__ void find(const Matvec& args, const Part& part, const Patches& patches, int index) {
    const int first =
        of_lane(patches.across, index) * kPatchCols + threadIdx.x % 32 / 4 * kGroupCols;
    const int col = min(first, part.weight.cols - kGroupCols) + threadIdx.x % 4 * 2;
    real = first < part.weight.cols;
    offset = (blockIdx.y + of_lane(patches.term, index)) * args.chosen.x_step + col;
    gains = args.norm ? LaneNumbers(args.norm + col) : LaneNumbers(1.0F);
  }

  __device__ void load(const Matvec& args) {
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const int token = kTokens == 1 ? blockIdx.z : min(blockIdx.z * kTokens + t, args.tokens - 1);
      x[t] = LaneNumbers(args.x + (token * args.x_step + offset));
    }
  }
};

// Adds the warp's patches to its `sums`, which are [strip][token][row]. The warp that has a
// column's first patch counts its squares.
template <class P, int kTokens>
__device__ void multiply(const Matvec& args, const Part& part, const Patches& patches,
                         Column<kTokens> column, PatchQueue& queue, float* sums,
                         float (&squares)[kTokens]) {
  const int lane = threadIdx.x % 32;
  for (int index = 0; index < patches.count;) {
    const int first_strip = of_lane(patches.strip, index);
    const int end = min(index + part.strips - first_strip, patches.count);
    const float weight = of_lane(patches.weight, index);
    PatchInput<P> inputs[kTokens];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      float2 more = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float2& x = column.x[t].at[i];
        more = {more.x + x.x * x.x, more.y + x.y * x.y};
        x = {x.x * column.gains.at[i].x, x.y * column.gains.at[i].y};
      }
      squares[t] += first_strip == 0 && column.real ? more.x + more.y : 0;
      inputs[t] = PatchInput<P>(column.x[t], column.real, weight);
    }
    const auto load_next = [&] {
      column.find(args, part, patches, end);
      column.load(args);
    };
    // Several tokens leave no registers for loading early.
    if (kTokens == 1 && end < patches.count) load_next();

    // Lanes 0 and 1 of each four end with a row each.
    float* mine = sums + first_strip * kTokens * kStripRows + lane / 4 * 2 + lane % 2;
#pragma unroll 1
    for (; index < end; ++index, mine += kTokens * kStripRows) {
      float2 products[kTokens];
      PatchInput<P>::times(inputs, queue.front(), part.layout, part.weight.scheme, products);
      queue.pop(index);
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        const auto [even, odd] = products[t];
        float sum = (lane % 2 == 1 ? odd : even) +
                    __shfl_xor_sync(kAllLanes, lane % 2 == 1 ? even : odd, 1);
        sum += __shfl_xor_sync(kAllLanes, sum, 2);
        if (lane % 4 < 2) mine[t * kStripRows] += sum;
      }
    }
    if (kTokens > 1 && index == patches.count) break;
    if (kTokens > 1) load_next();
  }
}

template <int kCount, class Term>
__device__ float sum_of(const Term& term) {
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i % 4] += term(i);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

template <int kTokens, int kWarps = matvec_warps(kTokens)>
__global__ void __launch_bounds__(kWarps * 32, 1)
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
  Patches patches(part, warp, kWarps);
  PatchQueue queue(part, plan.bulk, slots + warp * part.slots * part.layout.patch,
                   kept_at_hand(barriers[warp]));
  const auto start_fetching = [&] {
    let_next_start();
    const Choice choice = choice_at(args, blockIdx.y + patches.term);
    queue.start(patches, weight.data + choice.expert * weight.expert_bytes +
                             part.layout.offset(first_strip, 0));
    if (args.chosen.summed) patches.weight = choice.weight;
  };
  if (!args.chosen.fresh) start_fetching();

  Column<kTokens> column;
  column.find(args, part, patches, 0);
  if (args.norm && threadIdx.x * 32 < weight.cols) prefetch(args.norm + threadIdx.x * 32);
#pragma unroll 1
  for (int i = threadIdx.x % 32; i < warp_sums; i += 32) sums[warp * warp_sums + i] = 0;
  __syncwarp();
  const int rows = part.strips * kStripRows;
  const int row = first_strip * kStripRows + threadIdx.x;
  const Result result(args, weight,
                      threadIdx.x < rows && row >= own_strip * kStripRows ? row : INT_MAX);
  float bias = args.chosen.fresh ? 0 : result.bias(args);
  const auto is_token = [&](int t) {
    return kTokens == 1 || blockIdx.z * kTokens + t < args.tokens;
  };
  wait_for_previous();

  column.load(args);
  float residuals[kTokens];
#pragma unroll
  for (int t = 0; t < kTokens; ++t)
    residuals[t] = is_token(t) ? result.residual(args, blockIdx.z * kTokens + t) : 0;
  if (args.chosen.fresh) {
    start_fetching();
    bias = result.bias(args);
  }
  float squares[kTokens] = {};
  with_patch(weight.scheme, [&]<class P>(P) {
    multiply<P>(args, part, patches, column, queue, sums + warp * warp_sums, squares);
  });
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    if (args.norm) squares[t] = warp_sum(squares[t]);
    if (threadIdx.x % 32 == 0) squares_of[t][warp] = squares[t];
  }
  __syncthreads();
  if (warp * 32 >= rows) return;

  const int at = min(threadIdx.x, rows - 1);
  sums += at / kStripRows * kTokens * kStripRows + at % kStripRows;
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    const float total =
        sum_of<kWarps>([&](int from) { return sums[from * warp_sums + t * kStripRows]; });
    const float all_squares = sum_of<kWarps>([&](int from) { return squares_of[t][from]; });
    if (is_token(t))
      result.finish(args, blockIdx.z * kTokens + t, total, all_squares, bias + residuals[t]);
  }
}

}  // namespace

void packed_matvec(const Launch& launch, std::span<const DeviceMatrix> parts, const Matvec& args) {
  const MatvecPlan plan = plan_matvec(launch.gpu, parts, args);
  const dim3 grid(plan.blocks, args.chosen.summed ? 1 : args.chosen.count,
                  ceil_div(args.tokens, plan.tokens));
  start_large(launch, plan.tokens > 1 ? packed_matvec_kernel<kFewTokens> : packed_matvec_kernel<1>,
              grid, matvec_warps(plan.tokens) * 32, plan.shared_bytes, args, plan);
}

}  // namespace pd::cuda
