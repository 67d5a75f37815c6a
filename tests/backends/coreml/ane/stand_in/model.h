#pragma once

#include <string>

#include "backends/coreml/ane/stand_in/runtime.h"

namespace pd::stand_in {

// The folder at `url`. A violation unless it is named as a compiled model is, and `configuration`
// asks for the CPU and the Neural Engine.
std::string compiled_folder(Id url, Id configuration);
std::string function_in(Id configuration);

}  // namespace pd::stand_in
