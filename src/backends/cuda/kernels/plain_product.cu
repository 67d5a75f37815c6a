// Plain weights times several tokens, where cuBLASLt cannot serve: for experts, and for a part of a
// projection. A block takes one group of visits and 128 rows. The tokens wait in shared memory, 256
// columns at a time, and the weights go straight into registers.

#include <cuda_pipeline_primitives.h>

#include "backends/cuda/kernels/product.cuh"

namespace pd::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kWarpStrips = 2;
constexpr int kBlockRows = kWarps * kWarpStrips * kStripRows;
constexpr int kStageCols = 256;

template <class T>
__device__ const T* row_of(const DeviceMatrix& weight, int expert, int row) {
  return reinterpret_cast<const T*>(weight.of_expert(expert)) +
         std::size_t{1} * min(row, weight.rows - 1) * weight.cols;
}

// The grid is [blocks of rows][groups]. A sum does not care for the order of its terms, so each
// lane takes 16 adjacent bytes of a row instead of the scattered ones that mma suggests.
template <class T>
__global__ void __launch_bounds__(kWarps * 32, 3) plain_product_kernel(const Product args) {
  // The padding spreads a warp's reads over the banks.
  __shared__ alignas(16) T inputs[kPlainVisits][kStageCols + 32];
  __shared__ int visits[kPlainVisits];
  begin_product(args);
  wait_for_previous();
  const VisitGroup group = group_at(args, blockIdx.y, kPlainVisits);
  if (group.count == 0) return;
  const DeviceMatrix& weight = args.weight;
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int g = lane / 4;
  const int t = lane % 4;
  if (threadIdx.x < group.count) visits[threadIdx.x] = visit_at(args, group, threadIdx.x);
  const auto row = [&](int s) -> int {
    return ((blockIdx.x * kWarps + warp) * kWarpStrips + s) * kStripRows + 2 * g;
  };

  // Inputs past the group's count are whatever was there: each only reaches its own sums.
  float sums[kWarpStrips][kPlainVisits / 8][4] = {};
  for (int first_col = 0; first_col < weight.cols; first_col += kStageCols) {
    __syncthreads();
    const int fetched = first_col + lane * kPad;
    const T* x = static_cast<const T*>(args.x) + min(fetched, weight.cols - kPad);
    for (int i = warp; i < group.count; i += kWarps) {
      const std::size_t token = visits[i] / args.visits_per_row;
      fetch_or_zero(&inputs[i][lane * kPad], x + token * weight.cols, fetched < weight.cols);
    }
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();
#pragma unroll
    for (int col = 0; col < kStageCols; col += 4 * kPad) {
      const int mine = first_col + col + t * kPad;
      uint4 a[kWarpStrips][2];
#pragma unroll
      for (int i = 0; i < 2 * kWarpStrips; ++i) {
        const T* from = row_of<T>(weight, group.expert, row(i / 2) + i % 2) + mine;
        a[i / 2][i % 2] =
            mine < weight.cols ? __ldg(reinterpret_cast<const uint4*>(from)) : uint4();
      }
#pragma unroll
      for (int n = 0; n < kPlainVisits / 8; ++n) {
        if (n > 0 && n % 2 == 0 && n * 8 >= group.count) break;
        const uint4 b = *reinterpret_cast<const uint4*>(&inputs[n * 8 + g][col + t * kPad]);
#pragma unroll
        for (int s = 0; s < kWarpStrips; ++s) {
          mma<T>(sums[s][n], a[s][0].x, a[s][1].x, a[s][0].y, a[s][1].y, b.x, b.y);
          mma<T>(sums[s][n], a[s][0].z, a[s][1].z, a[s][0].w, a[s][1].w, b.z, b.w);
        }
      }
    }
  }

#pragma unroll
  for (int s = 0; s < kWarpStrips; ++s) {
    const RowPair<T> rows(args, group.expert, row(s));
#pragma unroll
    for (int i = 0; i < kPlainVisits / 4; ++i) {
      if (const int token = i / 2 * 8 + 2 * t + i % 2; token < group.count)
        rows.finish(args, visits[token], sums[s][i / 2][i % 2], sums[s][i / 2][2 + i % 2]);
    }
  }
}

// f32 stays off the tensor cores, which would round it. The grid is [pairs of rows, a warp for
// each][groups].
__global__ void f32_product_kernel(const Product args) {
  begin_product(args);
  wait_for_previous();
  const VisitGroup group = group_at(args, blockIdx.y, kPlainVisits);
  const DeviceMatrix& weight = args.weight;
  const int row = 2 * (blockIdx.x * kWarps + threadIdx.x / 32);
  if (row >= weight.rows) return;
  const float* first = row_of<float>(weight, group.expert, row);
  const float* second = row_of<float>(weight, group.expert, row + 1);
  const RowPair<float> rows(args, group.expert, row);
  for (int i = 0; i < group.count; ++i) {
    const std::size_t visit = visit_at(args, group, i);
    const float* x = static_cast<const float*>(args.x) + visit / args.visits_per_row * weight.cols;
    float2 sums = {};
    for (int col = threadIdx.x % 32; col < weight.cols; col += 32)
      sums = {sums.x + first[col] * x[col], sums.y + second[col] * x[col]};
    sums = {warp_sum(sums.x), warp_sum(sums.y)};
    if (threadIdx.x % 32 == 0) rows.finish(args, visit, sums.x, sums.y);
  }
}

}  // namespace

void plain_product(const Launch& launch, const Product& args) {
  const int groups = args.groups.groups ? args.groups.count : ceil_div(args.tokens, kPlainVisits);
  const auto run = [&](auto kernel, int block_rows) {
    start(launch, kernel, dim3(ceil_div(args.weight.rows, block_rows), groups), kWarps * 32, 0,
          args);
  };
  if (args.weight.type == DType::kF32) run(f32_product_kernel, 2 * kWarps);
  if (args.weight.type == DType::kF16) run(plain_product_kernel<half>, kBlockRows);
  if (args.weight.type == DType::kBF16) run(plain_product_kernel<nv_bfloat16>, kBlockRows);
}

}  // namespace pd::cuda
