#pragma once

// The kinds of patch, and their weights as numbers.

#include "backends/cuda/kernels/patch_factors.cuh"

namespace pd::cuda {

template <class CodesType, class FactorsType>
struct Patch {
  using Codes = CodesType;
  using Factors = FactorsType;
};

// Calls `use` with the Patch that reads the scheme.
#pragma nv_exec_check_disable
template <class Use>
__host__ __device__ void with_patch(const Scheme& scheme, const Use& use) {
  using enum Packing;
  const bool halves = has_half_groups(scheme);
  switch (packing_of(scheme)) {
    case kTable8:
      return use(Patch<TableCodes<kTable8>, CodedFactors<kTable8, 2>>());
    case kTable16:
      if (halves) return use(Patch<TableCodes<kTable16>, CodedFactors<kTable16, 2>>());
      return use(Patch<TableCodes<kTable16>, CodedFactors<kTable16, 1>>());
    case kFp8:
      return use(Patch<Fp8Codes, CodedFactors<kFp8, 1>>());
    case kWhole:
      if (halves) return use(Patch<WholeCodes<6>, WholeFactors<6, 2>>());
      if (code_width(scheme) == 4) return use(Patch<WholeCodes<4>, WholeFactors<4>>());
      if (code_width(scheme) == 6) return use(Patch<WholeCodes<6>, WholeFactors<6>>());
      return use(Patch<WholeCodes<8>, WholeFactors<8>>());
  }
}

// Calls use(column within the span, row % 2, that weight and the next) for the lane's share of a
// span, in f32. The whole warp calls it.
template <class Codes, class Factors, class Use>
__device__ void each_weight_pair(const Codes& codes, const Factors& factors, int span,
                                 const Use& use) {
#pragma unroll
  for (int at = 0; at < 8; ++at) {
    const int group = at / 4;
    const int quarter = at % 4;
    const auto share = [&](const auto& numbers) {
      return __shfl_sync(kAllLanes, numbers[quarter / 2 % Factors::kHalves][group][quarter % 2],
                         span, 4);
    };
    const float step = share(factors.step) * kPairGain;
    const float offset = Factors::kOffsets ? share(factors.offset) : 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float2 two = __half22float2(codes.template pair<half>(group, quarter, i));
      use(at / 2 * 16 + i * 8 + threadIdx.x % 4 * 2, quarter % 2,
          float2{two.x * step + offset, two.y * step + offset});
    }
  }
}

// Turns a patch into operands for tensor cores, with arithmetic in T. A step in bf16 would be as
// coarse as the weights that it makes, so it comes in two parts.
template <class P, class T>
class Unpacker {
  static constexpr int kHalves = P::Factors::kHalves;
  static constexpr bool kTwoParts = std::is_same_v<T, nv_bfloat16>;

 public:
  Unpacker() = default;
  __device__ explicit Unpacker(const typename P::Factors& factors) {
#pragma unroll
    for (int at = 0; at < 2 * kHalves; ++at) {
      const auto& steps = factors.step[at / 2][at % 2];
      const auto& offsets = factors.offset[at / 2][at % 2];
      step_[at] = pack_pair<T>(steps[0] * kPairGain, steps[1] * kPairGain);
      const Pair<T> rounded = as_pair<T>(step_[at]);
      rest_[at] = pack_pair<T>(steps[0] * kPairGain - __low2float(rounded),
                               steps[1] * kPairGain - __high2float(rounded));
      offset_[at] = pack_pair<T>(offsets[0], offsets[1]);
    }
  }

  // The `a` of mma for each 16 columns of the span. The whole warp calls it.
  __device__ void unpack(const typename P::Codes& codes, int span, unsigned (&a)[4][4]) const {
    Pair<T> step, rest, offset = as_pair<T>(0);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if (k % 2 < kHalves) {
        const auto share = [&](const auto& pairs) {
          return as_pair<T>(__shfl_sync(kAllLanes, pairs[k % 2 * 2 + k / 2], span, 4));
        };
        step = share(step_);
        if constexpr (kTwoParts) rest = share(rest_);
        if constexpr (P::Factors::kOffsets) offset = share(offset_);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto of_row = [&](const Pair<T>& both) {
          return i % 2 == 0 ? Pair<T>(both.x, both.x) : Pair<T>(both.y, both.y);
        };
        const Pair<T> code = codes.template pair<T>(k / 2, k % 2 * 2 + i % 2, i / 2);
        Pair<T> weight = of_row(offset);
        if constexpr (kTwoParts) weight = __hfma2(code, of_row(rest), weight);
        weight = __hfma2(code, of_row(step), weight);
        a[k][i] = *reinterpret_cast<const unsigned*>(&weight);
      }
    }
  }

 private:
  // Each has both rows, as [half][group % 2].
  unsigned step_[2 * kHalves];
  unsigned rest_[2 * kHalves];
  unsigned offset_[2 * kHalves];
};

}  // namespace pd::cuda
