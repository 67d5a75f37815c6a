#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "backends/cuda/kernels/kernels.h"
#include "backends/cuda/resources.h"

namespace pd::cuda {

constexpr unsigned kAllLanes = 0xFFFFFFFF;

template <class... Args>
void start(const Launch& launch, void (*kernel)(Args...), dim3 grid, int threads,
           std::size_t shared_bytes, const std::type_identity_t<Args>&... args) {
  cudaLaunchAttribute overlap = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {grid,          dim3(threads), shared_bytes,
                                     launch.stream, &overlap,      launch.overlap ? 1U : 0U};
  check(cudaLaunchKernelEx(&config, kernel, args...));
}

// Kernels can share an SM only if they divide its memory alike between cache and shared memory.
template <class Kernel>
void share_sms(Kernel kernel) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 25));
}

// Calls `use` with a value of the C++ type for `type`.
template <class Use>
void with_type(DType type, const Use& use) {
  if (type == DType::kF32) use(float());
  if (type == DType::kF16) use(half());
  if (type == DType::kBF16) use(nv_bfloat16());
}

// With Launch::overlap, a kernel starts once the one before it has called let_next_start. Until it
// calls wait_for_previous it may write nothing, and read only what the step does not change.
__device__ inline void let_next_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ inline void wait_for_previous() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline float warp_sum(float value) {
#pragma unroll
  for (int offset = 16; offset > 0; offset /= 2) value += __shfl_xor_sync(kAllLanes, value, offset);
  return value;
}

// Every thread gets the same result, combined in a fixed order. Needs whole warps.
template <class T, class Combine>
__device__ T block_reduce(T value, T neutral, const Combine& combine) {
  __shared__ T of_warps[32];
  const auto across_warp = [&] {
#pragma unroll
    for (int offset = 16; offset > 0; offset /= 2) {
      value = combine(value, __shfl_xor_sync(kAllLanes, value, offset));
    }
  };
  across_warp();
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  value = threadIdx.x % 32 < blockDim.x / 32 ? of_warps[threadIdx.x % 32] : neutral;
  across_warp();
  return value;
}

__device__ inline float block_sum(float value) {
  return block_reduce(value, 0.0F, [](float a, float b) { return a + b; });
}

// `index` is even.
__device__ inline void store_pair(DType type, void* to, std::size_t index, float low, float high) {
  if (type == DType::kF32) static_cast<float2*>(to)[index / 2] = {low, high};
  if (type == DType::kF16) static_cast<half2*>(to)[index / 2] = __floats2half2_rn(low, high);
  if (type == DType::kBF16)
    static_cast<nv_bfloat162*>(to)[index / 2] = __floats2bfloat162_rn(low, high);
}

// kPad numbers, moved with 16-byte instructions.
template <class T>
struct alignas(16) Chunk {
  T at[kPad];
};

__device__ inline float silu(float x) { return x / (1 + __expf(-x)); }

}  // namespace pd::cuda
