#pragma once

#include <memory>

#include "backends/cuda/cuda.h"
#include "backends/cuda/weights.h"

namespace pd::cuda {

// About what a runner takes of its card beside the weights, the pool and KV. It counts that of the
// model's prediction head too, weights and all.
std::size_t working_bytes(const Model& model, const Offloading& plan);

// For the current device, which has the weights. Throws Error.
std::unique_ptr<Runner> make_runner(const std::shared_ptr<const Model>& model,
                                    std::shared_ptr<const DeviceWeights> weights,
                                    const Offloading& plan, const RunnerOptions& options,
                                    const CudaOptions& cuda);

}  // namespace pd::cuda
