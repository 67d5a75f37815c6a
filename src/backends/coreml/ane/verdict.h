#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "backends/coreml/ane/ane.h"

namespace pd::ane {

// What a first-use check found, as it is kept on disk.
struct Verdict {
  std::string system;  // the version that it holds for
  std::string stage;   // what the probe's process was about to do; "" once it has finished
  std::string error;   // "" for a pass
  std::int64_t missed_deadline_ms = 0;  // if that is the error
  double load_ms = 0;                   // with compiling
  AnePlacement placement;
};

// Nothing if the file is missing or damaged, or is about another system.
std::optional<Verdict> read_verdict(const std::filesystem::path& file, const std::string& system);
// Atomic. Throws Error.
void write_verdict(const std::filesystem::path& file, const Verdict& verdict);

}  // namespace pd::ane
