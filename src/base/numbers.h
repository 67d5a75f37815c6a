#pragma once

#include <cstddef>
#include <string_view>

namespace pd {

enum class DType { kF32, kF16, kBF16 };

constexpr std::size_t size_of(DType type) { return type == DType::kF32 ? 4 : 2; }

constexpr std::string_view name_of(DType type) {
  return type == DType::kF32 ? "f32" : type == DType::kF16 ? "f16" : "bf16";
}

// Converts `count` numbers, rounding to nearest even; what is too large becomes infinite.
// Neither address needs to be aligned.
void convert(const void* from, DType from_type, void* to, DType to_type, std::size_t count);

}  // namespace pd
