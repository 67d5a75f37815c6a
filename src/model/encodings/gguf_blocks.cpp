// As in gguf/types.cpp, the loops over codes have fixed lengths, no branches and no aliasing.

#include "model/encodings/gguf_blocks.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "model/bit_stream.h"
#include "model/encodings/iq_grids.h"

namespace pd::encodings {
namespace {

using Byte = std::uint8_t;
using Half = std::uint16_t;

template <class T>
T read_at(const Byte* from) {
  T value;
  std::memcpy(&value, from, sizeof(value));
  return value;
}

void put_half(std::vector<std::byte>& numbers, std::size_t index, Half bits) {
  std::memcpy(&numbers[index * sizeof(bits)], &bits, sizeof(bits));
}

Half negated(Half bits) { return bits ^ 0x8000; }

// The lowest field of each of kCount bytes, then the next field of each, and so on.
template <int kBits, int kCount>
void split_fields(const Byte* __restrict packed, Byte* __restrict codes) {
#pragma GCC unroll 4
  for (int field = 0; field < 8 / kBits; ++field) {
    for (int i = 0; i < kCount; ++i) {
      codes[field * kCount + i] = packed[i] >> field * kBits & ((1 << kBits) - 1);
    }
  }
}

int nibble_at(const Byte* packed, int index) { return packed[index / 2] >> index % 2 * 4 & 15; }

// Where a block of 256 weights goes.
struct Target {
  std::size_t block;
  Byte* codes;
  std::int8_t* factors;

  void set_factor(int group, int factor) const {
    factors[group] = static_cast<std::int8_t>(factor);
  }
  // The IQ types count only odd factors.
  void set_odd_factor(int group, unsigned count) const {
    factors[group] = static_cast<std::int8_t>(2 * count + 1);
  }
  void set_eight(int eight, std::uint64_t word) const { std::memcpy(codes + 8 * eight, &word, 8); }
};

// `decode` fills in one block's target from its bytes, and returns its scale.
template <class Decode>
void each_block(const Byte* row, std::size_t bytes, CodedRow& out, const Decode& decode) {
  const std::size_t groups = 256 / out.scheme.group;
  for (std::size_t block = 0; block < out.codes.size() / 256; ++block, row += bytes) {
    const Target target = {block, &out.codes[block * 256], &out.group_scales[block * groups]};
    put_half(out.scales, block, decode(row, target));
  }
}

// A byte for each field of kBits bits.
template <int kBits>
constexpr std::uint64_t spread_fields(unsigned fields) {
  std::uint64_t bytes = 0;
  for (int i = 0; fields != 0; ++i, fields >>= kBits) {
    bytes |= std::uint64_t{fields & ((1U << kBits) - 1)} << 8 * i;
  }
  return bytes;
}

template <int kBits>
constexpr auto kSpread = [] {
  std::array<std::uint64_t, 256> table = {};
  for (unsigned byte = 0; byte < table.size(); ++byte) table[byte] = spread_fields<kBits>(byte);
  return table;
}();

// Eight signs from the lowest seven bits; the number of minuses is even.
unsigned even_signs(unsigned bits) { return (bits & 127) | (std::popcount(bits & 127) & 1) << 7; }

// Eight codes of 3 bits, from a grid point and the highest bit of each.
std::uint64_t one_point(unsigned point, unsigned signs) {
  return kSpread<2>[point & 255] | kSpread<2>[point >> 8] << 32 | kSpread<1>[signs] << 2;
}

// Eight codes of 4 bits, likewise.
std::uint64_t two_points(unsigned first, unsigned second, unsigned signs) {
  const auto four = [](unsigned point) {
    return kSpread<4>[point & 255] | kSpread<4>[point >> 8] << 16;
  };
  return four(first) | four(second) << 32 | kSpread<1>[signs] << 3;
}

void add_third_bits(const Byte* __restrict bits, Byte* __restrict codes) {
#pragma GCC unroll 8
  for (int run = 0; run < 8; ++run) {
    for (int i = 0; i < 32; ++i) codes[32 * run + i] |= (bits[i] & 1 << run) != 0 ? 4 : 0;
  }
}

// Each byte is a fraction of 256, whose first digits in base 3 are codes.
template <int kDigits, int kCount>
void split_thirds(const Byte* __restrict packed, Byte* __restrict codes) {
  for (int digit = 0, power = 1; digit < kDigits; ++digit, power *= 3) {
    for (int i = 0; i < kCount; ++i) {
      codes[digit * kCount + i] = static_cast<Byte>(packed[i] * power) * 3 >> 8;
    }
  }
}

// For blocks of kWeights whose weights are scale * (code - 1), which an affine scheme holds.
template <std::size_t kWeights, class Split>
void each_ternary_block(const Byte* row, std::size_t bytes, std::size_t scale_at, CodedRow& out,
                        const Split& split) {
  const std::size_t parts = kWeights / out.scheme.block;
  for (std::size_t block = 0; block < out.codes.size() / kWeights; ++block, row += bytes) {
    split(row, &out.codes[block * kWeights]);
    const auto scale = read_at<Half>(row + scale_at);
    for (std::size_t part = block * parts; part < (block + 1) * parts; ++part) {
      put_half(out.scales, part, scale);
      put_half(out.mins, part, negated(scale));
    }
  }
}

}  // namespace

// 16 bytes of factors, 64 of codes, the scale, and a min to subtract.
void decode_q2_k(const Byte* row, CodedRow& out) {
  each_block(row, 84, out, [&](const Byte* from, const Target& to) {
    for (int group = 0; group < 16; ++group) {
      to.set_factor(group, from[group] & 15);
      out.group_mins[to.block * 16 + group] = static_cast<std::int8_t>(from[group] >> 4);
    }
    split_fields<2, 32>(from + 16, to.codes);
    split_fields<2, 32>(from + 48, to.codes + 128);
    put_half(out.mins, to.block, negated(read_at<Half>(from + 82)));
    return read_at<Half>(from + 80);
  });
}

// 32 bytes of third bits, 64 of pairs, the factors' nibbles and upper pairs, and the scale.
void decode_q3_k(const Byte* row, CodedRow& out) {
  each_block(row, 110, out, [](const Byte* from, const Target& to) {
    split_fields<2, 32>(from + 32, to.codes);
    split_fields<2, 32>(from + 64, to.codes + 128);
    add_third_bits(from, to.codes);
    std::array<Byte, 16> low;
    std::array<Byte, 16> high;
    split_fields<4, 8>(from + 96, low.data());
    split_fields<2, 4>(from + 104, high.data());
    for (int group = 0; group < 16; ++group)
      to.set_factor(group, low[group] + 16 * high[group] - 32);
    return read_at<Half>(from + 108);
  });
}

// The scale, the factors' upper pairs and nibbles, and 16 bytes for each group.
void decode_iq4_xs(const Byte* row, CodedRow& out) {
  each_block(row, 136, out, [](const Byte* from, const Target& to) {
    const auto high = read_at<Half>(from + 2);
    for (int group = 0; group < 8; ++group) {
      to.set_factor(group, nibble_at(from + 4, group) + 16 * (high >> 2 * group & 3) - 32);
      split_fields<4, 16>(from + 8 + 16 * group, to.codes + 32 * group);
    }
    return read_at<Half>(from);
  });
}

// The scale, 64 grid indices, 8 bytes of their ninth bits, 32 of signs, and 4 of factors.
void decode_iq3_s(const Byte* row, CodedRow& out) {
  each_block(row, 110, out, [](const Byte* from, const Target& to) {
    const auto ninth = read_at<std::uint64_t>(from + 66);
    const auto point = [&](int at) { return kIq3SGrid[from[2 + at] | (ninth >> at & 1) << 8]; };
    for (int eight = 0; eight < 32; ++eight) {
      to.set_eight(eight, two_points(point(2 * eight), point(2 * eight + 1), from[74 + eight]));
    }
    for (int group = 0; group < 8; ++group) to.set_odd_factor(group, nibble_at(from + 106, group));
    return read_at<Half>(from);
  });
}

// The scale, 64 grid indices, and for each group a word of four times seven signs and the factor.
void decode_iq3_xxs(const Byte* row, CodedRow& out) {
  each_block(row, 98, out, [](const Byte* from, const Target& to) {
    for (int group = 0; group < 8; ++group) {
      auto word = read_at<std::uint32_t>(from + 66 + 4 * group);
      for (int eight = 4 * group; eight < 4 * group + 4; ++eight, word >>= 7) {
        to.set_eight(eight, two_points(kIq3XxsGrid[from[2 + 2 * eight]],
                                       kIq3XxsGrid[from[3 + 2 * eight]], even_signs(word)));
      }
      to.set_odd_factor(group, word);
    }
    return read_at<Half>(from);
  });
}

// The scale, 32 grid indices, 32 bytes of signs, 8 of the indices' upper pairs, and 8 of factors.
void decode_iq2_s(const Byte* row, CodedRow& out) {
  each_block(row, 82, out, [](const Byte* from, const Target& to) {
    auto upper = read_at<std::uint64_t>(from + 66);
    for (int eight = 0; eight < 32; ++eight, upper >>= 2) {
      to.set_eight(eight,
                   one_point(kIq2SGrid[from[2 + eight] | (upper & 3) << 8], from[34 + eight]));
    }
    for (int group = 0; group < 16; ++group) to.set_odd_factor(group, nibble_at(from + 74, group));
    return read_at<Half>(from);
  });
}

// The scale, 32 words of a 9-bit grid index and seven signs, and 8 bytes of factors.
void decode_iq2_xs(const Byte* row, CodedRow& out) {
  each_block(row, 74, out, [](const Byte* from, const Target& to) {
    for (int eight = 0; eight < 32; ++eight) {
      const auto word = read_at<std::uint16_t>(from + 2 + 2 * eight);
      to.set_eight(eight, one_point(kIq2XsGrid[word & 511], even_signs(word >> 9)));
    }
    for (int group = 0; group < 16; ++group) to.set_odd_factor(group, nibble_at(from + 66, group));
    return read_at<Half>(from);
  });
}

// The scale, and for each 32 weights four grid indices and a word as in IQ3_XXS.
void decode_iq2_xxs(const Byte* row, CodedRow& out) {
  each_block(row, 66, out, [](const Byte* from, const Target& to) {
    for (int run = 0; run < 8; ++run) {
      const Byte* indices = from + 2 + 8 * run;
      auto word = read_at<std::uint32_t>(indices + 4);
      for (int i = 0; i < 4; ++i, word >>= 7) {
        to.set_eight(4 * run + i, one_point(kIq2XxsGrid[indices[i]], even_signs(word)));
      }
      to.set_odd_factor(2 * run, word);
      to.set_odd_factor(2 * run + 1, word);
    }
    return read_at<Half>(from);
  });
}

// 32 grid indices, and for each a nibble of three more bits and the eighth's sign. Then four words,
// each with four factors of 3 bits and a nibble of the scale.
void decode_iq1_m(const Byte* row, CodedRow& out) {
  each_block(row, 56, out, [](const Byte* from, const Target& to) {
    for (int eight = 0; eight < 32; ++eight) {
      const int upper = nibble_at(from + 32, eight);
      to.set_eight(eight, one_point(kIq1Grid[from[eight] | (upper & 7) << 8], upper / 8 * 255));
    }
    unsigned scale = 0;
    for (int part = 0; part < 4; ++part) {
      unsigned word = read_at<std::uint16_t>(from + 48 + 2 * part);
      for (int i = 0; i < 4; ++i, word >>= 3) to.set_odd_factor(4 * part + i, word & 7);
      scale |= word << 4 * part;
    }
    return static_cast<Half>(scale);
  });
}

// The scale and 32 grid indices. Then for each 32 weights a word: three more bits of each index,
// the factor, and the eighth's sign.
void decode_iq1_s(const Byte* row, CodedRow& out) {
  each_block(row, 50, out, [](const Byte* from, const Target& to) {
    for (int run = 0; run < 8; ++run) {
      unsigned word = read_at<std::uint16_t>(from + 34 + 2 * run);
      const unsigned signs = (word >> 15) * 255;
      for (int eight = 4 * run; eight < 4 * run + 4; ++eight, word >>= 3) {
        to.set_eight(eight, one_point(kIq1Grid[from[2 + eight] | (word & 7) << 8], signs));
      }
      to.set_odd_factor(2 * run, word & 7);
      to.set_odd_factor(2 * run + 1, word & 7);
    }
    return read_at<Half>(from);
  });
}

void decode_tq1_0(const Byte* row, CodedRow& out) {
  each_ternary_block<256>(row, 54, 52, out, [](const Byte* from, Byte* codes) {
    split_thirds<5, 32>(from, codes);
    split_thirds<5, 16>(from + 32, codes + 160);
    split_thirds<4, 4>(from + 48, codes + 240);
  });
}

void decode_tq2_0(const Byte* row, CodedRow& out) {
  each_ternary_block<256>(row, 66, 64, out, [](const Byte* from, Byte* codes) {
    split_fields<2, 32>(from, codes);
    split_fields<2, 32>(from + 32, codes + 128);
  });
}

// A bit stands for -1 or 1, which are codes 0 and 2.
void decode_q1_0(const Byte* row, CodedRow& out) {
  each_ternary_block<128>(row, 18, 0, out, [](const Byte* from, Byte* codes) {
    for (int eight = 0; eight < 16; ++eight) {
      const std::uint64_t word = kSpread<1>[from[2 + eight]] << 1;
      std::memcpy(codes + 8 * eight, &word, 8);
    }
  });
}

void decode_q2_0(const Byte* row, CodedRow& out) {
  each_ternary_block<64>(row, 18, 0, out, [](const Byte* from, Byte* codes) {
    unpack_codes(reinterpret_cast<const std::byte*>(from + 2), 2, {codes, 64});
  });
}

// An exponent, and 16 bytes of codes.
void decode_mxfp4(const Byte* row, CodedRow& out) {
  Byte* codes = out.codes.data();
  for (std::int8_t& factor : out.group_scales) {
    factor = static_cast<std::int8_t>(row[0]);
    split_fields<4, 16>(row + 1, codes);
    row += 17;
    codes += 32;
  }
  out.set_row_scale(1);
}

// Four factors, and 8 bytes of codes for each. A factor has no sign, and ggml reads a NaN as 0.
void decode_nvfp4(const Byte* row, CodedRow& out) {
  for (std::size_t first = 0; first < out.group_scales.size(); first += 4, row += 36) {
    for (std::size_t i = 0; i < 4; ++i) {
      out.group_scales[first + i] = static_cast<std::int8_t>(row[i] == 127 ? 0 : row[i] & 127);
      split_fields<4, 8>(row + 4 + 8 * i, &out.codes[16 * (first + i)]);
    }
  }
  out.set_row_scale(1);
}

void decode_f8_e4m3(const Byte* row, CodedRow& out) {
  std::memcpy(out.codes.data(), row, out.codes.size());
  std::ranges::fill(out.group_scales, kE8M0Bias);
  out.set_row_scale(1);
}

}  // namespace pd::encodings
