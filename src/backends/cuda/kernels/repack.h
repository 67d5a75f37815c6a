#pragma once

#include "backends/cuda/kernels/kernels.h"
#include "backends/cuda/kernels/patch_words.h"
#include "device/panels.h"

#ifdef __CUDA_ARCH__
#define PD_UNROLL _Pragma("unroll")
#else
#define PD_UNROLL
#endif

// Turns a copy of the host's weights into the device's layout, so that the host needs only its own.
// What a lane does is plain C++, which is tested without a GPU.
namespace pd::cuda {

inline constexpr int kMostSources = 6;

struct Repack {
  struct Source {
    std::size_t offset = 0;  // from `from`
    int rows = 0;
    DType type = DType::kF32;  // of plain numbers
  };
  struct Row {
    int source = -1;  // negative for padding
    int row = 0;
  };

  const std::byte* from = nullptr;
  std::size_t from_step = 0;  // between two experts
  std::array<Source, kMostSources> sources;
  int source_count = 0;
  bool in_turn = false;  // or one below the other
  int cols = 0;          // without padding
  int lanes = 0;
  DeviceMatrix to;
  std::byte* out = nullptr;  // to.data, or one expert's place

  constexpr Row find(int row) const {
    if (in_turn) return row / 2 < sources[0].rows ? Row{row % 2, row / 2} : Row();
    for (int i = 0; i < source_count; row -= sources[i++].rows) {
      if (row < sources[i].rows) return {i, row};
    }
    return {};
  }
};
void repack(const Launch& launch, const Repack& args, int experts);

// One row of a matrix in panels.
class PanelRow {
 public:
  constexpr PanelRow(const Repack& args, int expert, int row)
      : scheme_(args.to.scheme), lanes_(args.lanes) {
    while (1 << block_shift_ < scheme_.block) ++block_shift_;  // nvcc miscompiles countr_zero
    const Repack::Row found = args.find(row);
    if (found.source < 0) return;
    lane_ = found.row % lanes_;
    const int row_bytes = first_block() + args.cols / scheme_.block * block_bytes();
    panel_ = args.from + expert * args.from_step + args.sources[found.source].offset +
             static_cast<std::size_t>(found.row - lane_) * row_bytes;
  }

  constexpr bool is_real() const { return panel_ != nullptr; }

  // The codes of four columns from `col`, a byte for each.
  constexpr std::uint32_t codes(int col) const {
    const int at = chunk_at(col) + factor_bytes();
    if (scheme_.code_type == CodeType::kFp8) {
      std::uint32_t word = 0;
      for (int i = 0; i < 4; ++i) word |= number<std::uint8_t>(at + col % kChunk + i) << 8 * i;
      return word;
    }
    const int j = col % kChunk / 4;
    const auto plane = [&](int first, int width) {
      return number<std::uint32_t>(first + 4 * (j & (width - 1))) >> (j & -width) &
             ((1U << width) - 1) * kEachByte;
    };
    const int low = low_plane_bits(scheme_.bits);
    return plane(at, low) |
           (scheme_.bits > low ? plane(at + 4 * low, scheme_.bits - low) << low : 0);
  }

  // Half `part` of the scale or the min of the block that has `col`.
  constexpr std::uint16_t scale(int col, bool is_min, int part = 0) const {
    const int at = first_block() + col / scheme_.block * block_bytes() + is_min * scale_bytes();
    return scale_bytes() == 4 ? number<std::uint32_t>(at) >> 16 * part : number<std::uint16_t>(at);
  }
  // The one or two bytes of factors of the chunk that has `col`.
  constexpr std::uint16_t factors(int col) const {
    const int second = factor_bytes() == 2 ? number<std::uint8_t>(chunk_at(col) + 1) : 0;
    return number<std::uint8_t>(chunk_at(col)) | second << 8;
  }
  constexpr float row_scale() const { return number<float>(0) / scheme_.book.unit; }

 private:
  // All of these count the bytes of one lane.
  constexpr int first_block() const { return scheme_.microscaled() ? 4 : 0; }
  constexpr int scale_bytes() const { return scheme_.scale_type == DType::kF32 ? 4 : 2; }
  constexpr int head_bytes() const {
    return scheme_.microscaled() ? 0 : scale_bytes() * (scheme_.affine ? 2 : 1);
  }
  constexpr int factor_bytes() const {
    return !scheme_.has_factors() ? 0 : has_byte_groups(scheme_) ? 1 : 2;
  }
  constexpr int chunk_bytes() const { return factor_bytes() + 4 * scheme_.bits; }
  constexpr int block_bytes() const {
    return head_bytes() + scheme_.block / kChunk * chunk_bytes();
  }
  constexpr int chunk_at(int col) const {
    const int blocks_begun = (col >> block_shift_) + 1;
    return first_block() + blocks_begun * head_bytes() + col / kChunk * chunk_bytes();
  }

  template <class T>
  constexpr T number(int at) const {
    return reinterpret_cast<const T*>(panel_ + at * lanes_)[lane_];
  }

  const Scheme& scheme_;
  int lanes_;
  int lane_ = 0;
  int block_shift_ = 5;
  const std::byte* panel_ = nullptr;
};

template <class T>
constexpr T* array_at(std::byte* bytes) {
  return reinterpret_cast<T*>(bytes);
}

// A lane's share of the factors of the patch that begins at column `first`.
constexpr void repack_factors(const Repack& args, const std::array<PanelRow, 2>& rows, int first,
                              int lane, std::byte* patch) {
  const Scheme& scheme = args.to.scheme;
  const int parts = scheme.scale_type == DType::kF32 ? 2 : 1;
  const int kinds = scheme.affine ? 2 : 1;
  PD_UNROLL
  for (int odd = 0; odd < 2; ++odd) {
    const PanelRow& row = rows[odd];
    for (int j = 0; j < 2; ++j) {
      const int col = first + (lane % 4 * 2 + j) * kGroupCols;
      const bool real = row.is_real() && col < args.cols;
      const int cell = 4 * lane + 2 * j + odd;
      if (has_byte_groups(scheme)) {
        array_at<std::uint8_t>(patch)[cell] = real ? row.factors(col) : 0;
      } else if (scheme.has_factors()) {
        array_at<std::uint16_t>(patch)[cell] = real ? row.factors(col) : 0;
      }
      for (int plane = 0; !scheme.has_factors() && plane < parts * kinds; ++plane) {
        array_at<std::uint16_t>(patch)[plane * kPlaneBytes / 2 + cell] =
            real ? row.scale(col, plane % kinds == 1, parts - 1 - plane / kinds) : 0;
      }
    }
    if (!scheme.has_factors() || lane % 4 != odd) continue;
    std::byte* own = patch + (cuda::factor_bytes(scheme) - 4 * (kStripRows - lane / 4 * 2 - odd));
    if (scheme.microscaled()) {
      *array_at<float>(own) = row.is_real() ? row.row_scale() : 0;
      continue;
    }
    for (int kind = 0; kind < 2; ++kind)
      array_at<std::uint16_t>(own)[kind] =
          row.is_real() && kind < kinds ? row.scale(first, kind == 1) : 0;
  }
}

// A lane's share of one patch.
template <int kWidth, bool kWhole>
constexpr void repack_patch(const Repack& args, int expert, int strip, int across, int lane) {
  const int first_row = strip * kStripRows + lane / 4 * 2;
  const std::array rows = {PanelRow(args, expert, first_row),
                           PanelRow(args, expert, first_row + 1)};
  const PatchLayout layout = args.to.layout();
  std::byte* patch = args.out + expert * args.to.expert_bytes + layout.offset(strip, across);
  const int first = across * kPatchCols;
  repack_factors(args, rows, first, lane, patch);

  auto* span = array_at<std::uint32_t>(patch + layout.codes);
  for (int begin = first; begin < std::min(first + kPatchCols, args.cols); begin += kSpanCols) {
    std::array<std::uint32_t, kWidth> words = {};
    PD_UNROLL
    for (int at = 0; at < 8; ++at) {
      const PanelRow& row = rows[at % 2];
      const int col = begin + at / 2 * 16 + lane % 4 / 2 * 4;
      if (!row.is_real() || col >= args.cols) continue;
      const auto spread = [&](int from) {
        const std::uint32_t two = row.codes(from) >> lane % 2 * 16;
        return (two & 0xFF) | (two & 0xFF00) << 8;
      };
      add_quarter<kWidth, kWhole>(spread(col) | spread(col + 8) << 8, args.to.scheme.bits, at / 4,
                                  at % 4, words);
    }
    PD_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      const int together = i < kWidth / 4 * 4 ? 4 : i < kWidth / 2 * 2 ? 2 : 1;
      span[i / together * together * 32 + lane * together + i % together] = words[i];
    }
    span += 32 * std::ptrdiff_t{kWidth};
  }
}

}  // namespace pd::cuda
