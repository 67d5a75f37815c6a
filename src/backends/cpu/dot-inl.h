// Sums of byte products, with and without an instruction for them. Included once for each
// instruction set.
//
// Each way has the same members. sum<kBits, kCount> gives, in each lane, the sum over kCount code
// vectors from `first` of (code - centre) * input, given the `start` that start() made of those
// inputs' sums: `even` over columns 0 and 1 of every four, `odd` over the others.

#if defined(PD_CPU_DOT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PD_CPU_DOT_INL_H
#undef PD_CPU_DOT_INL_H
#else
#define PD_CPU_DOT_INL_H
#endif

#include <cstring>

#include "backends/cpu/panels.h"
#include "backends/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pd::cpu::HWY_NAMESPACE {

constexpr hn::ScalableTag<std::uint8_t> kBytes;
constexpr hn::ScalableTag<std::int8_t> kSignedBytes;
constexpr hn::ScalableTag<std::int16_t> kShorts;
constexpr hn::ScalableTag<std::int32_t> kInts;
using Bytes = hn::Vec<decltype(kBytes)>;
using Shorts = hn::Vec<decltype(kShorts)>;
using Ints = hn::Vec<decltype(kInts)>;

// Inputs 4j to 4j + 3, in every lane.
HWY_INLINE auto four_inputs(const Int8Chunk& input, int j) {
  std::int32_t word = 0;
  std::memcpy(&word, input.values + 4 * j, sizeof(word));
  return hn::BitCast(kSignedBytes, hn::Set(kInts, word));
}

// Products are summed in pairs into 16-bit lanes, and widened once. The sums may wrap on the way,
// but the last one fits: 16 products of centred 5-bit codes do, and 8 of 6-bit ones.
struct PairSums {
  static constexpr int start(int centre, int even, int odd) {
    const int factor = centre == 128 ? -8 : -centre;  // an 8-bit code's centre is its high half's
    return static_cast<int>(static_cast<std::uint16_t>(factor * even) |
                            static_cast<std::uint32_t>(factor * odd) << 16);
  }

  template <int kCount>
  static HWY_INLINE Shorts add(Shorts sums, const Bytes* codes, int first, const Int8Chunk& input) {
    HWY_UNROLL(8)
    for (int j = first; j < first + kCount; ++j) {
      sums = hn::Add(sums, hn::SatWidenMulPairwiseAdd(kShorts, codes[j], four_inputs(input, j)));
      keep_in_order(sums);
    }
    return sums;
  }

  template <int kBits, int kCount>
  static HWY_INLINE Ints sum(const Bytes* codes, int first, const Int8Chunk& input, int start) {
    const Shorts from = hn::BitCast(kShorts, hn::Set(kInts, start));
    const auto widened = [](Shorts sums, std::int16_t factor) HWY_ATTR {
      return hn::WidenMulPairwiseAdd(kInts, sums, hn::Set(kShorts, factor));
    };
    if constexpr (kBits < 8) return widened(add<kCount>(from, codes, first, input), 1);
    // A pair of whole bytes' products would saturate, so their halves go separately.
    Shorts high = from;
    Shorts low = hn::Zero(kShorts);
    HWY_UNROLL(8)
    for (int j = 0; j < kCount; ++j) {
      low = add<1>(low, codes, j, input);
      high = add<1>(high, codes + kCount, j, input);
    }
    return hn::Add(widened(high, 16), widened(low, 1));
  }

  // Gets 8-bit codes, in the first eight of sixteen vectors, ready for sum.
  static HWY_INLINE void prepare_bytes(Bytes* codes) {
    HWY_UNROLL(8)
    for (int j = 0; j < 8; ++j) {
      codes[8 + j] = hn::ShiftRight<4>(codes[j]);
      codes[j] = hn::And(codes[j], hn::Set(kBytes, 15));
    }
  }

 private:
  // GCC would otherwise make all the products first, and run out of registers.
  static HWY_INLINE void keep_in_order([[maybe_unused]] Shorts& sums) {
#if HWY_ARCH_X86_64
    asm("" : "+v"(sums.raw));
#endif
  }
};

#undef PD_CPU_QUAD_SUMS
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2 || (HWY_ARCH_ARM_A64 && HWY_TARGET_IS_NEON)
#define PD_CPU_QUAD_SUMS

// Four products at a time into 32-bit lanes: VNNI, or Arm's dot product. Highway offers these only
// along with features that many processors which have them lack, hence the assembly.
struct QuadSums {
  static constexpr bool kSignedCodes = HWY_ARCH_ARM_A64;

  static constexpr int start(int centre, int even, int odd) {
    return kSignedCodes && centre == 128 ? 0 : -centre * (even + odd);
  }

  template <int kBits, int kCount>
  static HWY_INLINE Ints sum(const Bytes* codes, int first, const Int8Chunk& input, int start) {
    Ints sums = hn::Set(kInts, start);
    HWY_UNROLL(8)
    for (int j = first; j < first + kCount; ++j) {
#if HWY_TARGET == HWY_AVX3
      asm("vpdpbusd %2, %1, %0"
          : "+v"(sums.raw)
          : "v"(codes[j].raw), "v"(four_inputs(input, j).raw));
#elif HWY_TARGET == HWY_AVX2
      asm("%{vex%} vpdpbusd %2, %1, %0"
          : "+x"(sums.raw)
          : "x"(codes[j].raw), "x"(four_inputs(input, j).raw));
#else
      sums = with_lane(sums, codes[j], hn::Load(kSignedBytes, input.values + j / 4 * 16), j % 4);
#endif
    }
    return sums;
  }

  static HWY_INLINE void prepare_bytes(Bytes* codes) {
    HWY_UNROLL(8)
    for (int j = 0; j < 8 && kSignedCodes; ++j) codes[j] = hn::Xor(codes[j], hn::Set(kBytes, 128));
  }

#if HWY_ARCH_ARM_A64
 private:
  template <int kLane = 0>
  static HWY_INLINE Ints with_lane(Ints sums, Bytes codes, hn::Vec128<std::int8_t> inputs,
                                   int lane) {
    if constexpr (kLane < 3) {
      if (lane != kLane) return with_lane<kLane + 1>(sums, codes, inputs, lane);
    }
#ifdef __ARM_FEATURE_DOTPROD
    sums.raw = vdotq_laneq_s32(sums.raw, vreinterpretq_s8_u8(codes.raw), inputs.raw, kLane);
#else
    asm(".arch armv8.2-a+dotprod+crypto\n\tsdot %0.4s, %1.16b, %2.4b[%3]"
        : "+w"(sums.raw)
        : "w"(codes.raw), "w"(inputs.raw), "i"(kLane));
#endif
    return sums;
  }
#endif
};
#endif

}  // namespace pd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
