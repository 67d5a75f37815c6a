#pragma once

#include "backends/cuda/pass.h"
#include "backends/cuda/visits.h"

namespace pd::cuda {

// Queues a layer of experts, with any MLP beside them.
class ExpertsLayers {
 public:
  explicit ExpertsLayers(Pass& pass);

  void run(const ExpertsSpec& spec, int layer, const Joining& how);

 private:
  // Into results_, or else `summed` into the hidden state.
  void run_chosen(const ExpertsSpec& spec, const Routing& routing, const DeviceWeights::Mlp& each,
                  const float* norm, bool summed);

  Pass& pass_;
  Visits visits_;
  DeviceArray<float> logits_, results_, sum_, beside_, gate_up_;
  DeviceArray<> activated_;  // [visits], of the pass's type
};

}  // namespace pd::cuda
