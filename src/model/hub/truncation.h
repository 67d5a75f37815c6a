#pragma once

#include <filesystem>

namespace pd::hub {

// Whether a file in a snapshot shows by its own structure that its end is missing. Its size or its
// digest would not do, since people edit cached files, and those must stay in use.
bool looks_truncated(const std::filesystem::path& file);

// Throws Error unless `old` is absent or is the start of `fresh`, so that nothing is lost when
// `fresh` takes its place.
void check_nothing_lost(const std::filesystem::path& old, const std::filesystem::path& fresh);

}  // namespace pd::hub
