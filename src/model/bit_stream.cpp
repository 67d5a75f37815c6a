#include "model/bit_stream.h"

#include <array>
#include <cstring>

namespace pd {
namespace {

// Eight codes fit one word either way. They are moved by halves, then quarters, then eighths.
template <int kBits>
struct Eight {
  static constexpr std::uint64_t kFours = (std::uint64_t{1} << 4 * kBits) - 1;
  static constexpr std::uint64_t kTwos = ((std::uint64_t{1} << 2 * kBits) - 1) * 0x100000001;
  static constexpr std::uint64_t kOnes = ((std::uint64_t{1} << kBits) - 1) * 0x1000100010001;

  static void unpack(const std::byte* stream, std::span<std::uint8_t> codes) {
    // A whole word is the fastest to load, wherever the stream has that much left.
    const std::byte* end = stream + codes.size() / 8 * kBits;
    std::uint8_t* out = codes.data();
    for (; stream < end; stream += kBits, out += 8) {
      std::uint64_t word = 0;
      if (end - stream >= 8) [[likely]] {
        std::memcpy(&word, stream, 8);
      } else {
        std::memcpy(&word, stream, kBits);
      }
      word = (word & kFours) | (word >> 4 * kBits & kFours) << 32;
      word = (word & kTwos) | (word >> 2 * kBits & kTwos) << 16;
      word = (word & kOnes) | (word >> kBits & kOnes) << 8;
      std::memcpy(out, &word, 8);
    }
  }

  static void pack(std::span<const std::uint8_t> codes, std::byte* stream) {
    for (std::size_t at = 0; at < codes.size(); at += 8, stream += kBits) {
      std::uint64_t word = 0;
      std::memcpy(&word, &codes[at], 8);
      word = (word & kOnes) | (word >> 8 & kOnes) << kBits;
      word = (word & kTwos) | (word >> 16 & kTwos) << 2 * kBits;
      word = (word & kFours) | (word >> 32) << 4 * kBits;
      std::memcpy(stream, &word, kBits);
    }
  }
};

struct Coder {
  decltype(&Eight<8>::unpack) unpack;
  decltype(&Eight<8>::pack) pack;
};

template <int... kBits>
constexpr std::array kCodersOf = {Coder{Eight<kBits>::unpack, Eight<kBits>::pack}...};
constexpr const auto& kCoders = kCodersOf<1, 2, 3, 4, 5, 6, 7, 8>;

}  // namespace

void unpack_codes(const std::byte* stream, int bits, std::span<std::uint8_t> codes) {
  kCoders[bits - 1].unpack(stream, codes);
}

void pack_codes(std::span<const std::uint8_t> codes, int bits, std::byte* stream) {
  kCoders[bits - 1].pack(codes, stream);
}

}  // namespace pd
