#pragma once

#include "backends/mlx/module/arrays.h"
#include "device/runner.h"

namespace pd::mlx {

struct Samples {
  mx::array tokens;  // [outputs], int32; inside the vocabulary whatever the logits
  mx::array finite;  // false if any logit is NaN or infinite, and the tokens then mean nothing
};

// The graph of pd::sample for an item's outputs. `tokens` are the item's own, with a fed-back
// token filled in, and `logits` are [outputs, vocab] in f32.
Samples sample_on_device(const Item& item, const mx::array& tokens, const mx::array& logits);

}  // namespace pd::mlx
