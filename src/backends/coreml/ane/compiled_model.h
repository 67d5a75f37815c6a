#pragma once

#include <filesystem>

#include "backends/coreml/ane/objc.h"

namespace pd::ane {

// Where something derived from `package` is kept: beside it, with `extension` in place of its own.
// What a stand-in or the CPU alone makes has other names.
std::filesystem::path beside(const ObjC& objc, const std::filesystem::path& package,
                             const std::string& extension);

// The compiled form. Core ML caches its Neural Engine code against this path, so it never changes.
inline std::filesystem::path compiled_path(const ObjC& objc, const std::filesystem::path& package) {
  return beside(objc, package, "mlmodelc");
}

// An MLModelConfiguration for the CPU and the Neural Engine. Given the GPU too, Core ML may choose
// that instead, and compete with decoding.
Ref configuration(const ObjC& objc, const std::string& function);

// One function's MLModel. Compiles the package first, unless a compiled form is there and still
// loads. Other processes may do the same at once, or be killed half way. Needs a Pool. Throws
// Error.
Ref load_compiled(const ObjC& objc, const std::filesystem::path& package,
                  const std::string& function);

}  // namespace pd::ane
