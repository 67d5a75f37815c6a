#pragma once

#include <cstdint>
#include <vector>

#include "backends/coreml/ane/stand_in/runtime.h"

// MLMultiArray. None is contiguous, and what lies between the numbers starts as NaN.
namespace pd::stand_in {

inline constexpr long kFloat16 = 65552;
inline constexpr std::uint16_t kNan = 0x7E00;

// One with memory of its own, with gaps on every axis; on the last too, if `spread`.
Id make_multi_array(const std::vector<long>& shape, bool spread);
std::vector<long> shape_of(Id array);

// In row-major order. A violation if the array's pixel buffer is locked.
std::vector<std::uint16_t> read_array(Id array);
void write_array(Id array, const std::vector<std::uint16_t>& numbers);

}  // namespace pd::stand_in
