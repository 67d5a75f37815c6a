#include "backends/cuda/packing.h"

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <vector>

#include "backends/cuda/kernels/patch_words.h"

namespace pd::cuda {
namespace {

// The same word of the four lanes that share two rows.
using Words = std::uint32_t __attribute__((vector_size(16)));
using Bytes = std::uint8_t __attribute__((vector_size(16)));
using Halves = std::uint64_t __attribute__((vector_size(16)));

// Rows 2g and 2g + 1 of a strip; null where one is padding.
using RowPair = std::array<const CodedRow*, 2>;

template <class T>
T read(const void* array, int index) {
  T value;
  std::memcpy(&value, static_cast<const std::byte*>(array) + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void write(std::byte* array, int index, const T& value) {
  std::memcpy(array + index * sizeof(T), &value, sizeof(T));
}

// 16 codes, in the lanes' order.
Words dealt(const std::uint8_t* codes) {
  const auto low = std::bit_cast<Bytes>(Halves{read<std::uint64_t>(codes, 0), 0});
  const auto high = std::bit_cast<Bytes>(Halves{read<std::uint64_t>(codes, 1), 0});
  return std::bit_cast<Words>(
      __builtin_shufflevector(low, high, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23));
}

template <int kWidth>
void store_words(const std::array<Words, kWidth>& words, int g, std::byte* span) {
  const auto low = [](Words a, Words b) { return __builtin_shufflevector(a, b, 0, 4, 1, 5); };
  const auto high = [](Words a, Words b) { return __builtin_shufflevector(a, b, 2, 6, 3, 7); };
#pragma GCC unroll 2
  for (int i = 0; i + 4 <= kWidth; i += 4) {
    const std::array<Words, 4> two = {low(words[i], words[i + 2]), low(words[i + 1], words[i + 3]),
                                      high(words[i], words[i + 2]),
                                      high(words[i + 1], words[i + 3])};
    write(span, i * 2 + g,
          std::array{low(two[0], two[1]), high(two[0], two[1]), low(two[2], two[3]),
                     high(two[2], two[3])});
  }
  if constexpr (constexpr int kDone = kWidth / 4 * 4; kWidth % 4 >= 2) {
    write(span, kDone * 4 + g,
          std::array{low(words[kDone], words[kDone + 1]), high(words[kDone], words[kDone + 1])});
  }
  if constexpr (kWidth % 2 == 1) write(span, (kWidth - 1) * 8 + g, words[kWidth - 1]);
}

template <int kWidth, bool kWhole>
[[gnu::flatten]] void pack_codes(const DeviceMatrix& matrix, const RowPair& rows, int g,
                                 std::byte* strip) {
  const PatchLayout layout = matrix.layout();
  const int bits = matrix.scheme.bits;
  const std::array codes = {rows[0] ? rows[0]->codes.data() : nullptr,
                            rows[1] ? rows[1]->codes.data() : nullptr};
  const int cols = matrix.cols;
  for (int first = 0; first < cols; first += kSpanCols) {
    std::array<Words, kWidth> words = {};
#pragma GCC unroll 8
    for (int at = 0; at < 8; ++at) {
      if (const int col = first + at / 2 * 16; codes[at % 2] && col < cols)
        add_quarter<kWidth, kWhole>(dealt(codes[at % 2] + col), bits, at / 4, at % 4, words);
    }
    const int within = first % kPatchCols / kSpanCols * span_bytes(kWidth);
    store_words<kWidth>(words, g,
                        strip + layout.offset(0, first / kPatchCols) + layout.codes + within);
  }
}

// For row `row` of the strip, whose factors began as zeros.
void pack_factors(const DeviceMatrix& matrix, const CodedRow& from, int row, std::byte* strip) {
  constexpr int kGroups = kPatchCols / kGroupCols;
  const Scheme& scheme = matrix.scheme;
  const PatchLayout layout = matrix.layout();
  const int groups = matrix.cols / kGroupCols;
  const auto each_group = [=](int plane, const auto& cell_of) {
    std::byte* cells = strip + std::ptrdiff_t{plane} * kPlaneBytes;
    const int first_cell = row / 2 * 2 * kGroups + row % 2;
    for (int first = 0; first < groups; first += kGroups, cells += layout.patch) {
#pragma GCC unroll 8
      for (int i = 0; i < kGroups; ++i) {
        if (first + i < groups) write(cells, first_cell + 2 * i, cell_of(first + i));
      }
    }
  };

  if (!scheme.has_factors()) {
    const int shift = std::countr_zero<unsigned>(scheme.block / kGroupCols);
    const int parts = scheme.scale_type == DType::kF32 ? 2 : 1;
    const int kinds = scheme.affine ? 2 : 1;
    for (int plane = 0; plane < parts * kinds; ++plane) {
      const std::byte* numbers = (plane % kinds == 0 ? from.scales : from.mins).data();
      const int part = parts - 1 - plane / kinds;
      each_group(plane, [=](int group) {
        return read<std::uint16_t>(numbers, (group >> shift) * parts + part);
      });
    }
    return;
  }

  const std::int8_t* scales = from.group_scales.data();
  const std::int8_t* mins = from.group_mins.data();
  const auto pair = [](int low, int high) -> std::uint16_t { return (low & 255) | high << 8; };
  if (has_byte_groups(scheme)) {
    each_group(0, [=](int group) { return scales[group]; });
  } else if (!has_half_groups(scheme)) {
    each_group(0, [=](int group) { return pair(scales[group], mins[group]); });
  } else if (scheme.has_small_factors()) {
    const auto byte = [=](int half) { return scales[half] | mins[half] << 4; };
    each_group(0, [=](int group) { return pair(byte(2 * group), byte(2 * group + 1)); });
  } else {
    each_group(0, [=](int group) { return read<std::uint16_t>(scales, group); });
  }
  for (int across = 0; across < matrix.patches_across(); ++across) {
    std::byte* of_rows =
        strip + layout.offset(0, across) + layout.codes - 4 * std::ptrdiff_t{kStripRows};
    if (scheme.microscaled()) {
      write(of_rows, row, from.row_scale());
    } else {
      write(of_rows, 2 * row, read<std::uint16_t>(from.scales.data(), across));
      if (scheme.affine) write(of_rows, 2 * row + 1, read<std::uint16_t>(from.mins.data(), across));
    }
  }
}

}  // namespace

void pack(const DeviceMatrix& matrix, Range strips, const DecodeRow& decode, ThreadPool& pool,
          std::byte* out) {
  const PatchLayout layout = matrix.layout();
  const auto pack_pair = with_packing(
      matrix.scheme, []<int kWidth, bool kWhole>() { return &pack_codes<kWidth, kWhole>; });
  std::vector of_threads(2 * pool.size(), CodedRow(matrix.scheme, matrix.cols));
  pool.run(strips.size(), [&](int index, int thread) {
    std::byte* strip = out + layout.offset(index, 0);
    for (int across = 0; across < matrix.patches_across(); ++across)
      std::memset(strip + layout.offset(0, across), 0, layout.codes);
    for (int g = 0; g < kStripRows / 2; ++g) {
      RowPair rows = {};
      for (int odd = 0; odd < 2; ++odd) {
        CodedRow& coded = of_threads[2 * thread + odd];
        if (!decode((strips.begin + index) * kStripRows + 2 * g + odd, coded)) continue;
        rows[odd] = &coded;
        pack_factors(matrix, coded, 2 * g + odd, strip);
      }
      pack_pair(matrix, rows, g, strip);
    }
  });
}

}  // namespace pd::cuda
