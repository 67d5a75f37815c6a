#pragma once

#include <span>

#include "backends/mlx/module/convolution.h"
#include "backends/mlx/module/linear.h"
#include "backends/mlx/module/loading.h"

namespace pd::mlx {

// One layer's gated short convolution.
class ShortConv {
 public:
  ShortConv(int layer, const ShortConvSpec& spec, const RecurrentWeights& w, Loading& loading);

  // From normalised [rows, hidden]. Also adds to each segment's states.
  mx::array operator()(const mx::array& x, std::span<const Segment> segments) const;

 private:
  int layer_;
  Linear in_;  // k, v and the gate
  Convolution convolve_;
  Linear out_;
  Elementwise times_;  // in f32
};

}  // namespace pd::mlx
