#pragma once

#include <memory>

#include "backends/cuda/cuda.h"
#include "device/backend.h"

namespace pd::cuda {

// Uploads the model to GPU `options.index`. Throws Error.
std::unique_ptr<Runner> make_runner(const std::shared_ptr<const Model>& model,
                                    const RunnerOptions& options, const CudaOptions& cuda);

}  // namespace pd::cuda
