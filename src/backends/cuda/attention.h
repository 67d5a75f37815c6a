#pragma once

#include "backends/cuda/pass.h"

namespace pd::cuda {

// Queues a layer's attention, as far as Pass::mixed.
class AttentionLayers {
 public:
  explicit AttentionLayers(Pass& pass);

  // A context is split only as far as there are idle SMs, which also bounds the scratch.
  static int most_splits(const Heads& heads, const Gpu& gpu, Runs runs);

  void run(const AttentionSpec& spec, int layer);

 private:
  Pass& pass_;
  DeviceArray<float> partials_;
  DeviceArray<> queries_;
  DeviceArray<unsigned> arrivals_;
};

}  // namespace pd::cuda
