#pragma once

#include "backends/cuda/kernels/recurrent.h"
#include "backends/cuda/pass.h"

namespace pd::cuda {

// Queues a mixer that keeps a state, as far as Pass::mixed.
class RecurrentLayers {
 public:
  explicit RecurrentLayers(Pass& pass);

  void run(const ShortConvSpec& spec, int layer);
  void run(const LinearAttentionSpec& spec, int layer);

 private:
  // Queues the layer's first projection, and describes its convolution but for the result.
  Convolve project(const ConvSpec& spec, int layer);

  Pass& pass_;
  DeviceArray<float> steps_, mixed_, y_, terms_;
  DeviceArray<unsigned> arrivals_;
};

}  // namespace pd::cuda
