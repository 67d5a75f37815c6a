#pragma once

#include <filesystem>

namespace pd {

// A program or module that is built and installed with us, wherever that has been moved to. It is
// looked for around the running program, and around libpd. If it is nowhere, the path that it would
// have beside the program.
std::filesystem::path find_companion(const std::filesystem::path& name);

}  // namespace pd
