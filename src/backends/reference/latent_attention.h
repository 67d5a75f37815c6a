#pragma once

#include "backends/reference/attention.h"

namespace pd::reference {

// `input` is the normed hidden state of the positions from `start` on. Their rows are appended to
// `kv`.
Vector latent_attention(const LatentAttentionSpec& spec, const LatentAttentionWeights& w,
                        const Rope& rope, float eps, int start, const Vector& input, LayerKv& kv);

}  // namespace pd::reference
