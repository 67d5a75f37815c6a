// Highway compiles this file, and the -inl.h files that it includes, once for each instruction set.

#include "backends/cpu/kernels.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__)
#include <sys/sysctl.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#endif

// Register tiles need vectors of a fixed size. Of what the other sets add, the kernels use only the
// byte products, which dot-inl.h reaches by itself.
#define HWY_DISABLED_TARGETS                                                                       \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2 | HWY_ALL_SVE | \
   HWY_NEON_BF16 | HWY_RVV)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels.cpp"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include <hwy/highway.h>

#include "backends/cpu/attention-inl.h"
#include "backends/cpu/int8-inl.h"
#include "backends/cpu/product-inl.h"
#include "backends/cpu/recurrent-inl.h"
#include "backends/cpu/rounding-inl.h"
#include "backends/cpu/stream-inl.h"
#include "backends/cpu/vector-inl.h"

#undef PD_CPU_AMX
#if HWY_TARGET == HWY_AVX3 && defined(__linux__)
#define PD_CPU_AMX
#include "backends/cpu/amx/int8-inl.h"
#include "backends/cpu/amx/product-inl.h"
#include "backends/cpu/amx/stream-inl.h"
#elif HWY_ARCH_ARM_A64 && HWY_TARGET_IS_NEON
#include "backends/cpu/i8mm-inl.h"
#endif

HWY_BEFORE_NAMESPACE();
namespace pd::cpu::HWY_NAMESPACE {

template <class Sums>
Kernels kernels_with(std::string_view name) {
  return {.name = name,
          .lanes = kLanes,
          .stream_tokens = kStreamTokens,
          .tile_tokens = kTileWidth,
          .stream = stream,
          .pack = pack,
          .multiply = multiply,
          .round_inputs = round_inputs<Sums>,
          .multiply_int8 = multiply_int8<Sums>,
          .attend = attend,
          .convolve = convolve,
          .recur = recur,
          .rms_norm = rms_norm,
          .rotate = rotate,
          .activate = activate,
          .gate_by_sigmoid = gate_by_sigmoid,
          .soft_cap = soft_cap,
          .add_scaled = add_scaled,
          .matrix = std::nullopt};
}

// Those of this target that the processor can run, best first.
void add_kernels(std::vector<Kernels>& out) {
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
  constexpr bool kWide = HWY_TARGET == HWY_AVX3;
  std::array<unsigned, 4> flags = {};
  auto& [eax, ebx, ecx, edx] = flags;
  __get_cpuid_count(7, kWide ? 0 : 1, &eax, &ebx, &ecx, &edx);
  if (kWide ? ecx >> 11 & 1 : eax >> 4 & 1) {
#ifdef PD_CPU_AMX
    if (enable_amx()) {
      out.push_back(kernels_with<QuadSums>("amx"));
      out.back().matrix = {amx::pack, amx::multiply, amx::stream, amx::multiply_int8};
    }
#endif
    out.push_back(kernels_with<QuadSums>(kWide ? "avx512_vnni" : "avx2_vnni"));
  }
  out.push_back(kernels_with<PairSums>(kWide ? "avx512" : "avx2"));
#elif defined(PD_CPU_QUAD_SUMS)
#ifdef __linux__
  const bool has_dot_product = ::getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  const bool has_i8mm = ::getauxval(AT_HWCAP2) >> 13 & 1;
#else
  const bool has_dot_product = true;  // as all Apple silicon has
  int has_i8mm = 0;
  std::size_t size = sizeof(has_i8mm);
  ::sysctlbyname("hw.optional.arm.FEAT_I8MM", &has_i8mm, &size, nullptr, 0);
#endif
  if (has_dot_product && has_i8mm) {
    out.push_back(kernels_with<QuadSums>("neon_i8mm"));
    out.back().multiply_int8 = i8mm::multiply;
  }
  if (has_dot_product) out.push_back(kernels_with<QuadSums>("neon_dotprod"));
  out.push_back(kernels_with<PairSums>("neon"));
#else
  out.push_back(kernels_with<PairSums>(HWY_TARGET == HWY_SSE2 ? "sse2" : "portable"));
#endif
}

}  // namespace pd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pd::cpu {

std::vector<Kernels> supported_kernels() {
  struct Target {
    std::int64_t bit;
    void (*add)(std::vector<Kernels>&);  // null if it was not compiled
  };
  std::vector<Kernels> supported;
  for (const Target target : {Target{HWY_AVX3, HWY_CHOOSE_AVX3(add_kernels)},
                              Target{HWY_AVX2, HWY_CHOOSE_AVX2(add_kernels)}}) {
    if (target.add && (HWY_SUPPORTED_TARGETS & target.bit) && target.bit != HWY_STATIC_TARGET) {
      target.add(supported);
    }
  }
  // What the compiler assumes anyway: SSE2 on x86-64, NEON on arm64.
  HWY_STATIC_DISPATCH(add_kernels)(supported);
  return supported;
}

}  // namespace pd::cpu
#endif
