#pragma once

#include "backends/cuda/kernels/experts.h"
#include "backends/cuda/pass.h"

namespace pd::cuda {

// Queues a layer of experts. A single token reads just those that it chose; more tokens are grouped
// by expert, so that each is read once for every kGroupVisits of them.
class ExpertsLayers {
 public:
  explicit ExpertsLayers(Pass& pass);

  void run(const ExpertsSpec& spec, int layer, const Joining& how);

 private:
  // Leaves each visit's result in results_.
  void visit_experts(const ExpertsSpec& spec, const DeviceWeights::Experts& w,
                     const Routing& routing);

  Pass& pass_;
  DeviceArray<float> logits_, results_, sum_, both_;
  DeviceArray<Choice> choices_;
  DeviceArray<int> visits_;
  DeviceArray<VisitGroup> groups_;
  DeviceArray<> gate_up_, activated_;  // [visits], of the pass's type
};

}  // namespace pd::cuda
