#pragma once

#include <span>

#include "backends/reference/ops.h"
#include "model/model.h"

// The mixers that keep a state. `input` is the normed hidden state of some positions, and `state`
// is taken from before the first of them to after the last.
namespace pd::reference {

Vector short_conv(const ShortConvSpec& spec, const RecurrentWeights& w, const Vector& input,
                  std::span<float> state);

Vector linear_attention(const LinearAttentionSpec& spec, const RecurrentWeights& w,
                        const Vector& input, std::span<float> state);

}  // namespace pd::reference
