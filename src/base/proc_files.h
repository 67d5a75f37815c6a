#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>
#include <string_view>

// What Linux reports under /proc and /sys. A file that is missing reports nothing.
namespace pd {

// The number that follows `key` at the start of a line.
std::optional<std::int64_t> number_in(const std::filesystem::path& path, std::string_view key = "");

struct CgroupLimits {
  static constexpr std::int64_t kNone = std::numeric_limits<std::int64_t>::max();

  std::int64_t cores = kNone;       // the quota of processor time, rounded up
  std::int64_t free_bytes = kNone;  // cached files count as free; may be negative
};

// The tightest limits of this process's control groups and their ancestors, in version 1 or 2.
CgroupLimits cgroup_limits(const std::filesystem::path& root = "/");

}  // namespace pd
