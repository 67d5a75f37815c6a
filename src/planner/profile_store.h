#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "planner/profile.h"

// The profiles of one machine, model and version of ours, in a JSON file. It is only a cache.
namespace pd::planner {

using Profiles = std::map<std::string, Profile>;  // by a description of the device

// Leaves out what is too old to trust. A file that is missing, damaged or of another version has
// no profiles.
Profiles read_profiles(const std::filesystem::path& file);

// Keeps the file's other profiles. Throws Error.
void write_profiles(const std::filesystem::path& file, const Profiles& profiles);

}  // namespace pd::planner
