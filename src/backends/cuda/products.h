#pragma once

#include <optional>

#include "backends/cuda/blas.h"
#include "backends/cuda/kernels/products.h"
#include "backends/cuda/resources.h"
#include "backends/cuda/uploader.h"

namespace pd::cuda {

// Several tokens times a projection, however it is stored.
class Products {
 public:
  Products(cudaStream_t stream, const Gpu& gpu);  // Throws Error.

  // Whether cuBLASLt multiplies it. That can only store or add, with no bias.
  static bool goes_to_blas(const Projection& weight);
  // It takes a fifth of a second to wake, and packed weights never need it.
  Blas& blas();

  // For each part of the weight. `args` lacks the weight, the width and the scratch.
  void multiply(const Launch& launch, const Projection& weight, Product args);

 private:
  cudaStream_t stream_;
  std::optional<Blas> blas_;
  DeviceArray<float> partial_sums_;
  DeviceArray<unsigned> arrivals_;
};

}  // namespace pd::cuda
