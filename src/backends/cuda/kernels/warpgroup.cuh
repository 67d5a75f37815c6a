#pragma once

// The products of sm_90a, in which four warps multiply 64 rows by a matrix in shared memory. They
// run in the background. Each warp has 16 rows, with its lanes as for mma.

#include "backends/cuda/kernels/common.cuh"

namespace pd::cuda {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWarpgroups = true;
#else
constexpr bool kHasWarpgroups = false;
#endif

constexpr int kWarpgroupThreads = 128;

// A matrix in shared memory is lines of 128 bytes, from a multiple of kSwizzleBytes. The 16-byte
// pieces of a line are swizzled, so that the same piece of eight lines lies in different banks.
constexpr int kLineBytes = 128;
constexpr int kSwizzleBytes = 8 * kLineBytes;
__device__ inline int swizzled(int line, int piece) {
  return line * kLineBytes + (piece ^ line % 8) * 16;
}

// The block's dynamic shared memory, which must have kSwizzleBytes to spare.
__device__ inline std::byte* aligned_shared() {
  extern __shared__ uint4 shared[];
  return reinterpret_cast<std::byte*>(shared) + (-shared_address(shared)) % kSwizzleBytes;
}

// Describes such a matrix. If it is read transposed, it is 64 lines for each 64 columns.
__device__ inline std::uint64_t describe_matrix(const std::byte* first) {
  constexpr std::uint64_t kLayout =
      1ULL << 62 | std::uint64_t{kSwizzleBytes / 16} << 32 | 64 * kLineBytes / 16 << 16;
  return kLayout | (shared_address(first) & 0x3FFFF) / 16;
}

// With these two, a warpgroup that only fetches hands registers to those that compute.
template <int kLeft>
__device__ void give_up_registers() {
  if constexpr (kHasWarpgroups) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kLeft));
}

template <int kInAll>
__device__ void take_registers() {
  if constexpr (kHasWarpgroups) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kInAll));
}

// Products go between these two. Until they are waited for, their registers must be left alone.
__device__ inline void begin_products() {
  if constexpr (kHasWarpgroups) asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void commit_products() {
  if constexpr (kHasWarpgroups) asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

__device__ inline void wait_for_products() {
  if constexpr (kHasWarpgroups) asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Keeps the compiler from moving any use of these registers past this point.
template <class Number, int kCount>
__device__ void pin(Number (&registers)[kCount][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) {
    if constexpr (std::is_same_v<Number, float>) {
      asm volatile("" : "+f"(registers[i / 4][i % 4])::"memory");
    } else {
      asm volatile("" : "+r"(registers[i / 4][i % 4])::"memory");
    }
  }
}

// An instruction names each of its registers, so each width is spelt out.
#define PD_SUMS_8(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define PD_SUMS_16(n) PD_SUMS_8(n), PD_SUMS_8(n + 1)
#define PD_SUMS_32(n) PD_SUMS_16(n), PD_SUMS_16(n + 2)
#define PD_SUMS_64(n) PD_SUMS_32(n), PD_SUMS_32(n + 4)
#define PD_SUMS_96(n) PD_SUMS_64(n), PD_SUMS_32(n + 8)
#define PD_SUMS_128(n) PD_SUMS_64(n), PD_SUMS_64(n + 8)
#define PD_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define PD_NAMES_32 PD_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define PD_NAMES_64 PD_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define PD_NAMES_96 PD_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define PD_NAMES_128 PD_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define PD_PRODUCT_OF(type, cols, inputs)                                                \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #cols "k16.f32." type "." type        \
               " {" PD_NAMES_##cols "}, " inputs ";"                                     \
               : PD_SUMS_##cols(0)                                                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kAdds ? 1 : 0), \
                 "n"(kTransposed ? 1 : 0))
#define PD_PRODUCT(cols, inputs)                                                              \
  if constexpr (kCols == cols && std::is_same_v<T, half>) PD_PRODUCT_OF("f16", cols, inputs); \
  if constexpr (kCols == cols && !std::is_same_v<T, half>) PD_PRODUCT_OF("bf16", cols, inputs)

// c[64][kCols] (+)= a[64][16] * b, with `c` as the results of mma for each 8 columns. The lines of
// `b` are its columns, or its rows if it is transposed.
template <class T, int kCols, bool kAdds = true, bool kTransposed = false>
__device__ void warpgroup_mma(float (*c)[4], const unsigned (&a)[4], std::uint64_t b) {
  static_assert(kCols == 16 || (kCols % 32 == 0 && kCols <= 128));
  if constexpr (kHasWarpgroups) {
    PD_PRODUCT(16, "{%8,%9,%10,%11}, %12, %13, 1, 1, %14");
    PD_PRODUCT(32, "{%16,%17,%18,%19}, %20, %21, 1, 1, %22");
    PD_PRODUCT(64, "{%32,%33,%34,%35}, %36, %37, 1, 1, %38");
    PD_PRODUCT(96, "{%48,%49,%50,%51}, %52, %53, 1, 1, %54");
    PD_PRODUCT(128, "{%64,%65,%66,%67}, %68, %69, 1, 1, %70");
  }
}

// Likewise for 64 columns of f16, with `a` in shared memory too.
template <bool kAdds>
__device__ void warpgroup_mma(float (*c)[4], std::uint64_t a, std::uint64_t b) {
  if constexpr (kHasWarpgroups) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" PD_NAMES_64
                 "}, %32, %33, %34, 1, 1, 0, 0;"
                 : PD_SUMS_64(0)
                 : "l"(a), "l"(b), "n"(kAdds ? 1 : 0));
  }
}

}  // namespace pd::cuda
