#pragma once

#include <cstddef>
#include <string>

#include "base/mapped_file.h"
#include "base/numbers.h"
#include "model/quantised.h"

namespace pd {

// A view of a [rows, cols] weight; a linear layer's is [out, in]. It is either plain numbers in
// row-major `data`, at any address since files do not promise alignment, or `quantised`.
struct Matrix {
  DType type = DType::kF32;  // if quantised, that of its scales
  int rows = 0;
  int cols = 0;
  const std::byte* data = nullptr;
  const MappedFile* file = nullptr;  // the one that `data` lies in, if any
  const Quantised* quantised = nullptr;

  static Matrix of(const Quantised& coded, int rows, int cols) {
    return {coded.scheme().scale_type, rows, cols, nullptr, nullptr, &coded};
  }

  std::string type_name() const;
  std::size_t row_bytes() const {
    return quantised ? quantised->scheme().row_bytes(cols) : cols * size_of(type);
  }
  std::size_t bytes() const { return rows * row_bytes(); }
  // Only for plain numbers.
  const std::byte* row(int index) const { return data + index * (cols * size_of(type)); }

  void read_row(int index, float* out) const { read_row(index, out, DType::kF32); }
  void read_row(int index, void* out, DType out_type) const;

  // A hint that the caller has its own copy of these rows. They can still be read.
  void release(Range part) const;
};

}  // namespace pd
