#pragma once

// A lane's factors for a patch, which matrix.h describes. In each class, weight = step * byte +
// offset, as [half of a group][group % 2][row % 2], for the lane's two groups.

#include "backends/cuda/kernels/patch_codes.cuh"

namespace pd::cuda {

// Number i of four 16-bit ones.
__device__ inline unsigned short cell(const uint2& cells, int i) {
  return (i < 2 ? cells.x : cells.y) >> i % 2 * 16;
}

__device__ inline float from_f16(unsigned short bits) { return __ushort_as_half(bits); }

template <int kHalfCount, bool kHasOffsets>
struct Factors {
  static constexpr int kHalves = kHalfCount;
  static constexpr bool kOffsets = kHasOffsets;

  float step[kHalves][2][2];
  float offset[kHalves][2][2] = {};

  // Sets each number to `of(half, group % 2 * 2 + row % 2)`.
  template <class Of>
  __device__ static void fill(float (&numbers)[kHalves][2][2], const Of& of) {
#pragma unroll
    for (int i = 0; i < 4 * kHalves; ++i) numbers[i / 4][i % 4 / 2][i % 2] = of(i / 4, i % 4);
  }
};

template <int kWidth, int kHalfCount = 1>
struct WholeFactors : Factors<kHalfCount, kHalfCount == 1> {
  __device__ WholeFactors(const std::byte* patch, const Scheme& scheme) {
    constexpr float kShrink = 1.0F / (1 << (8 - kWidth));
    const auto* planes = reinterpret_cast<const uint2*>(patch);
    const int lane = threadIdx.x % 32;
    const uint2 first = planes[lane];
    const auto fill_affine = [&](const auto& scale_of, const auto& min_of) {
      const float centre = 1 << (scheme.bits - 1);
      this->fill(this->step, [&](int, int i) { return scale_of(i) * kShrink; });
      this->fill(this->offset, [&](int, int i) { return min_of(i) + scale_of(i) * centre; });
    };
    if (kHalfCount == 2 || (kWidth < 8 && scheme.grouped())) {
      const uint2 whole = planes[32 + lane / 4];
      const auto times = [&](int i, int byte, int is_min) {
        return from_f16(cell(whole, i % 2 * 2 + is_min)) *
               static_cast<std::int8_t>(cell(first, i) >> 8 * byte);
      };
      if constexpr (kHalfCount == 2) {
        this->fill(this->step, [&](int half, int i) { return times(i, half, 0) * kShrink; });
      } else {
        fill_affine([&](int i) { return times(i, 0, 0); }, [&](int i) { return times(i, 1, 1); });
      }
    } else if (!scheme.affine) {
      this->fill(this->step, [&](int, int i) { return from_f16(cell(first, i)) * kShrink; });
    } else if (const uint2 mins = planes[32 + lane]; scheme.scale_type == DType::kF16) {
      fill_affine([&](int i) { return from_f16(cell(first, i)); },
                  [&](int i) { return from_f16(cell(mins, i)); });
    } else {
      const auto wide = [&](const uint2& upper, int plane, int i) {
        const uint2 lower = scheme.scale_type == DType::kF32 ? planes[plane * 32 + lane] : uint2();
        return __uint_as_float(unsigned{cell(upper, i)} << 16 | cell(lower, i));
      };
      fill_affine([&](int i) { return wide(first, 2, i); },
                  [&](int i) { return wide(mins, 3, i); });
    }
  }
};

// For codes that are looked up, or are floats.
template <Packing kPacking, int kHalfCount>
struct CodedFactors : Factors<kHalfCount, kPacking == Packing::kTable8> {
  __device__ CodedFactors(const std::byte* patch, const Scheme& scheme) {
    constexpr bool kFp8 = kPacking == Packing::kFp8;
    const auto* planes = reinterpret_cast<const uint2*>(patch);
    const int lane = threadIdx.x % 32;
    const float unit = kFp8 ? kE4M3Gain / kPairGain : scheme.book.unit;
    if (kHalfCount == 1 && !scheme.has_factors()) {
      const uint2 upper = planes[lane];
      const uint2 lower = kFp8 ? planes[32 + lane] : uint2();
      this->fill(this->step, [&](int, int i) {
        const unsigned bits = cell(upper, i);
        return unit * (kFp8 ? __uint_as_float(bits << 16 | cell(lower, i)) : from_f16(bits));
      });
      return;
    }

    const uint2 bytes =
        kHalfCount == 2 ? planes[lane] : uint2{reinterpret_cast<const unsigned*>(patch)[lane]};
    const uint2 whole = planes[16 * kHalfCount + lane / 4];
    const auto of_row = [&](int i) { return i % 2 == 0 ? whole.x : whole.y; };
    const auto byte = [&](int half, int i) -> unsigned {
      return (kHalfCount == 2 ? cell(bytes, i) >> 8 * half : bytes.x >> 8 * i) & 255;
    };
    const auto fill_steps = [&](const auto& step_of) {
      this->fill(this->step, [&](int half, int i) { return step_of(of_row(i), byte(half, i)); });
    };
    if (kFp8 || (kHalfCount == 1 && scheme.microscaled())) {
      fill_steps([&](unsigned row, unsigned factor) {
        return __uint_as_float(row) * unit * __uint_as_float(factor << 23);
      });
    } else if (kPacking == Packing::kTable16 && kHalfCount == 2) {
      fill_steps([&](unsigned row, unsigned factor) {
        return __uint_as_float(row) * (unit * kE4M3Gain) * __low2float(small_e4m3<half>(factor, 0));
      });
    } else if (kPacking == Packing::kTable8 && scheme.affine) {
      fill_steps([&](unsigned row, unsigned factor) { return from_f16(row) * (factor & 15); });
      this->fill(this->offset,
                 [&](int half, int i) { return from_f16(of_row(i) >> 16) * (byte(half, i) >> 4); });
    } else {
      fill_steps([&](unsigned row, unsigned factor) {
        return from_f16(row) * unit * static_cast<std::int8_t>(factor);
      });
    }
  }
};

}  // namespace pd::cuda
