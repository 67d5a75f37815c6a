#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "device/backend.h"
#include "device/host_products.h"

namespace pd {

struct CudaOptions {
  // "sm_80" to use only the instructions and the shared memory of an RTX 30, whatever the card.
  std::string kernels = {};
  // Called on a runner's thread each time it captures a graph, which takes milliseconds.
  std::function<void()> on_capture = [] {};
  std::optional<std::size_t> memory;  // the most that the process may hold of each card

  // If set, weights that a card has no room for stay on the host, which multiplies them with these.
  MakeHostProducts host_products;
  // With those, it takes a model whose KV and other weights do not fit either. May be null.
  std::shared_ptr<const Backend> otherwise;
  // For tests: whether memory can be pinned, and whether a small model is treated as a large one.
  bool pins = true;
  bool crowded = false;
};

// NVIDIA GPUs from sm_80 on, with paged f16 KV. In a build without the CUDA toolkit it has one
// unavailable device, which says so.
std::unique_ptr<Backend> make_cuda_backend(const CudaOptions& options = {});

}  // namespace pd
