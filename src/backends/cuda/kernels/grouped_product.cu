// Each expert times the tokens that visit it. A block takes one group of visits and 128 rows of its
// expert. The tokens wait in shared memory, 256 columns at a time, while each warp turns two
// patches into 16-bit numbers in its registers.

#include <cuda_pipeline_primitives.h>

#include "backends/cuda/kernels/coded_patch.cuh"
#include "backends/cuda/kernels/experts.h"

namespace pd::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kWarpStrips = 2;
constexpr int kBlockRows = kWarps * kWarpStrips * kStripRows;

// Both give a lane's eight weights of a group, in row g + 8 * `lower`.
template <class P, class T>
class Operand {
 public:
  __device__ Operand(const DeviceMatrix& weight, int strip, int across)
      : patch_(weight, strip, across) {}
  __device__ uint4 operator()(int group, int lower, const DeviceMatrix& weight) const {
    return narrowed<T>(patch_.weights(group, lower, weight.scheme));
  }

 private:
  P patch_;
};

template <class T>
class Operand<T, T> {
 public:
  __device__ Operand(const DeviceMatrix& /*weight*/, int strip, int across)
      : row_(strip * kStripRows + threadIdx.x % 32 / 4),
        col_(across * kPatchCols + threadIdx.x % 4 * kPad) {}
  __device__ uint4 operator()(int group, int lower, const DeviceMatrix& weight) const {
    const std::size_t row = min(row_ + 8 * lower, weight.rows - 1);
    const int col = col_ + group * kGroupCols;
    const T* from = reinterpret_cast<const T*>(weight.data) + row * weight.cols + col;
    return col < weight.cols ? __ldg(reinterpret_cast<const uint4*>(from)) : uint4();
  }

 private:
  int row_;
  int col_;
};

// The padding of both spreads a warp's accesses over the banks.
template <class T>
using Inputs = T[kGroupVisits][kPatchCols + 32];
using Sums = float[kGroupVisits][kBlockRows + 4];

__device__ DeviceMatrix expert_of(const GroupedProduct& args, const VisitGroup& group) {
  DeviceMatrix weight = args.weight;
  weight.data += group.expert * weight.expert_bytes;
  return weight;
}

// Stores the results of two adjacent rows, from an even one.
template <class T>
__device__ void store_rows(const GroupedProduct& args, int expert, std::size_t visit, int row,
                           float2 sums) {
  const auto store = [&](std::size_t at, float value) {
    if (args.out_type == DType::kF32) {
      static_cast<float*>(args.out)[at] = value;
    } else {
      static_cast<T*>(args.out)[at] = value;
    }
  };
  const int first = args.weight.out_of(row);
  const int second = args.weight.out_of(row + 1);
  if (args.bias) {
    sums.x += args.bias[expert * args.width + first];
    sums.y += args.bias[expert * args.width + second];
  }
  if (args.activates && inputs_of(args.activation) == 1) {
    store_pair(args.out_type, args.out, visit * args.width + row,
               activated(args.activation, 0, sums.x), activated(args.activation, 0, sums.y));
  } else if (args.activates) {
    store((visit * args.width + row) / 2, activated(args.activation, sums.x, sums.y));
  } else if (args.weight.out_step == 1) {
    store_pair(args.out_type, args.out, visit * args.width + first, sums.x, sums.y);
  } else {
    store(visit * args.width + first, sums.x);
    store(visit * args.width + second, sums.y);
  }
}

// The grid is [blocks of rows][groups]. P is the type of a patch, or T for plain weights.
template <class P, class T>
__global__ void __launch_bounds__(kWarps * 32, 3) grouped_kernel(const GroupedProduct args) {
  static_assert(sizeof(Sums) <= sizeof(Inputs<T>));
  __shared__ alignas(16) Inputs<T> inputs;
  __shared__ int visits[kGroupVisits];
  __shared__ int sources[kGroupVisits];
  const VisitGroup group = args.groups.groups[blockIdx.y];
  if (group.count == 0) return;
  const DeviceMatrix weight = expert_of(args, group);
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int g = lane / 4;
  const int t = lane % 4;
  if (threadIdx.x < group.count) {
    visits[threadIdx.x] = args.groups.visits[group.first + threadIdx.x];
    sources[threadIdx.x] = visits[threadIdx.x] / args.visits_per_row;
  }
  const auto strip = [&](int s) {
    return min(static_cast<int>(blockIdx.x * kWarps + warp) * kWarpStrips + s, weight.strips() - 1);
  };

  // Inputs past the group's count are whatever was there: each only reaches its own sums.
  float sums[kWarpStrips][kGroupVisits / 8][4] = {};
  for (int across = 0; across < weight.patches_across(); ++across) {
    __syncthreads();
    const int col = across * kPatchCols + lane * kPad;
    const T* x = static_cast<const T*>(args.x) + min(col, weight.cols - kPad);
    for (int i = warp; i < group.count; i += kWarps) {
      fetch_or_zero(&inputs[i][lane * kPad], x + std::size_t{1} * sources[i] * weight.cols,
                    col < weight.cols);
    }
    __pipeline_commit();
    const Operand<P, T> operands[kWarpStrips] = {{weight, strip(0), across},
                                                 {weight, strip(1), across}};
    __pipeline_wait_prior(0);
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kPatchGroups; ++j) {
      uint4 a[kWarpStrips][2];
#pragma unroll
      for (int i = 0; i < 2 * kWarpStrips; ++i) a[i / 2][i % 2] = operands[i / 2](j, i % 2, weight);
#pragma unroll
      for (int first = 0; first < kGroupVisits / 8; first += 2) {
        if (first > 0 && first * 8 >= group.count) break;
#pragma unroll
        for (int n = first; n < first + 2; ++n) {
          const uint4 b =
              *reinterpret_cast<const uint4*>(&inputs[n * 8 + g][j * kGroupCols + t * kPad]);
#pragma unroll
          for (int s = 0; s < kWarpStrips; ++s) {
            mma<T>(sums[s][n], a[s][0].x, a[s][1].x, a[s][0].y, a[s][1].y, b.x, b.y);
            mma<T>(sums[s][n], a[s][0].z, a[s][1].z, a[s][0].w, a[s][1].w, b.z, b.w);
          }
        }
      }
    }
  }

  __syncthreads();
  Sums& all = *reinterpret_cast<Sums*>(inputs);
#pragma unroll
  for (int s = 0; s < kWarpStrips; ++s) {
#pragma unroll
    for (int i = 0; i < kGroupVisits / 2; ++i) {
      all[i / 4 * 8 + 2 * t + i % 2][(warp * kWarpStrips + s) * kStripRows + i % 4 / 2 * 8 + g] =
          sums[s][i / 4][i % 4];
    }
  }
  __syncthreads();
  const int mine = 2 * threadIdx.x % kBlockRows;
  const int row = blockIdx.x * kBlockRows + mine;
  if (row >= weight.rows) return;
  for (int i = 2 * threadIdx.x / kBlockRows; i < group.count; i += 2 * kWarps * 32 / kBlockRows)
    store_rows<T>(args, group.expert, visits[i], row, *reinterpret_cast<float2*>(&all[i][mine]));
}

// f32 stays off the tensor cores, which would round it. The grid is [pairs of rows, a warp for
// each][groups].
__global__ void grouped_f32_kernel(const GroupedProduct args) {
  const VisitGroup group = args.groups.groups[blockIdx.y];
  const DeviceMatrix weight = expert_of(args, group);
  const int row = 2 * (blockIdx.x * kWarps + threadIdx.x / 32);
  if (row >= weight.rows) return;
  const float* rows =
      reinterpret_cast<const float*>(weight.data) + std::size_t{1} * row * weight.cols;
  for (int i = 0; i < group.count; ++i) {
    const std::size_t visit = args.groups.visits[group.first + i];
    const float* x = static_cast<const float*>(args.x) + visit / args.visits_per_row * weight.cols;
    float2 sums = {};
    for (int col = threadIdx.x % 32; col < weight.cols; col += 32)
      sums = {sums.x + rows[col] * x[col], sums.y + rows[weight.cols + col] * x[col]};
    sums = {warp_sum(sums.x), warp_sum(sums.y)};
    if (threadIdx.x % 32 == 0) store_rows<float>(args, group.expert, visit, row, sums);
  }
}

}  // namespace

void grouped_product(const Launch& launch, const GroupedProduct& args) {
  const auto run = [&](auto kernel, int block_rows) {
    start(launch, kernel, dim3(ceil_div(args.weight.rows, block_rows), args.groups.count),
          kWarps * 32, 0, args);
  };
  with_type(args.weight.type, [&]<class T>(T) {
    if constexpr (std::is_same_v<T, float>) {
      run(grouped_f32_kernel, 2 * kWarps);
    } else if (args.weight.packed) {
      with_patch(args.weight.scheme,
                 [&]<class P>(PatchType<P>) { run(grouped_kernel<P, T>, kBlockRows); });
    } else {
      run(grouped_kernel<T, T>, kBlockRows);
    }
  });
}

}  // namespace pd::cuda
