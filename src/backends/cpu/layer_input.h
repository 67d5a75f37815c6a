#pragma once

#include "backends/cpu/batch.h"

namespace pd::cpu {

// Adds each layer's own input to the hidden state, as LayerInputSpec describes. It depends only on
// the tokens, so nothing of it is kept between ranges of layers.
class LayerInputs {
 public:
  explicit LayerInputs(Batch& batch) : batch_(batch) {}

  void begin();  // after the batch's
  void run(const LayerInputSpec& spec, int layer);

 private:
  Batch& batch_;
  Activations looked_up_;  // the tokens' rows of the table, by a row's origin
  Activations input_, gate_, branch_;
};

}  // namespace pd::cpu
