#pragma once

#include <memory>

#include "backends/cuda/cuda.h"
#include "backends/cuda/weights.h"
#include "device/backend.h"

namespace pd::cuda {

// Roughly the GPU memory that a runner needs to begin: weights, scratch and its first KV.
std::size_t runner_bytes(const Model& model);

// Uploads the model to GPU `options.index`. Throws Error.
using LoadWeights = std::function<std::shared_ptr<const DeviceWeights>()>;
std::unique_ptr<Runner> make_runner(const std::shared_ptr<const Model>& model,
                                    const RunnerOptions& options, const CudaOptions& cuda,
                                    const LoadWeights& load_weights);

}  // namespace pd::cuda
