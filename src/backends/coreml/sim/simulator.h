#pragma once

#include <memory>

#include "backends/coreml/executor.h"

namespace pd::coreml {

// Runs packages on the CPU, op by op as they are on disk. An op works in f32, and its result is
// rounded to f16. As on the Neural Engine, a sum of products overflows at 32,768, what would be NaN
// is 0, and tanh and exp come from tables. Loading refuses an unknown op, a missing or unknown
// parameter and a wrong shape.
//
// Its packages may outlive it, and may be called from any thread; they take turns.
std::unique_ptr<Executor> make_simulator(int threads);

}  // namespace pd::coreml
