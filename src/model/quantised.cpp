#include "model/quantised.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

namespace pd {
namespace {

constexpr auto kE4M3 = [] {
  std::array<float, 256> values = {};
  for (int byte = 0; byte < 128; ++byte) {
    const int exponent = byte >> 3;
    const int steps = exponent == 0 ? byte : (8 + byte % 8) << (exponent - 1);
    values[byte] = static_cast<float>(steps) / 512;
    values[128 + byte] = -values[byte];
  }
  values[127] = values[255] = std::numeric_limits<float>::quiet_NaN();
  return values;
}();

// Kernels read an E4M3 NaN as a number. So it spoils its scale, which they cannot overlook.
// The count is a multiple of kRun, which lets the compiler use vectors.
template <std::size_t kRun, class Byte>
bool has_e4m3_nan(std::span<Byte> bytes) {
  std::array<std::uint8_t, kRun> carries = {};
  for (std::size_t at = 0; at < bytes.size(); at += kRun) {
    for (std::size_t i = 0; i < kRun; ++i) carries[i] |= (bytes[at + i] & 127) + 1;
  }
  return std::ranges::max(carries) > 127;
}

struct RowScale {
  float times = 1;
  float over = 1;
};

RowScale row_scale_of(const CodedRow& row) {
  RowScale scale;
  std::memcpy(&scale, row.scales.data(), sizeof(scale));
  return scale;
}

}  // namespace

float from_e4m3(std::uint8_t byte) { return kE4M3[byte]; }

float Scheme::value(int code) const {
  if (code_type == CodeType::kFp8) return kE4M3[code];
  return static_cast<float>(whole() ? code - zero() : book.values[code]);
}

bool Scheme::supported() const {
  const bool usual_block = block == 32 || block == 64 || block == 128;
  if (microscaled()) return *this == fp4_scheme(factor_type) || *this == mxfp8_scheme();
  if (code_type == CodeType::kFp8) return usual_block && *this == fp8_scheme(block);
  if (code_type == CodeType::kTable) {
    const auto [lowest, highest] = std::ranges::minmax(book.values);
    if (bits == 3) return lowest >= -64 && highest < 64 && *this == table_scheme(3, 256, book);
    return (block == 32 || block == 256) && *this == table_scheme(4, block, book);
  }
  if (grouped()) return bits >= 2 && bits <= 6 && *this == grouped_scheme(bits);
  if (!affine) return (bits == 4 || bits == 5 || bits == 8) && *this == symmetric_scheme(bits);
  return bits >= 2 && bits <= 8 && bits != 7 && group == block && usual_block;
}

std::size_t Scheme::block_bytes() const {
  const std::size_t parts = affine ? 2 : 1;
  const std::size_t scales = microscaled() ? 0 : parts * size_of(scale_type);
  const std::size_t factors = !has_factors() ? 0 : has_small_factors() ? 1 : parts;
  return block * bits / 8 + scales + block / group * factors;
}

std::size_t Scheme::row_bytes(int cols) const {
  return cols / block * block_bytes() + (microscaled() ? sizeof(float) : 0);
}

CodedRow::CodedRow(const Scheme& row_scheme, int cols)
    : scheme(row_scheme),
      codes(cols),
      scales(scheme.microscaled() ? sizeof(RowScale)
                                  : cols / scheme.block * size_of(scheme.scale_type)),
      mins(scheme.affine ? scales.size() : 0),
      group_scales(scheme.has_factors() ? cols / scheme.group : 0),
      group_mins(scheme.affine ? group_scales.size() : 0) {
  if (scheme.microscaled()) set_row_scale(1);
}

void CodedRow::set_row_scale(float times, float over) {
  const bool spoilt =
      (scheme.code_type == CodeType::kFp8 && has_e4m3_nan<16>(std::span(codes))) ||
      (scheme.factor_type == FactorType::kE4M3 && has_e4m3_nan<2>(std::span(group_scales)));
  const RowScale scale = {spoilt ? NAN : times, over};
  std::memcpy(scales.data(), &scale, sizeof(scale));
}

float CodedRow::row_scale() const {
  const auto [times, over] = row_scale_of(*this);
  return times / over;
}

void CodedRow::set_block_scale(int block, float scale) {
  const std::size_t size = scheme.block;
  if (has_e4m3_nan<16>(std::span(codes).subspan(block * size, size))) scale = NAN;
  std::memcpy(&scales[block * sizeof(scale)], &scale, sizeof(scale));
}

void CodedRow::factors(float* steps, float* offsets) const {
  const std::size_t blocks = codes.size() / scheme.block;
  const std::size_t per_block = scheme.block / scheme.group;
  const auto spread = [&](const std::vector<std::byte>& of_blocks,
                          const std::vector<std::int8_t>& of_groups, float* out) {
    convert(of_blocks.data(), scheme.scale_type, out, DType::kF32, blocks);
    // From the back, so that no block's number is overwritten before its groups have it.
    for (std::size_t group = of_groups.size(); group-- > 0;) {
      out[group] = out[group / per_block] * static_cast<float>(of_groups[group]);
    }
  };
  const float unit = scheme.book.unit;
  if (scheme.microscaled()) {
    const RowScale row = row_scale_of(*this);
    const bool powers = scheme.factor_type == FactorType::kE8M0;
    std::ranges::transform(group_scales, steps, [&](std::uint8_t byte) {
      return (powers ? std::ldexp(unit, byte - kE8M0Bias) : unit * kE4M3[byte]) * row.times /
             row.over;
    });
  } else {
    spread(scales, group_scales, steps);
    for (std::size_t at = 0; unit != 1 && at < blocks * per_block; ++at) steps[at] *= unit;
  }
  if (scheme.affine) {
    spread(mins, group_mins, offsets);
  } else {
    std::fill_n(offsets, blocks * per_block, -0.0F);  // adding this keeps even a zero's sign
  }
}

void CodedRow::expand(float* weights) const {
  constexpr int kRun = 16;  // divides every group, and lets the compiler use vectors
  const std::size_t groups = codes.size() / scheme.group;
  std::vector<float> numbers(2 * groups);
  factors(numbers.data(), &numbers[groups]);
  if (!scheme.whole()) {
    std::array<float, 16> book;
    std::ranges::copy(scheme.book.values, book.begin());
    const float* values = scheme.code_type == CodeType::kFp8 ? kE4M3.data() : book.data();
    for (std::size_t group = 0, at = 0; group < groups; ++group) {
      for (int i = 0; i < scheme.group; ++i, ++at) weights[at] = numbers[group] * values[codes[at]];
    }
    return;
  }
  const int zero = scheme.zero();
  const std::uint8_t* code = codes.data();
  for (std::size_t group = 0; group < groups; ++group) {
    const float step = numbers[group];
    const float offset = numbers[groups + group];
    for (int done = 0; done < scheme.group; done += kRun, code += kRun, weights += kRun) {
      std::array<float, kRun> run;
      for (int i = 0; i < kRun; ++i) run[i] = step * static_cast<float>(code[i] - zero) + offset;
      std::ranges::copy(run, weights);
    }
  }
}

}  // namespace pd
