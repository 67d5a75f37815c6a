#pragma once

#include <memory>

#include "backends/coreml/options.h"
#include "device/backend.h"

namespace pd {

// "ane-sim": prefill by the Neural Engine's packages, run by a simulator on the CPU. It shows their
// f16 arithmetic, and nothing of the Neural Engine's speed.
std::unique_ptr<Backend> make_ane_sim_backend(CoreMlOptions options = {});

}  // namespace pd
