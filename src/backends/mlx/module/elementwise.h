#pragma once

#include <functional>

#include "backends/mlx/module/arrays.h"
#include "model/spec.h"

namespace pd::mlx {

using Elementwise = std::function<mx::array(const mx::array&, const mx::array&)>;

// Makes one kernel of the function. Not on the CPU, where MLX would do that by running whichever
// C++ compiler is on the user's PATH.
Elementwise fuse(Elementwise function);

// Of a gate and an up-projection. It is computed in f32, and given as `result`.
Elementwise gating(Activation activation, mx::Dtype result);

}  // namespace pd::mlx
