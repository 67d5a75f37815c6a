#pragma once

#include <filesystem>

#include "backends/coreml/ane/objc.h"

namespace pd::ane {

// Where something derived from `package` is kept: beside it, with `extension` in place of its own.
// What a stand-in makes has other names than what Core ML makes.
std::filesystem::path beside(const ObjC& objc, const std::filesystem::path& package,
                             const char* extension);

// The compiled form. Core ML caches its Neural Engine code against this path, so it never changes.
inline std::filesystem::path compiled_path(const ObjC& objc, const std::filesystem::path& package) {
  return beside(objc, package, "mlmodelc");
}

// An MLModelConfiguration for the CPU and the Neural Engine. Given the GPU too, Core ML may choose
// that instead, and compete with decoding.
Ref configuration(const ObjC& objc);

// The package's MLModel. Compiles it first, unless a compiled form is there and still loads. Other
// processes may do the same at once, or be killed half way. Needs a Pool. Throws Error.
Ref load_compiled(const ObjC& objc, const std::filesystem::path& package);

}  // namespace pd::ane
