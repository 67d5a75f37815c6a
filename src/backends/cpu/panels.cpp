#include "backends/cpu/panels.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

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
void put_row(const CodedRow& row, Range columns, int lane, std::size_t lanes, std::byte* at) {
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

  const int block = columns.begin / scheme.block;
  const std::byte* scales = row.scales.data() + block * size_of(scheme.scale_type);
  const std::byte* mins =
      scheme.affine ? row.mins.data() + block * size_of(scheme.scale_type) : nullptr;
  const int chunk = scheme.grouped() ? columns.begin / kChunk : 0;
  const std::int8_t* group_scales = row.group_scales.data() + chunk * (scheme.affine ? 1 : 2);
  const std::int8_t* group_mins = row.group_mins.data() + (scheme.affine ? chunk : 0);
  const std::uint8_t* codes = row.codes.data() + columns.begin;
  for (const std::uint8_t* end = codes + columns.size(); codes < end;) {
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
  // All lanes of a few columns at a time, so that what is being written stays in the nearest cache.
  const int step = round_up(256, scheme.block);
  std::vector<CodedRow> decoded(lanes, CodedRow(scheme, matrix.cols));
  for (int first = rows.begin; first < rows.end; first += lanes) {
    for (int lane = 0; lane < lanes; ++lane) {
      if (first + lane < matrix.rows) {
        matrix.quantised->decode(first + lane, decoded[lane]);
      } else {
        decoded[lane] = CodedRow(scheme, matrix.cols);
      }
    }
    std::byte* panel = panels + first / lanes * panel_bytes(matrix, lanes);
    for (int col = 0; col < matrix.cols; col += step) {
      std::byte* at = panel + lanes * scheme.row_bytes(col);
      for (int lane = 0; lane < lanes; ++lane) {
        put(decoded[lane], {col, std::min(col + step, matrix.cols)}, lane, lanes, at);
      }
    }
  }
}

}  // namespace pd::cpu
