#pragma once

// Reads a lane's share of a patch of packed weights, which matrix.h describes.

#include "backends/cuda/kernels/common.cuh"

namespace pd::cuda {

constexpr int kPatchGroups = kPatchCols / kGroupCols;

// Number i of four 16-bit ones.
__device__ inline unsigned short cell(const uint2& cells, int i) {
  return (i < 2 ? cells.x : cells.y) >> i % 2 * 16;
}

__device__ inline float from_f16(unsigned short bits) { return __ushort_as_half(bits); }

// Eight signed bytes, each as byte * times + plus.
__device__ inline Chunk<float> scaled_bytes(unsigned first, unsigned second, float times,
                                            float plus) {
  Chunk<float> result;
#pragma unroll
  for (int i = 0; i < kPad; ++i) {
    // As the last byte of 2^23, which is much faster than a conversion.
    const unsigned biased = (i < 4 ? first : second) ^ 0x80808080;
    const float code = __uint_as_float(__byte_perm(biased, 0x4B000000, 0x7440 + i % 4));
    result.at[i] = (code - (0x1p23F + 128)) * times + plus;
  }
  return result;
}

template <int kWidth>
class Codes {
 public:
  Codes() = default;
  __device__ explicit Codes(const std::byte* patch) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const uint4 four = reinterpret_cast<const uint4*>(patch)[i * 32 + threadIdx.x % 32];
      words_[4 * i] = four.x;
      words_[4 * i + 1] = four.y;
      words_[4 * i + 2] = four.z;
      words_[4 * i + 3] = four.w;
    }
  }

  __device__ unsigned word(int index) const { return words_[index]; }

  // Four codes, as signed bytes. Narrow ones fill the upper bits, which Factors allows for.
  __device__ unsigned operator()(int group, int quarter) const {
    if constexpr (kWidth == 8) return words_[4 * group + quarter];
    unsigned bytes = words_[2 * group + quarter % 2] << quarter / 2 * 4 & 0xF0F0F0F0;
    if constexpr (kWidth == 6) {
      const unsigned rest = words_[16 + group];
      bytes |= (quarter == 0 ? rest << 2 : rest >> (2 * quarter - 2)) & 0x0C0C0C0C;
    }
    return bytes;
  }

 private:
  unsigned words_[4 * kWidth] = {};
};

template <int kWidth>
class Factors {
 public:
  // weight = step * code + offset, for [group % 2][row / 8] of the lane's two groups. Where a group
  // has two halves, `step` is for the first, and `offset` is instead the step of the second.
  float step[2][2];
  float offset[2][2];

  __device__ Factors(const std::byte* patch, const Scheme& scheme) {
    const auto* planes = reinterpret_cast<const uint2*>(patch + code_bytes(kWidth));
    const int lane = threadIdx.x % 32;
    const uint2 first = planes[lane];
    const auto fill = [&](const auto& step_of, const auto& offset_of) {
      const float centre = scheme.affine ? 1 << (scheme.bits - 1) : 0;
      constexpr float kShrink = 1.0F / (1 << (8 - kWidth));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        step[i / 2][i % 2] = step_of(i) * kShrink;
        offset[i / 2][i % 2] = (offset_of(i) + step_of(i) * centre) * (scheme.affine ? 1 : kShrink);
      }
    };
    if (kWidth < 8 && scheme.grouped()) {
      const uint2 whole = planes[32 + lane / 4];
      const auto times = [&](int i, int second, bool min) {
        const int first_of_row = i % 2 * 2;
        return from_f16(min ? cell(whole, first_of_row + 1) : cell(whole, first_of_row)) *
               static_cast<std::int8_t>(cell(first, i) >> 8 * second);
      };
      fill([&](int i) { return times(i, 0, false); },
           [&](int i) { return times(i, 1, scheme.affine); });
    } else if (!scheme.affine) {
      fill([&](int i) { return from_f16(cell(first, i)); }, [](int) { return 0.0F; });
    } else if (const uint2 mins = planes[32 + lane]; scheme.scale_type == DType::kF16) {
      fill([&](int i) { return from_f16(cell(first, i)); },
           [&](int i) { return from_f16(cell(mins, i)); });
    } else {
      const auto wide = [&](const uint2& upper, int plane, int i) {
        const uint2 lower = scheme.scale_type == DType::kF32 ? planes[plane * 32 + lane] : uint2();
        return __uint_as_float(unsigned{cell(upper, i)} << 16 | cell(lower, i));
      };
      fill([&](int i) { return wide(first, 2, i); }, [&](int i) { return wide(mins, 3, i); });
    }
  }
};

template <int kWidth>
struct Patch {
  Codes<kWidth> codes;
  Factors<kWidth> factors;

  __device__ Patch(const DeviceMatrix& matrix, int strip, int across)
      : codes(matrix.data + matrix.patch_offset(strip, across)),
        factors(matrix.data + matrix.patch_offset(strip, across), matrix.scheme) {}

  // The lane's eight weights of a group, in row g + 8 * `lower`. The whole warp calls it.
  __device__ Chunk<float> weights(int group, int lower, const Scheme& scheme) const {
    float times = __shfl_sync(kAllLanes, factors.step[group % 2][lower], group / 2, 4);
    float plus = __shfl_sync(kAllLanes, factors.offset[group % 2][lower], group / 2, 4);
    if (kWidth == 6 && has_half_groups(scheme)) {
      if (threadIdx.x % 4 >= 2) times = plus;
      plus = 0;
    }
    return scaled_bytes(codes(group, lower), codes(group, 2 + lower), times, plus);
  }
};

}  // namespace pd::cuda
