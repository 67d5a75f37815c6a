#pragma once

#include <cstddef>

#include "base/numbers.h"

namespace pd {

// A view of a row-major [rows, cols] weight; a linear layer's is [out, in].
// `data` may lie at any address, since files do not promise alignment.
struct Matrix {
  DType type = DType::kF32;
  int rows = 0;
  int cols = 0;
  const std::byte* data = nullptr;

  std::size_t row_bytes() const { return cols * size_of(type); }
  std::size_t bytes() const { return rows * row_bytes(); }
  const std::byte* row(int index) const { return data + index * row_bytes(); }
  void read_row(int index, float* out) const { convert(row(index), type, out, DType::kF32, cols); }
};

}  // namespace pd
