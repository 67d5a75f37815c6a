#pragma once

#include <cstdint>

namespace pd {

using Token = std::int32_t;

// The half-open interval [begin, end) of positions, layers or rows.
struct Range {
  int begin = 0;
  int end = 0;

  constexpr int size() const { return end - begin; }
  constexpr bool empty() const { return end <= begin; }
  bool operator==(const Range&) const = default;
};

template <class T>
constexpr T ceil_div(T value, T step) {
  return (value + step - 1) / step;
}

template <class T>
constexpr T round_up(T value, T step) {
  return ceil_div(value, step) * step;
}

}  // namespace pd
