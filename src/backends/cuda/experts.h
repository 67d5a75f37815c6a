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
  // Leaves each visit's result in results_.
  void visit_experts(const ExpertsSpec& spec, const DeviceWeights::Experts& w);

  Pass& pass_;
  Visits visits_;
  DeviceArray<float> logits_, results_, sum_, beside_;
  DeviceArray<> gate_up_, activated_;  // [visits], of the pass's type
};

}  // namespace pd::cuda
