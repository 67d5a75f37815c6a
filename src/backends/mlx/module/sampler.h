#pragma once

#include "backends/mlx/module/elementwise.h"
#include "device/runner.h"

namespace pd::mlx {

struct Samples {
  mx::array tokens;  // [outputs], int32; inside the vocabulary whatever the logits
  mx::array finite;  // false if any logit is NaN or infinite, and the tokens then mean nothing
};

// pd::sample as a graph. The host does no work for each entry of the vocabulary.
class Sampler {
 public:
  Sampler();

  // For an item's outputs. `tokens` are the item's own, with a fed-back token filled in, and
  // `logits` are [outputs, vocab] in f32.
  Samples operator()(const Item& item, const mx::array& tokens, const mx::array& logits) const;

 private:
  // Their largest is the draw.
  mx::array scores(const mx::array& logits, const Sampling& rules, int position) const;

  Kernel gumbel_noise_;
};

}  // namespace pd::mlx
