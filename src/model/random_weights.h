#pragma once

#include <memory>

#include "model/tensor_source.h"

namespace pd {

// Makes up any tensor it is asked for, from its name and the index of each number alone, so every
// machine gets the same model. Numbers are uniform with the given deviation, around 1 for norms
// and scales and around 0 for the rest. The keys' norms are then multiplied by `key_norm_scale`.
// A state decays slowly, and a convolution, which sums few numbers, has larger weights.
// It has() nothing, so each role is asked for under its first name.
std::unique_ptr<TensorSource> make_random_weights(DType type, float deviation,
                                                  float key_norm_scale);

}  // namespace pd
