#pragma once

#include <vector>

#include "backends/mlx/module/elementwise.h"
#include "backends/mlx/module/segment.h"
#include "model/layer_weights.h"

namespace pd::mlx {

// The causal convolution of a recurrent layer, in f32.
class Convolution {
 public:
  struct Result {
    mx::array output;  // [rows, channels]
    mx::array state;   // flat
  };

  Convolution(const ConvSpec& spec, const ConvWeights& w, bool then_silu);

  // `input` is [rows, channels], and follows the newest of `states`.
  Result operator()(const mx::array& input, const Snapshots<State>& states) const;

 private:
  ConvSpec spec_;
  std::vector<mx::array> factors_;  // each tap's weights, and then the bias
  Kernel sum_;                      // of those, and then each tap's inputs
};

}  // namespace pd::mlx
