#pragma once

// The input for the columns of a patch, in the registers of a warp that multiplies it.

#include "backends/cuda/kernels/fixed_point.cuh"
#include "backends/cuda/kernels/tf32.cuh"

namespace pd::cuda {

// The product's eight columns are the token's two parts for four groups, each zero outside its
// group. So a whole patch is summed before any factor is applied, and by the lane that has it.
template <class P>
class TokenInput {
  using Factors = typename P::Factors;
  static constexpr int kHalves = Factors::kHalves;

 public:
  // It stands for weight * x.
  __device__ TokenInput(const FixedPoint& x, float weight)
      : unit_(weight * x.unit * Dots<P>::kGain) {
    const bool odd = threadIdx.x & 4;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const unsigned traded = __shfl_xor_sync(kAllLanes, odd ? x.upper[h] : x.lower[h], 4);
      words_[0][h] = odd ? traded : x.upper[h];
      words_[1][h] = odd ? x.lower[h] : traded;
    }
#pragma unroll
    for (int h = 0; h < (Factors::kOffsets ? kHalves : 0); ++h) {
      const float sum = row_sum(weight * (kHalves == 2 ? x.sums[h] : x.sums[0] + x.sums[1]));
#pragma unroll
      for (int j = 0; j < 2; ++j)
        sums_[h][j] = __shfl_sync(kAllLanes, sum, (threadIdx.x % 4 * 2 + j) * 4);
    }
  }

  // Adds to the sums of the strip's rows. Spans that the patch lacks meet only zeros.
  __device__ void multiply(const std::byte* patch, const PatchLayout& layout, const Scheme& scheme,
                           float* sums) const {
    const int lane = threadIdx.x % 32;
    const Factors factors(patch, scheme);
    Dots<P> dots[2];
#pragma unroll
    for (int span = 0; span < kPatchSpans; ++span) {
      const typename P::Codes codes(patch + layout.codes, span, scheme);
#pragma unroll
      for (int j = 0; j < 2; ++j)
        dots[j].add(codes, j, lane / 8 == span ? uint2{words_[j][0], words_[j][1]} : uint2());
    }
    const auto of_row = [&](int r) {
      float scaled = 0;
      float shifted = 0;
#pragma unroll
      for (int at = 0; at < 2 * kHalves; ++at) {
        scaled += factors.step[at / 2][at % 2][r] * dots[at % 2].of(at / 2, r);
        if constexpr (Factors::kOffsets)
          shifted += factors.offset[at / 2][at % 2][r] * sums_[at / 2][at % 2];
      }
      return scaled * unit_ + shifted;
    };
    // Lanes 0 and 1 of each four end with a row each.
    const float even = of_row(0);
    const float odd = of_row(1);
    float sum = (lane % 2 ? odd : even) + __shfl_xor_sync(kAllLanes, lane % 2 ? even : odd, 1);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
    if (lane % 4 < 2) sums[lane / 4 * 2 + lane % 2] += sum;
  }

 private:
  unsigned words_[2][2];    // of groups g & ~1 and g | 1: the upper part if g is even
  float sums_[kHalves][2];  // of groups 2t and 2t + 1
  float unit_;
};

// Four tokens in fixed point, in global memory. Every block needs them all, so a kernel of its own
// makes them once.
struct Quad {
  uint2 bytes[kPatchSpans][2 * kQuadTokens][4][2];  // [span][token, then part][t][group % 2]
  float2 sums[kQuadTokens][2 * kPatchSpans];        // of each half of each group
  float2 unit_and_squares[kQuadTokens];

  // The whole warp calls it.
  __device__ void set(int token, const FixedPoint& x) {
    const int g = threadIdx.x % 32 / 4;
    const int t = threadIdx.x % 4;
    bytes[g / 2][2 * token][t][g % 2] = {x.upper[0], x.upper[1]};
    bytes[g / 2][2 * token + 1][t][g % 2] = {x.lower[0], x.lower[1]};
    const float2 halves = {row_sum(x.sums[0]), row_sum(x.sums[1])};
    const float squares = warp_sum(x.squares);
    if (t == 0) sums[token][g] = halves;
    if (threadIdx.x % 32 == 0) unit_and_squares[token] = {x.unit, squares};
  }
};
static_assert(sizeof(Quad) == kQuadBytes);

// The product's eight columns are the two parts of a quad's tokens, and lane t ends with token t.
template <class P, int kQuads>
class QuadsInput {
  using Factors = typename P::Factors;
  static constexpr int kHalves = Factors::kHalves;

 public:
  __device__ explicit QuadsInput(const Quad* quads) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
#pragma unroll
      for (int span = 0; span < kPatchSpans; ++span)
        bytes_[q][span] = reinterpret_cast<const uint4*>(quads[q].bytes[span])[lane];
      unit_and_squares_[q] = quads[q].unit_and_squares[lane % 4];
      if constexpr (Factors::kOffsets) {
        const float4 four = reinterpret_cast<const float4*>(quads[q].sums[lane / 8])[lane % 4];
        const auto part = [&](float sum) { return lane & 4 ? sum - cut(sum) : cut(sum); };
        sums_[q][kHalves - 1] = {part(four.y), part(four.w)};
        sums_[q][0] = kHalves == 2 ? float2{part(four.x), part(four.z)}
                                   : float2{part(four.x + four.y), part(four.z + four.w)};
      }
    }
  }

  __device__ float squares(int quad) const { return unit_and_squares_[quad].y; }

  // Adds to the sums of the strip, as [token][row].
  __device__ void multiply(const std::byte* patch, const PatchLayout& layout, const Scheme& scheme,
                           float* sums) const {
    const Factors factors(patch, scheme);
    float scaled[kQuads][2] = {};
#pragma unroll
    for (int span = 0; span < kPatchSpans; ++span) {
      const typename P::Codes codes(patch + layout.codes, span, scheme);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        Dots<P> dots[kQuads];
#pragma unroll
        for (int q = 0; q < kQuads; ++q) {
          const uint4& both = bytes_[q][span];
          dots[q].add(codes, j, j == 0 ? uint2{both.x, both.y} : uint2{both.z, both.w});
        }
#pragma unroll
        for (int at = 0; at < 2 * kHalves; ++at) {
          const float step = __shfl_sync(kAllLanes, factors.step[at / 2][j][at % 2], span, 4);
#pragma unroll
          for (int q = 0; q < kQuads; ++q) scaled[q][at % 2] += step * dots[q].of(at / 2, at % 2);
        }
      }
    }
    auto* mine =
        reinterpret_cast<float2*>(sums + threadIdx.x % 4 * kStripRows) + threadIdx.x % 32 / 4;
#pragma unroll
    for (int q = 0; q < kQuads; ++q, mine += kQuadTokens * kStripRows / 2) {
      const float unit = unit_and_squares_[q].x * Dots<P>::kGain;
      float shifted[4] = {};
      if constexpr (Factors::kOffsets) add_offsets(factors, sums_[q], shifted);
      *mine = {mine->x + (scaled[q][0] * unit + (shifted[0] + shifted[1])),
               mine->y + (scaled[q][1] * unit + (shifted[2] + shifted[3]))};
    }
  }

 private:
  // What a TF32 product sees of a number. With the rest as a second part, that makes 21 bits.
  __device__ static float cut(float x) { return __uint_as_float(__float_as_uint(x) & 0xFFFFE000); }

  __device__ static void add_offsets(const Factors& factors, const float2 (&sums)[kHalves],
                                     float (&shifted)[4]) {
#pragma unroll
    for (int h = 0; h < kHalves; ++h) {
      float parts[2][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        parts[0][i] = cut(factors.offset[h][i % 2][i / 2]);
        parts[1][i] = factors.offset[h][i % 2][i / 2] - parts[0][i];
      }
      mma_tf32(shifted, parts[0], sums[h]);
      mma_tf32(shifted, parts[1], sums[h]);
    }
  }

  uint4 bytes_[kQuads][kPatchSpans];
  float2 sums_[kQuads][kHalves];  // a part of those of groups 2t and 2t + 1
  float2 unit_and_squares_[kQuads];
};

}  // namespace pd::cuda
