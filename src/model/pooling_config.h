#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include "model/pooling.h"

namespace pd {

// Reads the files that sentence-transformers keeps beside a model. Gives nothing if they name no
// pooling, and throws Error for a module or a setting that we lack.
std::optional<Pooling> read_pooling(const std::filesystem::path& folder);

// Whether read_pooling may need the file with this path in a repository.
bool is_pooling_file(std::string_view name);

}  // namespace pd
