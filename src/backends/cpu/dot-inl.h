// Sums of byte products, with and without an instruction for them. Included once for each
// instruction set.
//
// Each way has the same members, and sums (code - centre) * input in each lane: open it with what
// start() made of the inputs' sums (`even` over columns 0 and 1 of every four, `odd` over the
// others), add code vectors with each token's inputs to that token's sums, and take the total.

#if defined(PD_CPU_DOT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PD_CPU_DOT_INL_H
#undef PD_CPU_DOT_INL_H
#else
#define PD_CPU_DOT_INL_H
#endif

#include <bit>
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
using SignedBytes = hn::Vec<decltype(kSignedBytes)>;
using Shorts = hn::Vec<decltype(kShorts)>;
using Ints = hn::Vec<decltype(kInts)>;

// Inputs 4j to 4j + 3, in every lane.
HWY_INLINE SignedBytes four_inputs(const Int8Chunk& input, int j) {
  std::int32_t word = 0;
  std::memcpy(&word, input.values + 4 * j, sizeof(word));
  return hn::BitCast(kSignedBytes, hn::Set(kInts, word));
}

// Products are summed in pairs into 16-bit lanes, and widened once. The sums may wrap on the way,
// but the last one fits: 16 products of centred 5-bit codes do, and 8 of 6-bit ones.
class PairSums {
 public:
  // AVX2's codes do not fit its registers, so tokens share their loads.
  static constexpr int kTokensTogether = HWY_TARGET == HWY_AVX2 ? 2 : 1;

  // A pair of whole bytes' products would saturate, and a sum of 7-bit codes' would wrap. So the
  // halves of such codes go separately.
  static constexpr int code_vectors(int bits) { return bits >= 7 ? 16 : 8; }

  static constexpr int start(int centre, int even, int odd) {
    const int factor =
        centre >= 64 ? -centre / 16 : -centre;  // in two halves, it is the high one's
    return static_cast<int>(static_cast<std::uint16_t>(factor * even) |
                            static_cast<std::uint32_t>(factor * odd) << 16);
  }

  static HWY_INLINE SignedBytes inputs(const Int8Chunk& input, int j) {
    return four_inputs(input, j);
  }

  HWY_INLINE void open(int start) {
    sums_ = hn::BitCast(kShorts, hn::Set(kInts, start));
    low_sums_ = hn::Zero(kShorts);
  }

  template <int kBits, int kTokens>
  static HWY_INLINE void add(const Bytes* codes, const SignedBytes* inputs, int j, PairSums* sums) {
    constexpr int kHalves = code_vectors(kBits) / 8;
    HWY_UNROLL(2)
    for (int half = 0; half < kHalves; ++half) {
      Bytes code = codes[8 * half + j];
      if constexpr (kTokens > 1) hold(code);  // or GCC loads it again for each token
      HWY_UNROLL(2)
      for (int t = 0; t < kTokens; ++t) {
        Shorts& sum = half == 0 ? sums[t].sums_ : sums[t].low_sums_;
        sum = hn::Add(sum, hn::SatWidenMulPairwiseAdd(kShorts, code, inputs[t]));
        hold(sum);  // or GCC makes all the products first, and runs out of registers
      }
    }
  }

  template <int kBits>
  HWY_INLINE Vec total() const {
    Ints whole = hn::WidenMulPairwiseAdd(kInts, sums_, hn::Set(kShorts, kBits >= 7 ? 16 : 1));
    if constexpr (kBits >= 7) {
      whole = hn::Add(whole, hn::WidenMulPairwiseAdd(kInts, low_sums_, hn::Set(kShorts, 1)));
    }
    return hn::ConvertTo(kFloats, whole);
  }

  // Gets 8-bit codes, in the first eight vectors, ready for add.
  static HWY_INLINE void prepare_bytes(Bytes* codes) {
    HWY_UNROLL(8)
    for (int j = 0; j < 8; ++j) {
      codes[8 + j] = hn::And(codes[j], hn::Set(kBytes, 15));
      codes[j] = hn::ShiftRight<4>(codes[j]);
    }
  }

 private:
  Shorts sums_, low_sums_;
};

#undef PD_CPU_QUAD_SUMS
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2 || (HWY_ARCH_ARM_A64 && HWY_TARGET_IS_NEON)
#define PD_CPU_QUAD_SUMS

// Four products at a time into 32-bit lanes: VNNI, or Arm's dot product. Highway offers these only
// along with features that many processors which have them lack, hence the assembly.
class QuadSums {
 public:
  // A sum starts from this number's bits, and so reads as a float that is kBias too large.
  static constexpr float kBias = 0x1.8p23F;
  static constexpr int kTokensTogether = 1;

  static constexpr int code_vectors(int /*bits*/) { return 8; }

  static constexpr int start(int centre, int even, int odd) {
    return std::bit_cast<int>(kBias) - (kSignedCodes && centre == 128 ? 0 : centre * (even + odd));
  }

  // Arm's instruction picks its four inputs out of a vector by itself.
  static HWY_INLINE SignedBytes inputs(const Int8Chunk& input, int j) {
    return HWY_ARCH_ARM_A64 ? hn::LoadU(kSignedBytes, input.values + j / 4 * 16)
                            : four_inputs(input, j);
  }

  HWY_INLINE void open(int start) { sums_ = hn::Set(kInts, start); }

  template <int kBits, int kTokens>
  static HWY_INLINE void add(const Bytes* codes, const SignedBytes* inputs, int j, QuadSums* sums) {
    HWY_UNROLL(2)
    for (int t = 0; t < kTokens; ++t) sums[t].add_quads(codes, inputs[t], j);
  }

  template <int kBits>
  HWY_INLINE Vec total() const {
    return hn::Sub(hn::BitCast(kFloats, sums_), splat(kBias));
  }

  static HWY_INLINE void prepare_bytes(Bytes* codes) {
    HWY_UNROLL(8)
    for (int j = 0; j < 8 && kSignedCodes; ++j) codes[j] = hn::Xor(codes[j], hn::Set(kBytes, 128));
  }

 private:
  static constexpr bool kSignedCodes = HWY_ARCH_ARM_A64;

  template <int kLane = 0>
  HWY_INLINE void add_quads(const Bytes* codes, SignedBytes inputs, int j) {
#if HWY_TARGET == HWY_AVX3
    asm("vpdpbusd %2, %1, %0" : "+v"(sums_.raw) : "v"(codes[j].raw), "v"(inputs.raw));
#elif HWY_TARGET == HWY_AVX2
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums_.raw) : "x"(codes[j].raw), "x"(inputs.raw));
#else
    if constexpr (kLane < 3) {
      if (j % 4 != kLane) return add_quads<kLane + 1>(codes, inputs, j);
    }
#ifdef __ARM_FEATURE_DOTPROD
    sums_.raw = vdotq_laneq_s32(sums_.raw, vreinterpretq_s8_u8(codes[j].raw), inputs.raw, kLane);
#else
    asm(".arch armv8.2-a+dotprod+crypto\n\tsdot %0.4s, %1.16b, %2.4b[%3]"
        : "+w"(sums_.raw)
        : "w"(codes[j].raw), "w"(inputs.raw), "i"(kLane));
#endif
#endif
  }

  Ints sums_;
};
#endif

}  // namespace pd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
