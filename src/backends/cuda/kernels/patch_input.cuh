#pragma once

// One token's numbers for the columns of a patch, ready to meet its codes on the tensor cores.
//
// Whole codes go into integer products as they are. The input joins them in 16-bit fixed point,
// scaled for the patch, as an upper and a lower byte. The product's eight columns are those two
// parts for four groups, each zero outside its group, so that a whole patch is summed before any
// factor is applied. For FP8 codes, the two parts and the products are in f16.

#include "backends/cuda/kernels/patch.cuh"

namespace pd::cuda {

// The lane's columns of group g, in rising order.
struct LaneNumbers {
  float2 at[4];

  LaneNumbers() = default;
  __device__ explicit LaneNumbers(float each)
      : at{{each, each}, {each, each}, {each, each}, {each, each}} {}
  __device__ explicit LaneNumbers(const float* first) {
#pragma unroll
    for (int i = 0; i < 4; ++i) at[i] = reinterpret_cast<const float2*>(first)[4 * i];
  }
};

template <class P>
class PatchInput {
  using Codes = typename P::Codes;
  using Factors = typename P::Factors;
  static constexpr bool kFloats = std::is_same_v<Codes, Fp8Codes>;
  static constexpr int kHalves = Factors::kHalves;
  static constexpr int kWords = kFloats ? 4 : 2;
  using Dot = std::conditional_t<kFloats, float, int>;

 public:
  PatchInput() = default;
  // It stands for weight * x. A lane that is not `real` has zeros instead.
  __device__ PatchInput(const LaneNumbers& x, bool real, float weight) {
    constexpr float kSteps = 32000;
    float sums[kHalves] = {};
    float peak = 1e-30F;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[i / 2 % kHalves] += x.at[i].x + x.at[i].y;
      peak = fmaxf(peak, fmaxf(fabsf(x.at[i].x), fabsf(x.at[i].y)));
    }
    // A NaN has the largest bits of all, and so reaches every result.
    peak += (sums[0] + sums[kHalves - 1]) * 0;
    peak = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(peak)));
    unit_ = weight * peak * ((kFloats ? kPairGain : 1) / kSteps);
    const float scale = real ? __fdividef(kSteps, peak) : 0;

    const bool odd = threadIdx.x & 4;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const auto [upper, lower] = parts_of(x, i, scale);
      const unsigned traded = __shfl_xor_sync(kAllLanes, odd ? upper : lower, 4);
      words_[0][i] = odd ? traded : upper;
      words_[1][i] = odd ? lower : traded;
    }
#pragma unroll
    for (int h = 0; h < (Factors::kOffsets ? kHalves : 0); ++h) {
      const float sum = row_sum(real ? weight * sums[h] : 0);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        sums_[h][i] = __shfl_sync(kAllLanes, sum, (threadIdx.x % 4 * 2 + i) * 4);
    }
  }

  // The lane's two groups of its two rows, for each token. Spans that the patch lacks meet only
  // zeros.
  template <int kTokens>
  __device__ static void times(const PatchInput (&inputs)[kTokens], const std::byte* patch,
                               const PatchLayout& layout, const Scheme& scheme,
                               float2 (&products)[kTokens]) {
    const Factors factors(patch, scheme);
    Dot dots[kTokens][kHalves][2][4] = {};
#pragma unroll
    for (int span = 0; span < kPatchSpans; ++span) {
      const Codes codes(patch + layout.codes, span, scheme);
#pragma unroll
      for (int i = 0; i < 2 * kTokens; ++i)
        inputs[i % kTokens].add_group(codes, i / kTokens, threadIdx.x % 32 / 8 == span,
                                      dots[i % kTokens]);
    }
#pragma unroll
    for (int t = 0; t < kTokens; ++t) products[t] = inputs[t].scale(factors, dots[t]);
  }

 private:
  __device__ float2 scale(const Factors& factors, const Dot (&dots)[kHalves][2][4]) const {
    const auto of_row = [&](int r) {
      float scaled = 0;
      float shifted = 0;
#pragma unroll
      for (int at = 0; at < 2 * kHalves; ++at) {
        const Dot* parts = &dots[at / 2][at % 2][2 * r];
        scaled += factors.step[at / 2][at % 2][r] * (parts[0] * (kFloats ? 1 : 256) + parts[1]);
        if constexpr (Factors::kOffsets)
          shifted += factors.offset[at / 2][at % 2][r] * sums_[at / 2][at % 2];
      }
      return scaled * unit_ + shifted;
    };
    return {of_row(0), of_row(1)};
  }

  // The upper and lower part of word i.
  __device__ static uint2 parts_of(const LaneNumbers& x, int i, float scale) {
    if constexpr (kFloats) {
      const unsigned upper = pack_pair(x.at[i].x * scale, x.at[i].y * scale);
      const float2 rounded = __half22float2(as_pair<half>(upper));
      return {upper, pack_pair(x.at[i].x * scale - rounded.x, x.at[i].y * scale - rounded.y)};
    } else {
      // The sum rounds to a whole number, and its 128 makes the lower byte a signed one.
      const auto bits = [&](float one) {
        return __float_as_uint(fmaf(one, scale, 0x1.8p23F + 128));
      };
      const unsigned first = __byte_perm(bits(x.at[2 * i].x), bits(x.at[2 * i + 1].x), 0x5140);
      const unsigned second = __byte_perm(bits(x.at[2 * i].y), bits(x.at[2 * i + 1].y), 0x5140);
      return {__byte_perm(first, second, 0x7632), __byte_perm(first, second, 0x5410) ^ 0x80808080};
    }
  }

  // `mine` says whether the lane's column of the product belongs to this span.
  __device__ void add_group(const Codes& codes, int j, bool mine,
                            Dot (&dots)[kHalves][2][4]) const {
    const auto b = [&](int i) { return mine ? words_[j][i] : 0; };
    if constexpr (kFloats) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const auto a = [&](int i) {
          const half2 pair = codes.template pair<half>(j, 2 * h + i % 2, i / 2);
          return *reinterpret_cast<const unsigned*>(&pair);
        };
        mma(dots[0][j], a(0), a(1), a(2), a(3), b(2 * h), b(2 * h + 1));
      }
    } else if constexpr (kHalves == 2) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        int (&c)[4] = dots[h][j];
        asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
            "{%0, %1, %2, %3};"
            : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
            : "r"(codes.bytes(j, 2 * h)), "r"(codes.bytes(j, 2 * h + 1)), "r"(b(h)));
      }
    } else {
      int (&c)[4] = dots[0][j];
      asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
          "{%8, %9}, {%0, %1, %2, %3};"
          : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
          : "r"(codes.bytes(j, 0)), "r"(codes.bytes(j, 1)), "r"(codes.bytes(j, 2)),
            "r"(codes.bytes(j, 3)), "r"(b(0)), "r"(b(1)));
    }
  }

  unsigned words_[2][kWords];  // of groups g & ~1 and g | 1: the upper part if g is even
  float sums_[kHalves][2];     // of groups 2t and 2t + 1
  float unit_;
};

}  // namespace pd::cuda
