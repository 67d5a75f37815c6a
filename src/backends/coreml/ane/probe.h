#pragma once

#include <filesystem>
#include <string_view>

#include "backends/coreml/ane/ane.h"
#include "backends/coreml/ane/objc.h"
#include "backends/coreml/ane/verdict.h"

namespace pd::ane {

// The stages of pd-ane-probe, in order, as its errors name them.
inline constexpr std::string_view kStarting = "starting";
inline constexpr std::string_view kLoading = "compiling and loading";
inline constexpr std::string_view kPredicting = "running";
inline constexpr std::string_view kPlanning = "planning";

// AneOptions::probe_program, or its default. Throws Error.
std::filesystem::path probe_program(const AneOptions& options);

// Makes sure that Core ML can load and run a function of `package`. Core ML is known
// to hang, or to have its process killed, on a model that it dislikes, so the first try on each
// version of the system is in a child process. Throws Error. A pass, a crash and a hang are
// remembered beside the package; a hang only until a longer deadline is allowed.
Verdict probe(const ObjC& objc, const std::filesystem::path& package, const std::string& function,
              const AneOptions& options, const CoreMlReports& reports);

}  // namespace pd::ane
