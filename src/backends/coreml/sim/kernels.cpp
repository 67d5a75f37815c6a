// Highway compiles this file once for each instruction set.

#include "backends/coreml/sim/kernels.h"

#include <algorithm>
#include <cmath>

// Tiles are sized for vectors of four or eight numbers.
#define HWY_DISABLED_TARGETS                                                                    \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2 | \
   HWY_ALL_SVE | HWY_NEON_BF16 | HWY_RVV)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/coreml/sim/kernels.cpp"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace pd::coreml::sim::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Tag = hn::CappedTag<float, kPanelColumns / 2>;
using Floats = hn::Vec<Tag>;
constexpr Tag kTag;
constexpr std::size_t kLanes = hn::MaxLanes(kTag);

// `left` is how many numbers remain from `at` on. Lanes beyond them read as `filler`.
HWY_INLINE Floats load(const float* at, std::size_t left, float filler = 0) {
  return left >= kLanes ? hn::LoadU(kTag, at) : hn::LoadNOr(hn::Set(kTag, filler), kTag, at, left);
}

HWY_INLINE Floats load(Run run, std::size_t index, std::size_t count) {
  return run.repeats ? hn::Set(kTag, *run.data) : load(run.data + index, count - index);
}

HWY_INLINE void store(Floats values, float* at, std::size_t left) {
  if (left >= kLanes) {
    hn::StoreU(values, kTag, at);
  } else {
    hn::StoreN(values, kTag, at, left);
  }
}

// Beyond the limits nothing changes in f16, and within them no slow subnormal arises.
HWY_INLINE Floats exponential(Floats x) {
  const Floats limited = hn::Clamp(x, hn::Set(kTag, -40), hn::Set(kTag, 40));
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Exp(kTag, limited));
}

void widen(const void* from, float* to, std::size_t count) {
  const hn::Rebind<std::uint16_t, Tag> bits;
  const hn::Rebind<hwy::float16_t, Tag> halves;
  const auto* source = static_cast<const std::uint16_t*>(from);
  for (std::size_t i = 0; i < count; i += kLanes) {
    const std::size_t left = count - i;
    const auto loaded =
        left >= kLanes ? hn::LoadU(bits, source + i) : hn::LoadN(bits, source + i, left);
    store(hn::PromoteTo(kTag, hn::BitCast(halves, loaded)), to + i, left);
  }
}

float round_to_f16(float* values, std::size_t count, float least_infinite) {
  const Floats infinity = hn::Set(kTag, INFINITY);
  Floats largest = hn::Zero(kTag);
  for (std::size_t i = 0; i < count; i += kLanes) {
    const Floats given = load(values + i, count - i);
    const Floats x = hn::IfThenZeroElse(hn::IsNaN(given), given);
    const Floats size = hn::Abs(x);
    // f32 has 13 more bits than f16, so adding 2^13 times a number's power of two rounds them off.
    const Floats power = hn::Max(hn::And(size, infinity), hn::Set(kTag, 0x1p-14F));
    const Floats shift = hn::Mul(power, hn::Set(kTag, 0x1p13F));
    const Floats rounded = hn::Sub(hn::Add(size, shift), shift);
    const Floats limit = hn::Set(kTag, least_infinite);
    largest = hn::Max(largest, hn::IfThenElseZero(hn::Lt(size, limit), rounded));
    store(hn::CopySign(hn::IfThenElse(hn::Ge(size, limit), infinity, rounded), x), values + i,
          count - i);
  }
  return hn::ReduceMax(kTag, largest);
}

void multiply(const float* rows, const float* panel, std::size_t depth, float* tile) {
  for (std::size_t column = 0; column < kPanelColumns; column += 2 * kLanes) {
    Floats sums[kTileRows][2];
    HWY_UNROLL(6)
    for (auto& sum : sums) sum[0] = sum[1] = hn::Zero(kTag);
    for (std::size_t k = 0; k < depth; ++k) {
      const Floats left = hn::LoadU(kTag, panel + k * kPanelColumns + column);
      const Floats right = hn::LoadU(kTag, panel + k * kPanelColumns + column + kLanes);
      HWY_UNROLL(6)
      for (int row = 0; row < kTileRows; ++row) {
        const Floats factor = hn::Set(kTag, rows[row * depth + k]);
        sums[row][0] = hn::MulAdd(factor, left, sums[row][0]);
        sums[row][1] = hn::MulAdd(factor, right, sums[row][1]);
      }
    }
    HWY_UNROLL(6)
    for (int row = 0; row < kTileRows; ++row) {
      hn::StoreU(sums[row][0], kTag, tile + row * kPanelColumns + column);
      hn::StoreU(sums[row][1], kTag, tile + row * kPanelColumns + column + kLanes);
    }
  }
}

enum class Rule { kAdd, kSub, kMul, kMax, kMin };

template <Rule kRule>
void combine(Run x, Run y, float* out, std::size_t count) {
  for (std::size_t i = 0; i < count; i += kLanes) {
    const Floats a = load(x, i, count);
    const Floats b = load(y, i, count);
    store(kRule == Rule::kAdd   ? hn::Add(a, b)
          : kRule == Rule::kSub ? hn::Sub(a, b)
          : kRule == Rule::kMul ? hn::Mul(a, b)
          : kRule == Rule::kMax ? hn::Max(a, b)
                                : hn::Min(a, b),
          out + i, count - i);
  }
}

void softmax(float* values, std::size_t count) {
  Floats largest = hn::Set(kTag, -INFINITY);
  for (std::size_t i = 0; i < count; i += kLanes) {
    largest = hn::Max(largest, load(values + i, count - i, -INFINITY));
  }
  largest = hn::MaxOfLanes(kTag, largest);
  Floats sum = hn::Zero(kTag);
  for (std::size_t i = 0; i < count; i += kLanes) {
    const Floats share = exponential(hn::Sub(load(values + i, count - i, -INFINITY), largest));
    store(share, values + i, count - i);
    sum = hn::Add(sum, share);
  }
  const float scale = 1 / hn::ReduceSum(kTag, sum);
  combine<Rule::kMul>({values}, {&scale, true}, values, count);
}

}  // namespace

Kernels kernels() {
  return {widen,
          round_to_f16,
          multiply,
          combine<Rule::kAdd>,
          combine<Rule::kSub>,
          combine<Rule::kMul>,
          combine<Rule::kMax>,
          combine<Rule::kMin>,
          softmax};
}

}  // namespace pd::coreml::sim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pd::coreml::sim {

Kernels best_kernels() {
  const auto choose = [](Kernels (*avx2)()) {  // null if it was not compiled
    return avx2 && (hwy::SupportedTargets() & HWY_AVX2) ? avx2 : &HWY_STATIC_DISPATCH(kernels);
  };
  return choose(HWY_CHOOSE_AVX2(kernels))();
}

}  // namespace pd::coreml::sim
#endif
