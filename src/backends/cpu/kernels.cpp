// Highway compiles this file, and the -inl.h files that it includes, once for each instruction set.

#include "backends/cpu/kernels.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

// Register tiles need vectors of a fixed size, and the other sets add nothing that fp32 can use.
#define HWY_DISABLED_TARGETS                                                                       \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2 | HWY_ALL_SVE | \
   HWY_NEON_BF16 | HWY_RVV)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels.cpp"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include <hwy/highway.h>

#include "backends/cpu/attention-inl.h"
#include "backends/cpu/product-inl.h"
#include "backends/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pd::cpu::HWY_NAMESPACE {

Kernels kernels() {
  return {.name = HWY_TARGET == HWY_AVX3 ? "AVX-512" : hwy::TargetName(HWY_TARGET),
          .tile_tokens = kTileWidth,
          .stream = stream,
          .pack = pack,
          .multiply = multiply,
          .attend = attend,
          .rms_norm = rms_norm,
          .rotate = rotate,
          .swiglu = swiglu};
}

}  // namespace pd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pd::cpu {

std::vector<Kernels> supported_kernels() {
  struct Target {
    std::int64_t bit;
    Kernels (*make)();  // null if it was not compiled
  };
  std::vector<Kernels> supported;
  for (const Target target :
       {Target{HWY_AVX3, HWY_CHOOSE_AVX3(kernels)}, Target{HWY_AVX2, HWY_CHOOSE_AVX2(kernels)}}) {
    if (target.make && (HWY_SUPPORTED_TARGETS & target.bit) && target.bit != HWY_STATIC_TARGET) {
      supported.push_back(target.make());
    }
  }
  // What the compiler assumes anyway: SSE2 on x86-64, NEON on arm64.
  supported.push_back(HWY_STATIC_DISPATCH(kernels)());
  return supported;
}

}  // namespace pd::cpu
#endif
