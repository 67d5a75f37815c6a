#pragma once

#include "backends/reference/ops.h"
#include "model/model.h"

namespace pd::reference {

// Number by number, as Activation describes.
Vector activate(Activation activation, const Vector& gate, Vector up);

// `input` is the normed hidden state.
Vector mlp(const MlpSpec& spec, const MlpWeights& w, const Vector& input);

}  // namespace pd::reference
