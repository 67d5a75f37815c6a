#include "backends/coreml/graph/weight.h"

#include <cmath>
#include <cstring>

#include "base/error.h"

namespace pd::coreml {
namespace {

std::vector<Half> checked_halves(const std::vector<float>& values, const std::string& name) {
  std::vector<Half> halves = to_halves(values);
  if (!std::isfinite(largest_magnitude(halves))) {
    fail("{} has a weight beyond the range of f16, which Core ML needs; prefill on another device",
         name);
  }
  return halves;
}

// Rounded up, so that the largest weight of the row is not clipped, and never zero.
Half int8_scale(const std::vector<float>& row) {
  const float exact = largest_magnitude(to_halves(row)) / 127;
  const Half nearest = to_half(exact);
  return nearest == 0 || from_half(nearest) < exact ? nearest + 1 : nearest;
}

}  // namespace

void write_halves(const std::vector<float>& values, const std::string& name, std::byte* data) {
  std::memcpy(data, checked_halves(values, name).data(), values.size() * sizeof(Half));
}

std::vector<float> Weight::read_row(int row) const {
  std::vector<float> values(matrix.cols);
  matrix.read_row(rows.begin + row, values.data());
  values.resize(cols.end);
  values.erase(values.begin(), values.begin() + cols.begin);
  checked_halves(values, name);
  return values;
}

void Weight::write_f16(std::byte* data) const {
  for (int row = 0; row < rows.size(); ++row, data += cols.size() * sizeof(Half))
    convert(read_row(row).data(), DType::kF32, data, DType::kF16, cols.size());
}

void Weight::write_int8(std::byte* data) const {
  for (int row = 0; row < rows.size(); ++row) {
    const std::vector<float> values = read_row(row);
    const float step = from_half(int8_scale(values));
    for (const float value : values) {
      *data++ = static_cast<std::byte>(
          static_cast<int>(std::rint(std::clamp(value / step, -127.0F, 127.0F))));
    }
  }
}

void Weight::write_int8_scales(std::byte* data) const {
  for (int row = 0; row < rows.size(); ++row) {
    const Half scale = int8_scale(read_row(row));
    std::memcpy(data + row * sizeof(Half), &scale, sizeof(Half));
  }
}

}  // namespace pd::coreml
