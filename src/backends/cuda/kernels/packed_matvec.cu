// One token times packed weights. A block takes some strips, and its warps share out the columns.
// Each keeps a ring of patches on their way into shared memory, from before the input even exists.

#include "backends/cuda/kernels/matvec.cuh"
#include "backends/cuda/kernels/patch_input.cuh"
#include "backends/cuda/kernels/pipeline.cuh"

namespace pd::cuda {
namespace {

// A kernel takes half of an SM, so that the next one's blocks fit beside it, with their patches.
constexpr int kMaxWarps = 16;
constexpr int kMaxStrips = 20;
constexpr int kMaxSlots = 8;
constexpr int kDeclaredShared = 1280;

struct Plan {
  int strips = 1;   // for each block
  int columns = 0;  // of patches: those of all choices, if they are summed
  int slots = 1;    // for each warp
  bool bulk = false;
  PatchLayout layout;
};

struct Column {
  int choice;
  int across;

  __device__ Column(const Matvec& args, int index) : choice(blockIdx.y), across(index) {
    if (!args.chosen.summed) return;
    choice = index / args.weight.patches_across();
    across = index % args.weight.patches_across();
  }
};

// A warp's patches, column by column.
class PatchQueue {
 public:
  __device__ PatchQueue(const Matvec& args, const Plan& plan, int strips, std::byte* slots,
                        Barrier* barriers)
      : args_(args),
        plan_(plan),
        strips_(strips),
        slots_(slots),
        barriers_(barriers),
        copier_(plan.bulk, true) {
    if (threadIdx.x % 32 < plan.slots) barriers[threadIdx.x % 32].init(copier_.arrivals());
    fence_for_async();
    __syncwarp();
#pragma unroll 1
    for (int slot = 0; slot < plan.slots; ++slot) fetch(slot);
  }

  __device__ const std::byte* front() {
    barriers_[at_.slot].wait(at_.parity);
    return slots_ + at_.slot * plan_.layout.patch;
  }

  __device__ void pop() {
    __syncwarp();
    fetch(at_.slot);
    at_.advance(plan_.slots);
  }

 private:
  __device__ void fetch(int slot) {
    if (column_ >= plan_.columns) return;
    if (strip_ == 0) {
      const Column column(args_, column_);
      from_ = weights_of(args_, column.choice) +
              plan_.layout.offset(blockIdx.x * plan_.strips, column.across);
      bytes_ = plan_.layout.size(column.across);
    }
    copier_.start(slots_ + slot * plan_.layout.patch, from_, bytes_, barriers_[slot]);
    copier_.commit(barriers_[slot]);
    from_ += plan_.layout.strip;
    if (++strip_ < strips_) return;
    strip_ = 0;
    column_ += blockDim.x / 32;
  }

  const Matvec& args_;
  const Plan& plan_;
  int strips_;
  std::byte* slots_;
  Barrier* barriers_;
  WeightCopier copier_;
  Cursor at_;
  // The next to fetch.
  int column_ = threadIdx.x / 32;
  int strip_ = 0;
  const std::byte* from_ = nullptr;
  int bytes_ = 0;
};

using StripSums = float[kStripRows];

template <class P>
__global__ void __launch_bounds__(kMaxWarps * 32, 2)
    packed_matvec_kernel(const __grid_constant__ Matvec args, const __grid_constant__ Plan plan) {
  extern __shared__ uint4 shared[];
  __shared__ Barrier barriers[kMaxWarps][kMaxSlots];
  __shared__ float squares_of[kMaxWarps];
  begin_matvec(args);
  const DeviceMatrix& weight = args.weight;
  const int warps = blockDim.x / 32;
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int first_strip = blockIdx.x * plan.strips;
  const int strips = min(plan.strips, weight.strips() - first_strip);
  auto* sums_of = reinterpret_cast<StripSums*>(shared);  // [warp][strip]
  auto* slots = reinterpret_cast<std::byte*>(sums_of + warps * plan.strips);

  LaneNumbers gains(args.norm, Column(args, warp).across, weight.cols);
  PatchQueue queue(args, plan, strips, slots + warp * plan.slots * plan.layout.patch,
                   barriers[warp]);
  for (int i = lane; i < strips * kStripRows; i += 32) sums_of[warp * plan.strips][i] = 0;
  const int rows = strips * kStripRows;
  const int row = row_of_thread(args, first_strip * kStripRows, rows);
  __syncwarp();
  wait_for_previous();

  const auto input_at = [&](int index) {
    const Column column(args, index);
    return LaneNumbers(index < plan.columns ? input_of(args, column.choice) : nullptr,
                       column.across, weight.cols);
  };
  LaneNumbers x = input_at(warp);
  const float addend = addend_of(args, row);
  float squares = 0;
  for (int index = warp; index < plan.columns; index += warps) {
    const float share = args.chosen.summed ? args.chosen.choices[Column(args, index).choice].weight : 1;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      squares += x.at[i].x * x.at[i].x + x.at[i].y * x.at[i].y;
      x.at[i].x *= args.norm ? gains.at[i].x : share;
      x.at[i].y *= args.norm ? gains.at[i].y : share;
    }
    const PatchInput<P> input(x);
    x = input_at(index + warps);
#pragma unroll 1
    for (int s = 0; s < strips; ++s) {
      const float2 more = input.times(queue.front(), plan.layout, weight.scheme);
      queue.pop();
      // Lanes 0 and 1 of each four end with a row each.
      const bool odd = lane % 2 == 1;
      float sum = (odd ? more.y : more.x) + __shfl_xor_sync(kAllLanes, odd ? more.x : more.y, 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);
      if (lane % 4 < 2) sums_of[warp * plan.strips + s][lane / 4 * 2 + lane % 2] += sum;
    }
    gains = LaneNumbers(args.norm, index + warps, weight.cols);
  }
  if (args.norm) squares = warp_sum(squares);
  if (lane == 0) squares_of[warp] = squares;
  __syncthreads();
  if (warp * 32 >= rows) return;

  const int mine = min(threadIdx.x, rows - 1);
  float total = 0;
  squares = 0;
#pragma unroll 8
  for (int from = 0; from < warps; ++from) {
    total += sums_of[from * plan.strips][mine];
    squares += squares_of[from];
  }
  finish_row(args, row, total, squares, addend);
}

}  // namespace

void packed_matvec(const Launch& launch, const Matvec& args) {
  const DeviceMatrix& weight = args.weight;
  const int products = args.chosen.summed ? 1 : args.chosen.count;
  Plan plan = {.columns = weight.patches_across() * args.chosen.count / products,
               .bulk = launch.gpu.hopper,
               .layout = weight.layout()};
  // Without overlap, two blocks of this kernel share an SM instead.
  const int halves = launch.gpu.hopper ? 1 : 2;
  const int half = launch.gpu.hopper ? tune("M_SHARED", launch.gpu.half_shared_bytes())
                                     : launch.gpu.block_shared_bytes / 2;
  const int most_warps = std::clamp(half / (2 * plan.layout.patch + 512), 1, tune("M_WARPS", +kMaxWarps));
  const int turns = ceil_div(plan.columns, most_warps);
  const int warps = ceil_div(plan.columns, turns);
  const int side_by_side = most_warps / warps;
  const int blocks = std::max(halves * side_by_side * launch.gpu.multiprocessors / products, 1);
  const int most_strips = std::min(kMaxStrips, 2 * warps);
  plan.strips = ceil_div(weight.strips(), blocks * ceil_div(weight.strips(), blocks * most_strips));

  const int sums = warps * plan.strips * sizeof(StripSums);
  const int room = (half + 1024) / side_by_side - 1024 - kDeclaredShared - sums;
  plan.slots =
      std::clamp(room / (warps * plan.layout.patch), 1, std::min(kMaxSlots, turns * plan.strips));
  with_patch(weight.scheme, [&]<class P>(P) {
    start_large(launch, packed_matvec_kernel<P>,
                dim3(ceil_div(weight.strips(), plan.strips), products), warps * 32,
                sums + warps * plan.slots * plan.layout.patch, args, plan);
  });
}

}  // namespace pd::cuda
