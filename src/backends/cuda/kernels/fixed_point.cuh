#pragma once

// How fp32 inputs meet packed weights on the tensor cores. Whole codes go into integer products as
// they are. The input joins them in 16-bit fixed point, scaled for the patch, as an upper and a
// lower byte in two columns of the product. For FP8 codes, both sides become f16, which is exact.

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

// The lane's share of the input for the patches at `across`. Groups past the last repeat that, and
// are not `real`.
struct LaneColumns {
  int first;
  bool real;
  LaneNumbers gains;

  LaneColumns() = default;
  __device__ LaneColumns(int across, int cols, const float* norm) {
    const int group = across * kPatchCols + threadIdx.x % 32 / 4 * kGroupCols;
    first = min(group, cols - kGroupCols) + threadIdx.x % 4 * 2;
    real = group < cols;
    gains = norm ? LaneNumbers(norm + first) : LaneNumbers(1.0F);
  }
};

// Those numbers, times their gains. A lane that is not real has zeros. The whole warp makes it.
struct FixedPoint {
  unsigned upper[2];  // for each half of the group, in the order of a quarter's codes
  unsigned lower[2];
  float sums[2] = {};  // the lane's, likewise
  float squares = 0;   // the lane's, without the gains
  float unit;

  __device__ FixedPoint(LaneNumbers x, const LaneColumns& columns) {
    constexpr float kSteps = 32000;
    float peak = 1e-30F;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float2& two = x.at[i];
      squares += two.x * two.x + two.y * two.y;
      two = {two.x * columns.gains.at[i].x, two.y * columns.gains.at[i].y};
      sums[i / 2] += two.x + two.y;
      peak = fmaxf(peak, fmaxf(fabsf(two.x), fabsf(two.y)));
    }
    // A NaN has the largest bits of all, and so reaches every result.
    peak += (sums[0] + sums[1]) * 0;
    peak = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(peak)));
    unit = peak * (1 / kSteps);
    const float scale = columns.real ? __fdividef(kSteps, peak) : 0;
    if (!columns.real) squares = sums[0] = sums[1] = 0;

    // The sum rounds to a whole number, and its 128 makes the lower byte a signed one.
    const auto bits = [&](float one) { return __float_as_uint(fmaf(one, scale, 0x1.8p23F + 128)); };
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const unsigned first = __byte_perm(bits(x.at[2 * h].x), bits(x.at[2 * h + 1].x), 0x5140);
      const unsigned second = __byte_perm(bits(x.at[2 * h].y), bits(x.at[2 * h + 1].y), 0x5140);
      upper[h] = __byte_perm(first, second, 0x7632);
      lower[h] = __byte_perm(first, second, 0x5410) ^ 0x80808080;
    }
  }
};

// The lane's results of such a product: both parts of one input, for its two rows.
template <class P>
class Dots {
  using Codes = typename P::Codes;
  static constexpr bool kFloats = std::is_same_v<Codes, Fp8Codes>;
  static constexpr int kHalves = P::Factors::kHalves;

 public:
  // Turns a FixedPoint's unit into that of the dots.
  static constexpr float kGain = kFloats ? kPairGain * kPairGain : 1;

  // Adds group j of a span. `bytes` has each half of that group, for the lane's column.
  __device__ void add(const Codes& codes, int j, uint2 bytes) {
    if constexpr (kFloats) {
      const auto bits = [](half2 pair) { return *reinterpret_cast<const unsigned*>(&pair); };
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const auto a = [&](int i) {
          return bits(codes.template pair<half>(j, 2 * h + i % 2, i / 2));
        };
        const auto b = [&](int i) {
          return bits(pair_of_bytes<half, 8>(h ? bytes.y : bytes.x, i));
        };
        mma(at_[0], a(0), a(1), a(2), a(3), b(0), b(1));
      }
    } else if constexpr (kHalves == 2) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        int (&c)[4] = at_[h];
        asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
            "{%0, %1, %2, %3};"
            : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
            : "r"(codes.bytes(j, 2 * h)), "r"(codes.bytes(j, 2 * h + 1)),
              "r"(h ? bytes.y : bytes.x));
      }
    } else {
      int (&c)[4] = at_[0];
      asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
          "{%8, %9}, {%0, %1, %2, %3};"
          : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
          : "r"(codes.bytes(j, 0)), "r"(codes.bytes(j, 1)), "r"(codes.bytes(j, 2)),
            "r"(codes.bytes(j, 3)), "r"(bytes.x), "r"(bytes.y));
    }
  }

  // `h` is 0 unless the halves have factors of their own.
  __device__ float of(int h, int row) const { return at_[h][2 * row] * 256 + at_[h][2 * row + 1]; }

 private:
  std::conditional_t<kFloats, float, int> at_[kHalves][4] = {};
};

}  // namespace pd::cuda
