#pragma once

#include <functional>
#include <vector>

#include "backends/mlx/module/arrays.h"
#include "model/spec.h"

namespace pd::mlx {

using Operands = std::vector<mx::array>;
using Kernel = std::function<mx::array(const Operands&)>;
using Elementwise = std::function<mx::array(const mx::array&, const mx::array&)>;

// Makes one kernel of the function. Not on the CPU, where MLX would do that by running whichever
// C++ compiler is on the user's PATH.
Kernel fuse(Kernel function);
Elementwise fuse(Elementwise function);

inline mx::array silu(const mx::array& x) { return x * mx::sigmoid(x); }

// Of a gate and an up-projection. It is computed in f32, and given as `result`.
Elementwise gating(Activation activation, mx::Dtype result);

}  // namespace pd::mlx
