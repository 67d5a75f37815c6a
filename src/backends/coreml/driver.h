#pragma once

#include <memory>

#include "backends/coreml/executor.h"
#include "backends/coreml/layout.h"
#include "backends/coreml/options.h"
#include "device/backend.h"

namespace pd::coreml {

// A runner that only prefills, by calling the model's cached export through `executor`. It exports
// the model if need be and loads every package, so it can take long. Throws Error.
//
// An item fails, and hands over no KV of the layer group at fault, if its numbers overflow f16 or
// if a prediction throws.
std::unique_ptr<Runner> make_prefill_runner(std::shared_ptr<const Model> model,
                                            const RunnerOptions& runner_options,
                                            const CoreMlOptions& options,
                                            std::unique_ptr<Executor> executor);

}  // namespace pd::coreml
