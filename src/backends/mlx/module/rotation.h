#pragma once

#include <optional>

#include "backends/mlx/module/arrays.h"
#include "model/rope.h"

namespace pd::mlx {

// RoPE, for heads of one size.
class Rotation {
 public:
  Rotation(const Rope& rope, int head_dim);

  // Of [1, heads, rows, head_dim], whose first row is at position `start`.
  mx::array operator()(const mx::array& heads, int start) const;

 private:
  std::optional<mx::array> periods_;  // in positions to a radian
  std::optional<mx::array> scale_;    // [head_dim] in f32, since 16 bits would round it badly
};

}  // namespace pd::mlx
