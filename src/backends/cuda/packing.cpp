#include "backends/cuda/packing.h"

#include <bit>
#include <cstdint>
#include <cstring>
#include <vector>

namespace pd::cuda {
namespace {

constexpr std::uint32_t kEachByte = 0x01010101;

template <class T>
T read(const void* array, int index) {
  T value;
  std::memcpy(&value, static_cast<const std::byte*>(array) + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void merge(std::byte* array, int index, T bits) {
  bits |= read<T>(array, index);
  std::memcpy(array + index * sizeof(T), &bits, sizeof(T));
}

// Both add group `group` of the strip's row `row` to its patch, which began as zeros.

void pack_codes(const CodedRow& from, int row, int group, std::byte* patch) {
  const int width = code_width(from.scheme);
  const std::uint32_t sign = kEachByte << (width - 1);
  const std::uint32_t widening = sign - (kEachByte << (from.scheme.bits - 1));
  const Packing packing = packing_of(from.scheme);
  const int j = group % 8;
  for (int four = 0; four < kGroupCols / 4; ++four) {
    const auto add = [&, lane = row % 8 * 4 + four / 2](int word, std::uint32_t bits) {
      merge(patch, (word / 4 * 32 + lane) * 4 + word % 4, bits);
    };
    const auto stored = read<std::uint32_t>(from.codes.data(), group * kGroupCols / 4 + four);
    const std::uint32_t codes = (stored + widening) ^ sign;
    const int quarter = four % 2 * 2 + row / 8;
    if (width == 8) {
      add(4 * j + quarter, packing == Packing::kFp8 ? stored : codes);
    } else if (packing != Packing::kWhole) {
      const std::uint32_t pairs = (stored | stored >> 4) & 0x00FF00FF;
      const std::uint32_t nibbles = ((pairs | pairs >> 8) & 0xFFFF) << quarter / 2 * 16;
      if (width == 4) add(2 * j + quarter % 2, nibbles);
      if (width < 4) add(j, (nibbles & 0x33333333) << quarter % 2 * 2);
      if (width == 3) add(8 + j / 2, (nibbles >> 2 & 0x11111111) << (j % 2 * 2 + quarter % 2));
    } else {
      add(2 * j + quarter % 2, (codes >> (width - 4) & 15 * kEachByte) << (quarter < 2 ? 4 : 0));
    }
    if (width == 6) add(16 + j, (codes & 3 * kEachByte) << 2 * quarter);
  }
}

void pack_factors(const CodedRow& from, int row, int group, std::byte* planes) {
  const Scheme& scheme = from.scheme;
  const int block = group * kGroupCols / scheme.block;
  const int cell = (row % 8 * 8 + group % 8) * 2 + row / 8;
  const auto add = [&](int plane, int index, std::uint16_t bits) {
    merge(planes + plane * kPlaneBytes, index, bits);
  };
  if (scheme.has_factors()) {
    const auto byte = [&](int index) -> std::uint8_t {
      return from.group_scales[index] |
             (scheme.has_small_factors() ? from.group_mins[index] << 4 : 0);
    };
    if (has_half_groups(scheme)) {
      add(0, cell, byte(2 * group) | byte(2 * group + 1) << 8);
    } else {
      const std::uint8_t min = scheme.affine ? from.group_mins[group] : 0;
      add(0, cell, byte(group) | min << 8);
    }
  }
  if (scheme.microscaled()) {
    return merge(planes + kPlaneBytes, row % 8 * 2 + row / 8,
                 std::bit_cast<std::uint32_t>(from.row_scale()));
  }
  for (int is_min = 0; is_min <= static_cast<int>(scheme.affine); ++is_min) {
    const std::byte* numbers = (is_min ? from.mins : from.scales).data();
    if (scheme.grouped()) {
      add(1, (row % 8 * 2 + row / 8) * 2 + is_min, read<std::uint16_t>(numbers, block));
    } else if (scheme.scale_type == DType::kF32) {
      add(is_min, cell, read<std::uint16_t>(numbers, 2 * block + 1));
      add((scheme.affine ? 2 : 1) + is_min, cell, read<std::uint16_t>(numbers, 2 * block));
    } else {
      add(is_min, cell, read<std::uint16_t>(numbers, block));
    }
  }
}

}  // namespace

void pack(const DeviceMatrix& matrix, const std::function<void(int row, CodedRow&)>& decode,
          ThreadPool& pool, std::byte* out) {
  std::vector<CodedRow> of_threads(pool.size(), CodedRow(matrix.scheme, matrix.cols));
  pool.run(matrix.strips(), [&](int strip, int thread) {
    CodedRow& coded = of_threads[thread];
    std::memset(out + matrix.patch_offset(strip, 0), 0, matrix.patch_offset(1, 0));
    for (int row = 0; row < std::min(kStripRows, matrix.rows - strip * kStripRows); ++row) {
      decode(strip * kStripRows + row, coded);
      for (int group = 0; group < matrix.cols / kGroupCols; ++group) {
        std::byte* patch = out + matrix.patch_offset(strip, group * kGroupCols / kPatchCols);
        pack_codes(coded, row, group, patch);
        pack_factors(coded, row, group, patch + code_bytes(code_width(matrix.scheme)));
      }
    }
  });
}

}  // namespace pd::cuda
