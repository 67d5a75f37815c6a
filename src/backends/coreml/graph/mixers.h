#pragma once

#include "backends/coreml/graph/parts.h"

// Each takes the normed hidden state, adds the outputs for what its layer keeps, and gives its
// result times kBranchScale. In the last layer it stops after those outputs, and gives nothing of
// use.
namespace pd::coreml {

Variable mix(Parts& ops, const ModelSpec& model, const AttentionSpec& spec,
             const AttentionWeights& w, const Variable& x);
Variable mix(Parts& ops, const ShortConvSpec& spec, const RecurrentWeights& w, const Variable& x);
Variable mix(Parts& ops, const LinearAttentionSpec& spec, const RecurrentWeights& w,
             const Variable& x);

}  // namespace pd::coreml
