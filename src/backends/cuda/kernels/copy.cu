#include "backends/cuda/kernels/common.cuh"
#include "backends/cuda/kernels/copy.h"

namespace pd::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void copy_kernel(const uint4* from, uint4* to, std::size_t count) {
  const std::size_t i = std::size_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i < count) to[i] = __ldcv(from + i);
}

}  // namespace

void copy_by_kernel(cudaStream_t stream, const std::byte* from, std::byte* to, std::size_t bytes) {
  const std::size_t count = ceil_div(bytes, sizeof(uint4));
  start({stream}, copy_kernel, ceil_div<std::size_t>(count, kThreads), kThreads, 0,
        reinterpret_cast<const uint4*>(from), reinterpret_cast<uint4*>(to), count);
}

}  // namespace pd::cuda
