#pragma once

#include <memory>

#include "device/backend.h"

namespace pd::mlx {

// A runner that computes in `type`. `spare_bytes` and `step_tokens` apply where `options` leave
// them open.
std::unique_ptr<Runner> make_runner(std::shared_ptr<const Model> model,
                                    const RunnerOptions& options, DType type,
                                    std::size_t spare_bytes, int step_tokens);

}  // namespace pd::mlx
