#pragma once

#include <functional>
#include <memory>
#include <string>

#include "device/backend.h"

namespace pd {

struct CudaOptions {
  // "sm_80" to use only the instructions and the shared memory of an RTX 30, whatever the card.
  std::string kernels = {};
  // Called on a runner's thread each time it captures a graph, which takes milliseconds.
  std::function<void()> on_capture = [] {};
};

// NVIDIA GPUs from sm_80 on, with paged f16 KV. In a build without the CUDA toolkit it has one
// unavailable device, which says so.
std::unique_ptr<Backend> make_cuda_backend(const CudaOptions& options = {});

}  // namespace pd
