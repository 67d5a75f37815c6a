#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <string>

#include "backends/cuda/kernels/matrix.h"

namespace pd::cuda {

// Matrix products by cuBLASLt. The library is opened at run time, so that the program starts on a
// machine without it.
class Blas {
 public:
  // Why the library cannot be opened, or "".
  static std::string obstacle();

  explicit Blas(cudaStream_t stream);  // Throws Error.
  ~Blas();

  // out[rows][weight.rows] = (or +=) x[rows][weight.cols] * weight, summed in fp32.
  // `x` has the weight's type; `out` has that type or f32.
  void multiply(const DeviceMatrix& weight, const void* x, int rows, void* out, DType out_type,
                bool accumulate);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace pd::cuda
