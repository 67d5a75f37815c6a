#pragma once

// As patch.cuh, for the packings whose codes are looked up or are floats.

#include "backends/cuda/kernels/patch.cuh"

namespace pd::cuda {

// The E4M3 floats in bytes 1 and 3, over kE4M3Gain. That is what their bits mean in an f16.
constexpr float kE4M3Gain = 256;
__device__ inline float2 small_e4m3(unsigned bytes) {
  const unsigned bits = (bytes & 0x80008000) | (bytes >> 1 & 0x3F803F80);
  return __half22float2(__halves2half2(__ushort_as_half(bits), __ushort_as_half(bits >> 16)));
}

template <Packing kPacking>
class TableCodes {
 public:
  __device__ TableCodes(const std::byte* patch, const Scheme& scheme) : codes_(patch) {
    if (kNarrow && scheme.bits == 3) thirds_ = Codes<1>(patch + code_bytes(2));
    const auto* book = reinterpret_cast<const unsigned*>(&scheme.book.values);
#pragma unroll
    for (int i = 0; i < 4; ++i) table_[i] = book[i];
    if (kNarrow && scheme.whole()) {
      table_[0] = scheme.affine ? 0x03020100 : 0xFFFEFDFC;
      table_[1] = 0x03020100;
    }
  }

  // Four values, as signed bytes.
  __device__ unsigned operator()(int group, int quarter) const {
    const int half = quarter / 2 * 16;
    if (kNarrow) {
      const unsigned low = codes_.word(group) >> (half + quarter % 2 * 2) & 0x3333;
      const int bit = half + group % 2 * 2 + quarter % 2;
      const unsigned third =
          __funnelshift_r(thirds_.word(group / 2), thirds_.word(group / 2), bit + 30);
      return __byte_perm(table_[0], table_[1], low | (third & 0x4444));
    }
    const unsigned four = codes_.word(2 * group + quarter % 2) >> half;
    const unsigned first = __byte_perm(table_[0], table_[1], four & 0x7777);
    const unsigned second = __byte_perm(table_[2], table_[3], four & 0x7777);
    return __byte_perm(first, second, 0x3210 | (four >> 1 & 0x4444));
  }

 private:
  static constexpr bool kNarrow = kPacking == Packing::kTable8;

  Codes<kNarrow ? 2 : 4> codes_;
  Codes<1> thirds_;
  unsigned table_[4];
};

template <Packing kPacking>
class CodedFactors {
 public:
  static constexpr bool kMins = kPacking == Packing::kTable8;

  // weight = step * value + min, for [half][group % 2][row / 8] of the lane's two groups.
  float step[2][2][2];
  float min[2][2][2] = {};

  __device__ CodedFactors(const std::byte* patch, const Scheme& scheme) {
    constexpr bool kFp8 = kPacking == Packing::kFp8;
    const auto* planes = reinterpret_cast<const uint2*>(patch + code_bytes(kFp8    ? 8
                                                                           : kMins ? scheme.bits
                                                                                   : 4));
    const int lane = threadIdx.x % 32;
    const uint2 first = planes[lane];
    const float unit = kFp8 ? kE4M3Gain : scheme.book.unit;
    const auto each = [&](const auto& use) {
#pragma unroll
      for (int i = 0; i < 8; ++i) use(i / 4, i % 4);
    };
    if (!kMins && !scheme.has_factors()) {
      const uint2 lower = kFp8 ? planes[32 + lane] : uint2();
      each([&](int half, int i) {
        const unsigned bits = cell(first, i);
        step[half][i / 2][i % 2] =
            unit * (kFp8 ? __uint_as_float(bits << 16 | cell(lower, i)) : from_f16(bits));
      });
      return;
    }

    const uint2 whole = planes[32 + lane / 4];
    const auto of_row = [&](int i) { return i % 2 == 0 ? whole.x : whole.y; };
    const auto byte = [&](int half, int i) {
      return unsigned{cell(first, i)} >> (has_half_groups(scheme) ? 8 * half : 0) & 255;
    };
    const auto fill = [&](const auto& step_of) {
      each([&](int half, int i) { step[half][i / 2][i % 2] = step_of(of_row(i), byte(half, i)); });
    };
    if (kFp8 || (!kMins && scheme.factor_type == FactorType::kE8M0)) {
      fill([&](unsigned row, unsigned factor) {
        return __uint_as_float(row) * unit * __uint_as_float(factor << 23);
      });
    } else if (!kMins && scheme.factor_type == FactorType::kE4M3) {
      fill([&](unsigned row, unsigned factor) {
        return __uint_as_float(row) * (unit * kE4M3Gain) * small_e4m3(factor << 8).x;
      });
    } else if (kMins && scheme.affine) {
      fill([&](unsigned row, unsigned factor) { return from_f16(row) * (factor & 15); });
      each([&](int half, int i) {
        min[half][i / 2][i % 2] = from_f16(of_row(i) >> 16) * (byte(half, i) >> 4);
      });
    } else {
      fill([&](unsigned row, unsigned factor) {
        return from_f16(row) * unit * static_cast<std::int8_t>(factor);
      });
    }
  }

  // Of the lane's eight columns of a group, in row g + 8 * `lower`. The whole warp calls it.
  __device__ static float share(const float (&all)[2][2][2], int group, int lower) {
    const float first = __shfl_sync(kAllLanes, all[0][group % 2][lower], group / 2, 4);
    if constexpr (kPacking == Packing::kFp8) return first;
    const float second = __shfl_sync(kAllLanes, all[1][group % 2][lower], group / 2, 4);
    return threadIdx.x % 4 < 2 ? first : second;
  }
};

template <Packing kPacking>
struct TablePatch {
  TableCodes<kPacking> codes;
  CodedFactors<kPacking> factors;

  __device__ TablePatch(const DeviceMatrix& matrix, int strip, int across)
      : codes(matrix.data + matrix.patch_offset(strip, across), matrix.scheme),
        factors(matrix.data + matrix.patch_offset(strip, across), matrix.scheme) {}

  __device__ Chunk<float> weights(int group, int lower, const Scheme& /*scheme*/) const {
    const float times = factors.share(factors.step, group, lower);
    const float plus = factors.kMins ? factors.share(factors.min, group, lower) : 0;
    return scaled_bytes(codes(group, lower), codes(group, 2 + lower), times, plus);
  }
};

struct Fp8Patch {
  Codes<8> codes;
  CodedFactors<Packing::kFp8> factors;

  __device__ Fp8Patch(const std::byte* patch, const Scheme& scheme)
      : codes(patch), factors(patch, scheme) {}
  __device__ Fp8Patch(const DeviceMatrix& matrix, int strip, int across)
      : Fp8Patch(matrix.data + matrix.patch_offset(strip, across), matrix.scheme) {}

  __device__ Chunk<float> weights(int group, int lower, const Scheme& /*scheme*/) const {
    const float times = factors.share(factors.step, group, lower);
    Chunk<float> result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 two = small_e4m3(codes(group, i / 2 * 2 + lower) << (i % 2 == 0 ? 8 : 0));
      result.at[i / 2 * 4 + i % 2] = two.x * times;
      result.at[i / 2 * 4 + i % 2 + 2] = two.y * times;
    }
    return result;
  }
};

template <class P>
struct PatchType {
  using Type = P;
};

// Calls `use` with the PatchType that reads the scheme.
template <class Use>
void with_patch(const Scheme& scheme, const Use& use) {
  switch (packing_of(scheme)) {
    case Packing::kTable8:
      return use(PatchType<TablePatch<Packing::kTable8>>());
    case Packing::kTable16:
      return use(PatchType<TablePatch<Packing::kTable16>>());
    case Packing::kFp8:
      return use(PatchType<Fp8Patch>());
    case Packing::kWhole:
      if (code_width(scheme) == 4) return use(PatchType<Patch<4>>());
      if (code_width(scheme) == 6) return use(PatchType<Patch<6>>());
      return use(PatchType<Patch<8>>());
  }
}

}  // namespace pd::cuda
