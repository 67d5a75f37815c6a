// Every device decodes a whole file as it loads. So the loops over codes have fixed lengths, no
// branches and no aliasing, which is what a compiler needs to use vectors at -O2.

#include "model/gguf/types.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstring>
#include <utility>

#include "model/encodings/codebooks.h"
#include "model/encodings/gguf_blocks.h"

namespace pd::gguf {
namespace {

using Byte = std::uint8_t;

constexpr int kHalf = 2;  // the bytes of an f16

// For each byte, its eight bits as the fifth bits of eight codes.
constexpr auto kFifthBits = [] {
  std::array<std::uint64_t, 256> table = {};
  for (std::uint64_t byte = 0; byte < table.size(); ++byte) {
    for (int bit = 0; bit < 8; ++bit) table[byte] |= (byte >> bit & 1) << (8 * bit + 4);
  }
  return table;
}();

// The low nibbles of `kCount` bytes, then the high ones.
template <int kCount>
void split_nibbles(const Byte* __restrict packed, Byte* __restrict codes) {
  for (int i = 0; i < kCount; ++i) codes[i] = packed[i] & 15;
  for (int i = 0; i < kCount; ++i) codes[kCount + i] = packed[i] >> 4;
}

// 32 codes from 4 bytes of fifth bits and 16 of nibbles, eight to a word.
void split_five_bits(const Byte* __restrict packed, Byte* __restrict codes) {
  constexpr std::uint64_t kLowNibbles = 0x0F0F0F0F0F0F0F0F;
  for (int half = 0; half < 2; ++half) {
    std::uint64_t nibbles;
    std::memcpy(&nibbles, packed + 4 + 8 * half, 8);
    const std::uint64_t low = (nibbles & kLowNibbles) | kFifthBits[packed[half]];
    const std::uint64_t high = (nibbles >> 4 & kLowNibbles) | kFifthBits[packed[2 + half]];
    std::memcpy(codes + 8 * half, &low, 8);
    std::memcpy(codes + 16 + 8 * half, &high, 8);
  }
}

void unsign_bytes(const Byte* __restrict packed, Byte* __restrict codes) {
  for (int i = 0; i < 32; ++i) codes[i] = packed[i] ^ 0x80;
}

// Q4_0, Q4_1, Q5_0, Q5_1, Q8_0 and IQ4_NL: a scale, perhaps a min, and 32 codes.
template <int kBits, bool kAffine>
void decode_small_blocks(const Byte* row, CodedRow& out) {
  Byte* codes = out.codes.data();
  std::byte* scales = out.scales.data();
  std::byte* mins = out.mins.data();
  const std::size_t blocks = out.codes.size() / 32;
  for (std::size_t block = 0; block < blocks; ++block, row += 4 * kBits, codes += 32) {
    std::memcpy(scales + block * kHalf, row, kHalf);
    if constexpr (kAffine) std::memcpy(mins + block * kHalf, row + kHalf, kHalf);
    row += kAffine ? 2 * kHalf : kHalf;
    if constexpr (kBits == 4) split_nibbles<16>(row, codes);
    if constexpr (kBits == 5) split_five_bits(row, codes);
    if constexpr (kBits == 8) unsign_bytes(row, codes);
  }
}

// Eight scales and eight mins of six bits each, from 12 bytes. Each word holds four of them.
void split_six_bits(const Byte* packed, std::int8_t* scales, std::int8_t* mins) {
  std::array<std::uint32_t, 3> words;
  std::memcpy(words.data(), packed, sizeof(words));
  const auto write = [](std::uint32_t first, std::uint32_t nibbles, std::int8_t* to) {
    const std::uint64_t last = (nibbles & 0x0F0F0F0F) | (first >> 2 & 0x30303030);
    const std::uint64_t all = (first & 0x3F3F3F3F) | last << 32;
    std::memcpy(to, &all, sizeof(all));
  };
  write(words[0], words[2], scales);
  write(words[1], words[2] >> 4, mins);
}

// Group `kGroup` of a Q5_K block.
template <int kGroup>
void split_q5_k_group(const Byte* __restrict packed, Byte* __restrict codes) {
  const Byte* nibbles = packed + 32 + kGroup / 2 * 32;
  for (int i = 0; i < 32; ++i) {
    const Byte low = nibbles[i] >> kGroup % 2 * 4 & 15;
    codes[32 * kGroup + i] = low | ((packed[i] & 1 << kGroup) != 0 ? 16 : 0);
  }
}

// Q4_K and Q5_K: a scale, a min to subtract, the groups' factors, and 256 codes.
template <int kBits>
void decode_affine_k_blocks(const Byte* row, CodedRow& out) {
  const std::size_t blocks = out.codes.size() / 256;
  for (std::size_t block = 0; block < blocks; ++block, row += 16 + 32 * kBits) {
    const std::array<Byte, kHalf> negated_min = {row[2], static_cast<Byte>(row[3] ^ 0x80)};
    std::memcpy(&out.scales[block * kHalf], row, kHalf);
    std::memcpy(&out.mins[block * kHalf], negated_min.data(), kHalf);
    split_six_bits(row + 4, &out.group_scales[block * 8], &out.group_mins[block * 8]);
    const Byte* packed = row + 16;
    Byte* codes = &out.codes[block * 256];
    if constexpr (kBits == 4) {
      for (int at = 0; at < 128; at += 32) split_nibbles<32>(packed + at, codes + 2 * at);
    } else {
      [&]<int... kGroup>(std::integer_sequence<int, kGroup...>) {
        (split_q5_k_group<kGroup>(packed, codes), ...);
      }(std::make_integer_sequence<int, 8>());
    }
  }
}

// 128 codes from 64 bytes of nibbles and 32 of upper pairs of bits.
void split_q6_k_half(const Byte* __restrict low, const Byte* __restrict high,
                     Byte* __restrict codes) {
  for (int i = 0; i < 32; ++i) {
    codes[i] = (low[i] & 15) | (high[i] & 0x03) << 4;
    codes[32 + i] = (low[32 + i] & 15) | (high[i] & 0x0C) << 2;
    codes[64 + i] = low[i] >> 4 | (high[i] & 0x30);
    codes[96 + i] = low[32 + i] >> 4 | (high[i] & 0xC0) >> 2;
  }
}

// Nibbles, upper pairs of bits, 16 signed factors, and last the scale.
void decode_q6_k_blocks(const Byte* row, CodedRow& out) {
  const std::size_t blocks = out.codes.size() / 256;
  for (std::size_t block = 0; block < blocks; ++block, row += 210) {
    Byte* codes = &out.codes[block * 256];
    split_q6_k_half(row, row + 128, codes);
    split_q6_k_half(row + 64, row + 160, codes + 128);
    std::memcpy(&out.group_scales[block * 16], row + 192, 16);
    std::memcpy(&out.scales[block * kHalf], row + 208, kHalf);
  }
}

constexpr DType kF16 = DType::kF16;
constexpr Scheme kIq2 = table_scheme(3, 256, encodings::kIq2Book);
constexpr Scheme kIq1 = table_scheme(3, 256, encodings::kIq1Book);

constexpr auto kTypes = std::to_array<TensorType>({
    {0, "f32", 4, {.scale_type = DType::kF32}},
    {1, "f16", 2, {.scale_type = kF16}},
    {30, "bf16", 2, {.scale_type = DType::kBF16}},
    {8, "q8_0", 34, symmetric_scheme(8), decode_small_blocks<8, false>},
    {2, "q4_0", 18, symmetric_scheme(4), decode_small_blocks<4, false>},
    {3, "q4_1", 20, affine_scheme(4, 32, kF16), decode_small_blocks<4, true>},
    {6, "q5_0", 22, symmetric_scheme(5), decode_small_blocks<5, false>},
    {7, "q5_1", 24, affine_scheme(5, 32, kF16), decode_small_blocks<5, true>},
    {12, "q4_k", 144, grouped_scheme(4), decode_affine_k_blocks<4>},
    {13, "q5_k", 176, grouped_scheme(5), decode_affine_k_blocks<5>},
    {14, "q6_k", 210, grouped_scheme(6), decode_q6_k_blocks},
    {10, "q2_k", 84, grouped_scheme(2), encodings::decode_q2_k},
    {11, "q3_k", 110, grouped_scheme(3), encodings::decode_q3_k},
    {20, "iq4_nl", 18, table_scheme(4, 32, encodings::kIq4Book), decode_small_blocks<4, false>},
    {23, "iq4_xs", 136, table_scheme(4, 256, encodings::kIq4Book), encodings::decode_iq4_xs},
    {21, "iq3_s", 110, table_scheme(4, 256, encodings::kIq3SBook), encodings::decode_iq3_s},
    {18, "iq3_xxs", 98, table_scheme(4, 256, encodings::kIq3XxsBook), encodings::decode_iq3_xxs},
    {22, "iq2_s", 82, kIq2, encodings::decode_iq2_s},
    {17, "iq2_xs", 74, kIq2, encodings::decode_iq2_xs},
    {16, "iq2_xxs", 66, kIq2, encodings::decode_iq2_xxs},
    {29, "iq1_m", 56, kIq1, encodings::decode_iq1_m},
    {19, "iq1_s", 50, kIq1, encodings::decode_iq1_s},
    {34, "tq1_0", 54, affine_scheme(2, 128, kF16), encodings::decode_tq1_0, 2},
    {35, "tq2_0", 66, affine_scheme(2, 128, kF16), encodings::decode_tq2_0, 2},
    {41, "q1_0", 18, affine_scheme(2, 128, kF16), encodings::decode_q1_0},
    {42, "q2_0", 18, affine_scheme(2, 64, kF16), encodings::decode_q2_0},
    {39, "mxfp4", 17, fp4_scheme(FactorType::kE8M0), encodings::decode_mxfp4},
    {40, "nvfp4", 36, fp4_scheme(FactorType::kE4M3), encodings::decode_nvfp4, 2},
    {43, "f8_e4m3", 32, mxfp8_scheme(), encodings::decode_f8_e4m3},
});

constexpr auto kOtherTypes = std::to_array<std::pair<std::uint32_t, std::string_view>>({
    {4, "Q4_2"},
    {5, "Q4_3"},
    {9, "Q8_1"},
    {15, "Q8_K"},
    {24, "I8"},
    {25, "I16"},
    {26, "I32"},
    {27, "I64"},
    {28, "F64"},
    {31, "Q4_0_4_4"},
    {32, "Q4_0_4_8"},
    {33, "Q4_0_8_8"},
    {36, "IQ4_NL_4_4"},
    {37, "IQ4_NL_4_8"},
    {38, "IQ4_NL_8_8"},
});

}  // namespace

const TensorType* find_type(std::uint32_t id) {
  const auto found = std::ranges::find(kTypes, id, &TensorType::id);
  return found == kTypes.end() ? nullptr : &*found;
}

std::string unsupported_type_name(std::uint32_t id) {
  for (const auto& [other, name] : kOtherTypes) {
    if (other == id) return std::string(name);
  }
  return "number " + std::to_string(id);
}

std::string supported_type_names() {
  std::string names;
  for (const TensorType& type : kTypes) {
    if (!names.empty()) names += ", ";
    for (const char letter : type.name) names += static_cast<char>(std::toupper(letter));
  }
  return names;
}

}  // namespace pd::gguf
