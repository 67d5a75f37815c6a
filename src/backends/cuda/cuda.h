#pragma once

#include <functional>
#include <memory>

#include "device/backend.h"

namespace pd {

struct CudaOptions {
  // Use only what sm_80 has, as on an A100 or an RTX 30, whatever the card.
  bool baseline_only = false;
  // Called on a runner's thread each time it captures a graph, which takes milliseconds.
  std::function<void()> on_capture = [] {};
};

// NVIDIA GPUs from sm_80 on, with paged f16 KV. In a build without the CUDA toolkit it has one
// unavailable device, which says so.
std::unique_ptr<Backend> make_cuda_backend(const CudaOptions& options = {});

}  // namespace pd
