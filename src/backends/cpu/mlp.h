#pragma once

#include <span>
#include <vector>

#include "backends/cpu/projector.h"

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

  Mlps(const Kernels& kernels, ThreadPool& pool, Projector& projector)
      : kernels_(kernels), pool_(pool), projector_(projector) {}

  void run(std::span<const Call> calls);

 private:
  const Kernels& kernels_;
  ThreadPool& pool_;
  Projector& projector_;
  Buffer gate_, up_;                       // [calls][its tokens][its width]
  std::vector<std::span<float>> ungated_;  // pieces of gate_ that await their activation
  std::vector<Projector::Input> inputs_;   // [calls], of the down products
};

}  // namespace pd::cpu
