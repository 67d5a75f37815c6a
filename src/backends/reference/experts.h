#pragma once

#include "backends/reference/ops.h"
#include "model/model.h"

namespace pd::reference {

// `x` is the hidden state before any norm, since there may be several.
Vector experts(const ExpertsSpec& spec, const LayerWeights& layer, const Vector& x, float eps);

}  // namespace pd::reference
