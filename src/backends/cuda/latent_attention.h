#pragma once

#include "backends/cuda/kernels/latent.h"
#include "backends/cuda/pass.h"
#include "backends/cuda/visits.h"

namespace pd::cuda {

// Queues a layer's latent attention, as far as Pass::mixed.
class LatentLayers {
 public:
  explicit LatentLayers(Pass& pass);

  // As many as there are idle SMs for.
  static int most_splits(int heads, const Gpu& gpu, int singles);

  void run(const LatentAttentionSpec& spec, int layer);

 private:
  Pass& pass_;
  Visits visits_;
  DeviceArray<float> q_down_, q_, partials_;
  // [visits]: what goes into a head's own matrix, of the pass's type, and what comes out.
  DeviceArray<> head_in_;
  DeviceArray<float> head_out_;
};

}  // namespace pd::cuda
