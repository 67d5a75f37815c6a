#include "backends/cpu/panels.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <vector>

namespace pd::cpu {
namespace {

// Rows are packed four at a time, one in each lane of a vector that every processor has.
constexpr int kRows = 4;
using Quad = std::uint32_t __attribute__((vector_size(4 * kRows)));
using Words = std::array<Quad, kChunk / 4>;  // a chunk's codes, four columns in each lane

Words gather_codes(const CodedRow* rows, int col) {
  Words words;
#pragma GCC unroll 2
  for (int half = 0; half < 2; ++half) {
    std::array<Quad, kRows> in;
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r)
      std::memcpy(&in[r], &rows[r].codes[col + 16 * half], sizeof(Quad));
    const Quad low_ab = __builtin_shufflevector(in[0], in[1], 0, 4, 1, 5);
    const Quad low_cd = __builtin_shufflevector(in[2], in[3], 0, 4, 1, 5);
    const Quad high_ab = __builtin_shufflevector(in[0], in[1], 2, 6, 3, 7);
    const Quad high_cd = __builtin_shufflevector(in[2], in[3], 2, 6, 3, 7);
    words[4 * half] = __builtin_shufflevector(low_ab, low_cd, 0, 1, 4, 5);
    words[4 * half + 1] = __builtin_shufflevector(low_ab, low_cd, 2, 3, 6, 7);
    words[4 * half + 2] = __builtin_shufflevector(high_ab, high_cd, 0, 1, 4, 5);
    words[4 * half + 3] = __builtin_shufflevector(high_ab, high_cd, 2, 3, 6, 7);
  }
  return words;
}

// Stores four lanes of a plane: `kWidth` bits of each code, from bit `kFrom`.
template <int kWidth, int kFrom>
void put_plane(const Words& codes, std::byte* lane, std::size_t vector_bytes) {
  constexpr std::uint32_t kMask = ((1U << kWidth) - 1) * 0x01010101U;
#pragma GCC unroll 8
  for (int vector = 0; vector < kWidth; ++vector) {
    Quad word = {};
#pragma GCC unroll 8
    for (int shift = 0; shift < 8; shift += kWidth) {
      word |= (codes[vector + shift] >> kFrom & kMask) << shift;
    }
    std::memcpy(lane + vector * vector_bytes, &word, sizeof(word));
  }
}

// Stores four lanes of a vector whose numbers have kBytes: number `index` of each row's `part`.
template <std::size_t kBytes, class Part>
void put_numbers(const CodedRow* rows, Part CodedRow::* part, int index, std::byte* lane) {
#pragma GCC unroll 4
  for (int r = 0; r < kRows; ++r)
    std::memcpy(lane + r * kBytes, &(rows[r].*part)[index * kBytes], kBytes);
}

template <int kBits>
[[gnu::flatten]] void put_rows(const CodedRow* rows, Range columns, int lane, std::size_t lanes,
                               std::byte* at) {
  constexpr int kLow = low_plane_bits(kBits);
  const Scheme scheme = rows->scheme;
  const bool wide = scheme.scale_type == DType::kF32;
  const auto put_scales = [&](auto part, int block) {
    wide ? put_numbers<4>(rows, part, block, at + 4 * lane)
         : put_numbers<2>(rows, part, block, at + 2 * lane);
    at += lanes * (wide ? 4 : 2);
  };
  const auto put_bytes = [&](auto part, int index) {
    put_numbers<1>(rows, part, index, at + lane);
    at += lanes;
  };
  const auto put_small_factors = [&](int group) {
    for (int r = 0; r < kRows; ++r) {
      at[lane + r] =
          static_cast<std::byte>(rows[r].group_scales[group] | rows[r].group_mins[group] << 4);
    }
    at += lanes;
  };

  for (int col = columns.begin, block = col / scheme.block; col < columns.end; ++block) {
    if (!scheme.microscaled()) put_scales(&CodedRow::scales, block);
    if (scheme.affine) put_scales(&CodedRow::mins, block);
    for (const int end = col + scheme.block; col < end; col += kChunk) {
      if (const int chunk = col / kChunk; kBits == 2 && scheme.has_small_factors()) {
        put_small_factors(2 * chunk);
        put_small_factors(2 * chunk + 1);
      } else if (scheme.group < kChunk) {
        put_bytes(&CodedRow::group_scales, 2 * chunk);
        put_bytes(&CodedRow::group_scales, 2 * chunk + 1);
      } else if (scheme.has_factors()) {
        put_bytes(&CodedRow::group_scales, chunk);
        if (scheme.affine) put_bytes(&CodedRow::group_mins, chunk);
      }
      if (kBits == 8 && scheme.code_type == CodeType::kFp8) {
        for (int i = 0; i < kChunk; ++i) put_bytes(&CodedRow::codes, col + i);
        continue;
      }
      const Words words = gather_codes(rows, col);
      put_plane<kLow, 0>(words, at + 4 * lane, 4 * lanes);
      if constexpr (kBits > kLow) {
        put_plane<kBits - kLow, kLow>(words, at + 4 * (kLow * lanes + lane), 4 * lanes);
      }
      at += kBits * 4 * lanes;
    }
  }
}

// Asks the second cache for about `count` bytes, and drops them from `bytes`.
void prefetch_front(std::span<const std::byte>& bytes, std::size_t count) {
  count = std::min(count, bytes.size());
  for (std::size_t at = 0; at < count; at += 64) __builtin_prefetch(&bytes[at], 0, 2);
  bytes = bytes.subspan(count);
}

}  // namespace

void pack_panels(const Matrix& matrix, Range rows, int lanes, std::byte* panels) {
  constexpr std::array kPutRows = {put_rows<2>, put_rows<3>, put_rows<4>, put_rows<5>, put_rows<6>};
  const Scheme& scheme = matrix.quantised->scheme();
  const auto put = scheme.bits == 8 ? put_rows<8> : kPutRows[scheme.bits - 2];
  // All lanes of a few columns at a time, so that what is being written stays in the nearest cache.
  const int step = round_up(256, scheme.block);
  const std::size_t step_bytes = step / scheme.block * scheme.block_bytes();
  std::vector<CodedRow> decoded(lanes, CodedRow(scheme, matrix.cols));
  std::vector<std::span<const std::byte>> next(lanes);
  for (int first = rows.begin; first < rows.end; first += lanes) {
    for (int lane = 0; lane < lanes; ++lane) {
      const int row = first + lane;
      if (row < matrix.rows) {
        matrix.quantised->decode(row, decoded[lane]);
      } else {
        decoded[lane] = CodedRow(scheme, matrix.cols);
      }
      next[lane] = matrix.quantised->stored(std::min(row + lanes, matrix.rows - 1));
    }
    std::byte* at = panels + (first - rows.begin) / lanes * panel_bytes(matrix, lanes);
    for (int lane = 0; scheme.microscaled() && lane < lanes; ++lane, at += sizeof(float)) {
      const float scale = decoded[lane].row_scale() * scheme.book.unit;
      std::memcpy(at, &scale, sizeof(scale));
    }
    for (int col = 0; col < matrix.cols; col += step, at += lanes * step_bytes) {
      for (int lane = 0; lane < lanes; lane += kRows) {
        // Decoding waits for memory and packing does not, so the next panel is fetched meanwhile.
        for (int r = 0; r < kRows; ++r) prefetch_front(next[lane + r], step_bytes);
        put(&decoded[lane], {col, std::min(col + step, matrix.cols)}, lane, lanes, at);
      }
    }
  }
}

}  // namespace pd::cpu
