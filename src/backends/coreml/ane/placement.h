#pragma once

#include <filesystem>
#include <span>

#include "backends/coreml/ane/ane.h"
#include "backends/coreml/ane/objc.h"

namespace pd::ane {

bool has_neural_engine(const ObjC& objc);

// From the compute plan of a compiled model. A plan that cannot be had is `unknown`, not an Error.
AnePlacement read_placement(const ObjC& objc, const std::filesystem::path& compiled,
                            const std::string& function);

// Of several packages. It is unknown if any of theirs is.
AnePlacement combine(std::span<const AnePlacement> parts);

}  // namespace pd::ane
