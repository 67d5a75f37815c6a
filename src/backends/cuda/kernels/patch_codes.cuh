#pragma once

// A lane's codes for one span of a patch, which matrix.h describes. Each class gives a quarter of
// either group as four signed bytes, and half of a quarter as two exact 16-bit floats, which are
// those bytes over kPairGain.

#include "backends/cuda/kernels/common.cuh"

namespace pd::cuda {

constexpr float kPairGain = 64;

template <class T>
using Pair = std::conditional_t<std::is_same_v<T, half>, half2, nv_bfloat162>;

template <class T>
__device__ Pair<T> as_pair(unsigned bits) {
  return *reinterpret_cast<const Pair<T>*>(&bits);
}

// (bits & mask) ^ flips, which the compiler would make two instructions.
__device__ inline unsigned mask_and_flip(unsigned bits, unsigned mask, unsigned flips) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(bits) : "r"(mask), "r"(flips));
  return bits;
}

// The signed kBits from bit kAt of each half of the word, scaled to [-2, 2). They become the
// mantissa of a larger number, which is much faster than a conversion.
template <class T, int kBits, int kAt>
__device__ Pair<T> signed_pair(unsigned word) {
  constexpr int kMantissa = std::is_same_v<T, half> ? 10 : 7;
  constexpr int kBias = std::is_same_v<T, half> ? 15 : 127;
  constexpr unsigned kBoth = 0x00010001;
  if constexpr (kBits > kMantissa) {
    return __hsub2(as_pair<T>(mask_and_flip(word >> kAt, 0x7F * kBoth, 0x4000 * kBoth)),
                   as_pair<T>(mask_and_flip(word >> kAt, 0x80 * kBoth, 0x4000 * kBoth)));
  } else if constexpr (kAt + kBits > kMantissa) {
    constexpr int kShift = kMantissa == 10 ? 8 : kAt;
    return signed_pair<T, kBits, kAt - kShift>(word >> kShift);
  } else {
    constexpr unsigned kZero =
        ((kBias + kMantissa - kAt - kBits + 2) << kMantissa | 1 << (kAt + kBits - 1)) * kBoth;
    return __hsub2(as_pair<T>(mask_and_flip(word, (((1 << kBits) - 1) << kAt) * kBoth, kZero)),
                   as_pair<T>(kZero));
  }
}

// From the upper kBits of bytes i and i + 2.
template <class T, int kBits>
__device__ Pair<T> pair_of_bytes(unsigned bytes, int i) {
  return i == 0 ? signed_pair<T, kBits, 8 - kBits>(bytes)
                : signed_pair<T, kBits, 16 - kBits>(bytes);
}

template <int kWidth>
class SpanWords {
 public:
  __device__ explicit SpanWords(const std::byte* span) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i + 4 <= kWidth; i += 4)
      *reinterpret_cast<uint4*>(words_ + i) = reinterpret_cast<const uint4*>(span)[i * 8 + lane];
    if constexpr (kWidth % 4 == 2) {
      *reinterpret_cast<uint2*>(words_ + kWidth - 2) =
          reinterpret_cast<const uint2*>(span)[(kWidth - 2) * 16 + lane];
    }
  }

 protected:
  alignas(16) unsigned words_[kWidth];
};

// Narrow codes fill the upper bits of their bytes, which the factors allow for.
template <int kWidth>
class WholeCodes : SpanWords<kWidth> {
 public:
  __device__ WholeCodes(const std::byte* codes, int span, const Scheme& /*scheme*/)
      : SpanWords<kWidth>(codes + span * span_bytes(kWidth)) {}

  __device__ unsigned bytes(int group, int quarter) const {
    if constexpr (kWidth == 8) return this->words_[4 * group + quarter];
    unsigned bytes = this->words_[2 * group + quarter % 2] << quarter / 2 * 4 & 0xF0F0F0F0;
    if constexpr (kWidth == 6) {
      const unsigned rest = this->words_[4 + group];
      bytes |= (quarter == 0 ? rest << 2 : rest >> (2 * quarter - 2)) & 0x0C0C0C0C;
    }
    return bytes;
  }

  template <class T>
  __device__ Pair<T> pair(int group, int quarter, int i) const {
    if constexpr (kWidth == 4) {
      const unsigned word = this->words_[2 * group + quarter % 2];
      if (quarter < 2) return pair_of_bytes<T, 4>(word, i);
      return i == 0 ? signed_pair<T, 4, 0>(word) : signed_pair<T, 4, 8>(word);
    } else {
      return pair_of_bytes<T, kWidth>(bytes(group, quarter), i);
    }
  }
};

template <Packing kPacking>
class TableCodes : SpanWords<kPacking == Packing::kTable8 ? 2 : 4> {
  static constexpr bool kNarrow = kPacking == Packing::kTable8;

 public:
  __device__ TableCodes(const std::byte* codes, int span, const Scheme& scheme)
      : TableCodes(codes + span * span_bytes(kNarrow ? scheme.bits : 4), scheme) {}

  __device__ unsigned bytes(int group, int quarter) const {
    const int half = quarter / 2 * 16;
    if constexpr (kNarrow) {
      const unsigned low = this->words_[group] >> (half + quarter % 2 * 2) & 0x3333;
      const unsigned third = __funnelshift_r(thirds_, thirds_, half + group * 2 + quarter % 2 + 30);
      return __byte_perm(table_[0], table_[1], low | (third & 0x4444));
    } else {
      const unsigned word = this->words_[2 * group + quarter % 2];
      const unsigned within = (word & 0x77777777) >> half;
      return permute(permute(table_[0], table_[1], within), permute(table_[2], table_[3], within),
                     mask_and_flip(word >> 1, 0x44444444, 0x32103210) >> half);
    }
  }

  template <class T>
  __device__ Pair<T> pair(int group, int quarter, int i) const {
    return pair_of_bytes<T, 8>(bytes(group, quarter), i);
  }

 private:
  __device__ TableCodes(const std::byte* span, const Scheme& scheme)
      : SpanWords<kNarrow ? 2 : 4>(span) {
    if (kNarrow && scheme.bits == 3)
      thirds_ = reinterpret_cast<const unsigned*>(span + span_bytes(2))[threadIdx.x % 32];
    const auto* book = reinterpret_cast<const unsigned*>(&scheme.book.values);
#pragma unroll
    for (int i = 0; i < 4; ++i) table_[i] = book[i];
    if (kNarrow && scheme.whole()) {
      table_[0] = scheme.affine ? 0x03020100 : 0xFFFEFDFC;
      table_[1] = 0x03020100;
    }
  }

  // __byte_perm, without its masking of the selectors.
  __device__ static unsigned permute(unsigned low, unsigned high, unsigned selectors) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
    return low;
  }

  unsigned thirds_ = 0;
  unsigned table_[4];
};

// The E4M3 floats in bytes i and i + 2, over kE4M3Gain. That is what their bits mean in an f16.
constexpr float kE4M3Gain = 256;
template <class T>
__device__ Pair<T> small_e4m3(unsigned bytes, int i) {
  const unsigned upper = i == 0 ? bytes << 8 : bytes;
  if constexpr (std::is_same_v<T, half>) {
    return as_pair<T>((upper & 0x80008000) | (upper >> 1 & 0x3F803F80));
  } else {
    constexpr unsigned kBetweenBiases = 0x77807780;  // 2^112
    return __hmul2(as_pair<T>((upper & 0x80008000) | (upper >> 4 & 0x07F007F0)),
                   as_pair<T>(kBetweenBiases));
  }
}

// These are no whole numbers, and so have only pairs.
class Fp8Codes : SpanWords<8> {
 public:
  __device__ Fp8Codes(const std::byte* codes, int span, const Scheme& /*scheme*/)
      : SpanWords(codes + span * span_bytes(8)) {}

  template <class T>
  __device__ Pair<T> pair(int group, int quarter, int i) const {
    return small_e4m3<T>(words_[4 * group + quarter], i);
  }
};

}  // namespace pd::cuda
