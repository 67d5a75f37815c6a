#pragma once

#include <span>
#include <vector>

#include "backends/cpu/batch.h"

namespace pd::cpu {

// However many MLPs run together, their gate and up products take one round of the pool, and their
// down products another.
class Mlps {
 public:
  struct Call {
    const MlpSpec* spec = nullptr;
    const Weights::Mlp* weights = nullptr;
    int input = 0;  // from Projector::add_input
    Projector::Output out;
  };

  explicit Mlps(Batch& batch) : batch_(batch) {}

  void run(std::span<const Call> calls);
  void run(const MlpSpec& spec, int layer, Projector::Output out);  // a layer's only one

 private:
  Batch& batch_;
  Buffer gate_, up_;                       // [calls][its tokens][its width]
  std::vector<std::span<float>> ungated_;  // pieces of gate_ that await their activation
  std::vector<Projector::Input> inputs_;   // [calls], of the down products
};

}  // namespace pd::cpu
