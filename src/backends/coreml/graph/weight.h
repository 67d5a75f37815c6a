#pragma once

#include <string>
#include <vector>

#include "backends/coreml/half.h"
#include "base/types.h"
#include "model/matrix.h"

namespace pd::coreml {

// A block of one of the model's matrices, and what an error calls it. Its functions throw Error
// unless every number is finite in f16.
struct Weight {
  Matrix matrix;
  std::string name;
  Range rows = {0, matrix.rows};
  Range cols = {0, matrix.cols};
  bool stays_f16 = false;  // whatever the export's type

  // `row` counts from the block's first.
  std::vector<float> read_row(int row) const;

  void write_f16(std::byte* data) const;
  // Symmetric, with an f16 scale for each row.
  void write_int8(std::byte* data) const;
  void write_int8_scales(std::byte* data) const;
};

// Throws Error, with `name`, unless every one is finite in f16.
void write_halves(const std::vector<float>& values, const std::string& name, std::byte* data);

}  // namespace pd::coreml
