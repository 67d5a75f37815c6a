#pragma once

#include "backends/cuda/blas.h"
#include "backends/cuda/kernels/kernels.h"
#include "backends/cuda/resources.h"
#include "backends/cuda/weights.h"

namespace pd::cuda {

// Several tokens times a projection, however it is stored. Plain weights go to cuBLASLt. Packed
// ones are multiplied as they are for a few tokens, and expanded into scratch for many.
class Products {
 public:
  Products(const Launch& launch, const DeviceWeights& weights);  // Throws Error.

  // out[tokens][weight.rows] = (or +=) x[tokens][weight.cols] * weight, summed in fp32. `x` has the
  // weights' type; `out` has that type or f32, and always f32 to accumulate.
  void multiply(const Projection& weight, const void* x, int tokens, void* out, DType out_type,
                bool accumulate);

 private:
  DeviceMatrix expanded(const Projection& weight) const;

  Launch launch_;
  Blas blas_;
  std::size_t scratch_bytes_ = 0;  // for the largest projection in a layer that is not plain
  DeviceArray<> scratch_;
};

}  // namespace pd::cuda
