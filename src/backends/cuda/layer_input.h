#pragma once

#include "backends/cuda/pass.h"

namespace pd::cuda {

// Queues what LayerInputSpec describes. The table is on the device too, since a step's token may
// not have reached the host yet.
class LayerInputs {
 public:
  explicit LayerInputs(Pass& pass);

  // For the pass's rows as they are now. `embedding` is how their hidden state began.
  void look_up(Lookup embedding);
  void run(const LayerInputSpec& spec, int layer);

 private:
  Pass& pass_;
  DeviceArray<float> embedded_, looked_up_, projected_, gate_;
  DeviceArray<> mixed_;
};

}  // namespace pd::cuda
