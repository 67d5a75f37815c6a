#include "backends/cpu/panels.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace pd::cpu {
namespace {

using Words = std::array<std::uint32_t, kChunk / 4>;

// Stores one lane of a plane: `kWidth` bits of each code, from bit `kFrom`.
template <int kWidth, int kFrom>
void put_plane(const Words& codes, std::byte* lane, std::size_t vector_bytes) {
  constexpr std::uint32_t kMask = ((1U << kWidth) - 1) * 0x01010101U;
#pragma GCC unroll 8
  for (int vector = 0; vector < kWidth; ++vector) {
    std::uint32_t word = 0;
#pragma GCC unroll 8
    for (int shift = 0; shift < 8; shift += kWidth) {
      word |= (codes[vector + shift] >> kFrom & kMask) << shift;
    }
    std::memcpy(lane + vector * vector_bytes, &word, sizeof(word));
  }
}

template <int kBits>
void put_row(const CodedRow& row, int lane, std::size_t lanes, std::byte* at) {
  constexpr int kLow = low_plane_bits(kBits);
  const Scheme scheme = row.scheme;
  const bool wide = scheme.scale_type == DType::kF32;
  const auto put_scale = [&](const std::byte*& from) {
    wide ? std::memcpy(at + 4 * lane, from, 4) : std::memcpy(at + 2 * lane, from, 2);
    from += wide ? 4 : 2;
    at += lanes * (wide ? 4 : 2);
  };
  const auto put_factor = [&](const std::int8_t*& from) {
    at[lane] = static_cast<std::byte>(*from++);
    at += lanes;
  };

  const std::byte* scales = row.scales.data();
  const std::byte* mins = row.mins.data();
  const std::int8_t* group_scales = row.group_scales.data();
  const std::int8_t* group_mins = row.group_mins.data();
  const std::uint8_t* codes = row.codes.data();
  for (const std::uint8_t* end = codes + row.codes.size(); codes < end;) {
    put_scale(scales);
    if (scheme.affine) put_scale(mins);
    for (int col = 0; col < scheme.block; col += kChunk, codes += kChunk) {
      if (scheme.grouped()) {
        put_factor(group_scales);
        put_factor(scheme.affine ? group_mins : group_scales);
      }
      Words words;
      std::memcpy(words.data(), codes, kChunk);
      put_plane<kLow, 0>(words, at + 4 * lane, 4 * lanes);
      if constexpr (kBits > kLow) {
        put_plane<kBits - kLow, kLow>(words, at + 4 * (kLow * lanes + lane), 4 * lanes);
      }
      at += kBits * 4 * lanes;
    }
  }
}

}  // namespace

void pack_panels(const Matrix& matrix, Range rows, int lanes, std::byte* panels) {
  constexpr std::array kPutRow = {put_row<2>, put_row<3>, put_row<4>, put_row<5>, put_row<6>};
  const Scheme& scheme = matrix.quantised->scheme();
  const auto put = scheme.bits == 8 ? put_row<8> : kPutRow[scheme.bits - 2];
  CodedRow row(scheme, matrix.cols);
  for (int index = rows.begin; index < round_up(rows.end, lanes); ++index) {
    if (index < matrix.rows) {
      matrix.quantised->decode(index, row);
    } else {
      row = CodedRow(scheme, matrix.cols);
    }
    put(row, index % lanes, lanes, panels + index / lanes * panel_bytes(matrix, lanes));
  }
}

}  // namespace pd::cpu
