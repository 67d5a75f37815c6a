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
  const unsigned attributes = launch.overlap && launch.gpu.hopper ? 1 : 0;
  const cudaLaunchConfig_t config = {grid,          dim3(threads), shared_bytes,
                                     launch.stream, &overlap,      attributes};
  check(cudaLaunchKernelEx(&config, kernel, args...));
}

template <class Kernel>
void share_sms(const Launch& launch, Kernel kernel) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             launch.shared_share));
}

// For a kernel with no weights to fetch, which begins with follow_previous.
template <class... Args>
void start_small(const Launch& launch, void (*kernel)(Args...), dim3 grid, int threads,
                 const std::type_identity_t<Args>&... args) {
  if (launch.overlap) share_sms(launch, kernel);
  start(launch, kernel, grid, threads, 0, args...);
}

// For a kernel that needs more shared memory than a block gets by default. The limit belongs to the
// kernel, and other runners may be launching it, so it is set to the card's own.
template <class... Args>
void start_large(const Launch& launch, void (*kernel)(Args...), dim3 grid, int threads,
                 std::size_t shared_bytes, const std::type_identity_t<Args>&... args) {
  allow_all_shared(reinterpret_cast<const void*>(kernel));
  start(launch, kernel, grid, threads, shared_bytes, args...);
}

// Calls `use` with a value of the C++ type for `type`.
#pragma nv_exec_check_disable
template <class Use>
__host__ __device__ void with_type(DType type, const Use& use) {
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

__device__ inline void follow_previous() {
  let_next_start();
  wait_for_previous();
}

// Counts one of `all` arrivals, after which the last sees what the others wrote before theirs. The
// count is then zero again.
__device__ inline bool arrives_last(unsigned* count, unsigned all) {
  unsigned before = 0;
  asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(count), "r"(all - 1)
               : "memory");
  return before == all - 1;
}

__device__ inline unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Copies 16 bytes into shared memory in the background, or fills them with zeros.
__device__ inline void fetch_or_zero(void* to, const void* from, bool real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(real ? 16 : 0)
               : "memory");
}

// As far as the cache that all SMs share.
__device__ inline void prefetch(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

// Exact for a numerator below 2^20, and far quicker than dividing whole numbers.
__device__ inline int quotient(int above, int below) { return __fdividef(above + 0.5F, below); }

// Tells the compiler that the lanes agree, so that the value needs no register in each.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// The compiler would work a shared address out anew for each use, which is slow from sm_90 on.
template <class T>
__device__ T* kept_at_hand(T* shared) {
  return static_cast<T*>(
      __cvta_shared_to_generic(static_cast<unsigned>(uniform(shared_address(shared)))));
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

// Integers that are in the same order as the floats.
__device__ inline unsigned rank_of(float value) {
  const unsigned bits = __float_as_uint(value + 0.0F);  // -0 is 0
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

__device__ inline float value_of(unsigned rank) {
  return __uint_as_float(rank >> 31 ? rank & 0x7FFFFFFF : ~rank);
}

// `to` is at an even index.
template <class T>
__device__ void store_pair(T* to, float low, float high) {
  if constexpr (std::is_same_v<T, float>) {
    *reinterpret_cast<float2*>(to) = {low, high};
  } else if constexpr (std::is_same_v<T, half>) {
    *reinterpret_cast<half2*>(to) = __floats2half2_rn(low, high);
  } else {
    *reinterpret_cast<nv_bfloat162*>(to) = __floats2bfloat162_rn(low, high);
  }
}

__device__ inline void store_pair(DType type, void* to, std::size_t index, float low, float high) {
  with_type(type, [&]<class T>(T) { store_pair(static_cast<T*>(to) + index, low, high); });
}

// c[16][8] += a[16][16] * b[16][8] on tensor cores, from 16 bits into fp32. With g = lane / 4 and
// t = lane % 4, a lane holds: in a0 and a2, columns 2t and 2t + 8 of row g, and the next of each;
// in a1 and a3, the same of row g + 8; in b0 and b1, those rows of column g; in c, columns 2t and
// 2t + 1 of row g, then of row g + 8.
template <class T = half>
__device__ void mma(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0,
                    unsigned b1) {
  if constexpr (std::is_same_v<T, half>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
  }
}

// Four 8 x 8 matrices; lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed>
__device__ uint4 load_matrices(const void* row) {
  const unsigned address = shared_address(row);
  uint4 m;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address)
                 : "memory");
  }
  return m;
}

template <class T = half>
__device__ unsigned pack_pair(float low, float high) {
  const auto bits = [](const auto& pair) { return *reinterpret_cast<const unsigned*>(&pair); };
  return std::is_same_v<T, half> ? bits(__floats2half2_rn(low, high))
                                 : bits(__floats2bfloat162_rn(low, high));
}

// Both combine the four lanes that hold one row of an mma.
__device__ inline float row_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

__device__ inline float row_sum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

// kPad numbers, moved with 16-byte instructions.
template <class T>
struct alignas(16) Chunk {
  T at[kPad];
};

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// Here and below, the clamps keep a NaN, which fminf would drop.
__device__ inline float squared_relu(float up) { return up < 0 ? 0 : up * up; }

// For the activations with two inputs, as one formula.
__device__ inline float gated(Activation activation, float gate, float up) {
  const bool gelu = activation == Activation::kGelu;
  const bool clamped = activation == Activation::kClampedSilu;
  const float limit = clamped ? kClampedSiluLimit : INFINITY;
  const float slope = gelu ? 1.595769122F : clamped ? kClampedSiluSlope : 1;
  gate = gate > limit ? limit : gate;
  up = (fabsf(up) > limit ? copysignf(limit, up) : up) + (clamped ? 1 : 0);
  return gate * sigmoid(gate * (slope + (gelu ? 0.044715F * slope : 0) * gate * gate)) * up;
}

__device__ inline float activated(Activation activation, float gate, float up) {
  return inputs_of(activation) == 1 ? squared_relu(up) : gated(activation, gate, up);
}

}  // namespace pd::cuda
