#pragma once

#include "pd/llm.h"

// The build writes these, and version(), from version.cpp.in.
namespace pd {

const char* commit();  // "unknown" if the source is not a git checkout
const char* built_backends();

}  // namespace pd
