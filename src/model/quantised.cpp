#include "model/quantised.h"

#include <algorithm>
#include <array>

namespace pd {

bool Scheme::supported() const {
  if (grouped()) return bits >= 4 && bits <= 6 && *this == grouped_scheme(bits);
  if (!affine) return (bits == 4 || bits == 5 || bits == 8) && *this == symmetric_scheme(bits);
  return bits >= 2 && bits <= 8 && bits != 7 && group == block &&
         (block == 32 || block == 64 || block == 128);
}

std::size_t Scheme::row_bytes(int cols) const {
  const std::size_t factors = size_of(scale_type) + (grouped() ? block / group : 0);
  return cols / block * (block * bits / 8 + factors * (affine ? 2 : 1));
}

CodedRow::CodedRow(const Scheme& row_scheme, int cols)
    : scheme(row_scheme),
      codes(cols),
      scales(cols / scheme.block * size_of(scheme.scale_type)),
      mins(scheme.affine ? scales.size() : 0),
      group_scales(scheme.grouped() ? cols / scheme.group : 0),
      group_mins(scheme.affine ? group_scales.size() : 0) {}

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
  spread(scales, group_scales, steps);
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
