#pragma once

#include <memory>

#include "model/tensor_source.h"

namespace pd {

// Makes up any tensor it is asked for, from its name and the index of each number alone, so every
// machine gets the same model. Numbers are uniform with the given deviation, around 1 for norms
// and around 0 for the rest.
std::unique_ptr<TensorSource> make_random_weights(DType type, float deviation);

}  // namespace pd
