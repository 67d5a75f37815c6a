#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "backends/coreml/options.h"
#include "device/backend.h"

namespace pd::ane {

// Throws Error unless `runner`, which must be idle, gives the KV that `other` gives, on a prompt of
// two chunks. The outcome is remembered in `file`, for this version of the system. If the prompt
// cannot be run, as when the model overflows f16, that is only a warning.
void check_kv(Runner& runner, const Backend& other, const std::shared_ptr<const Model>& model,
              const CoreMlOptions& options, const std::filesystem::path& file,
              const std::string& system);

}  // namespace pd::ane
