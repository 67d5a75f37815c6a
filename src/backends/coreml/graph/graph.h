#pragma once

#include "backends/coreml/layout.h"
#include "backends/coreml/package/writer.h"
#include "model/model.h"

namespace pd::coreml {

// The package that takes one chunk through `layers`, with a function for each past. It reads the
// model's weights as it is written, and throws Error then for one that f16 cannot hold.
Draft draft_package(const Model& model, const Layout& layout, Range layers);

}  // namespace pd::coreml
