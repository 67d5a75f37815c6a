#pragma once

#include "backends/cpu/batch.h"

namespace pd::cpu {

// A layer's short convolution, from the hidden state to the output matrix.
class ShortConvMixer {
 public:
  explicit ShortConvMixer(Batch& batch) : batch_(batch) {}

  // With `outputs_only`, the rows that need no logits are dropped once they are in the state.
  void run(const ShortConvSpec& spec, int layer, bool outputs_only, Projector::Output out);

 private:
  Batch& batch_;
  Activations k_, v_, gate_;
};

}  // namespace pd::cpu
