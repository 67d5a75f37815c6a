#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "model/quantised.h"

namespace pd::gguf {

// A way of storing a tensor's rows that we can read.
struct TensorType {
  std::uint32_t id = 0;
  std::string_view name;
  std::size_t block_bytes = 0;
  Scheme scheme;  // Plain numbers have only its scale_type, which is their own, and no `decode`.
  void (*decode)(const std::uint8_t* row, CodedRow& out) = nullptr;
  int scheme_blocks = 1;  // in one of the file's

  int block() const { return decode ? scheme.block * scheme_blocks : 1; }
  std::size_t row_bytes(int cols) const { return cols / block() * block_bytes; }
};

// Null for a type that we cannot read.
const TensorType* find_type(std::uint32_t id);

// As users know them: "Q8_K", and "F32, F16, ...".
std::string unsupported_type_name(std::uint32_t id);
std::string supported_type_names();

}  // namespace pd::gguf
