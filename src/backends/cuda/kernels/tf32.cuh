#pragma once

// Tensor-core products with the range of f32 and the precision of f16.

#include "backends/cuda/kernels/common.cuh"

namespace pd::cuda {

// The tensor cores would cut the last bits off instead.
__device__ inline float to_tf32(float value) {
  unsigned bits = 0;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return __uint_as_float(bits);
}

// Nearly as good, in one instruction: it adds what the cut takes on average.
__device__ inline float for_tf32(float value) { return value * (1 + 0x1.7p-12F); }

// c[16][8] += a[16][8] * b[8][8]. Both `a` and `c` lie as mma's `c` does, so one product's result
// can go straight into the next. In `b` a lane has rows 2t and 2t + 1 of column g.
__device__ inline void mma_tf32(float (&c)[4], const float (&a)[4], float2 b) {
  const auto bits = [](float value) { return __float_as_uint(value); };
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(bits(a[0])), "r"(bits(a[2])), "r"(bits(a[1])), "r"(bits(a[3])), "r"(bits(b.x)),
        "r"(bits(b.y)));
}

}  // namespace pd::cuda
