#include "base/proc_files.h"

#include <algorithm>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "base/types.h"

namespace pd {
namespace {

// From the top down. `controller` is one of version 1, or empty for version 2. A container has its
// own group at the top, and lacks the others.
std::vector<std::filesystem::path> cgroup_folders(const std::filesystem::path& root,
                                                  const std::string& controller) {
  std::vector<std::filesystem::path> folders = {root / "sys/fs/cgroup" / controller};
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {  // number:controller,controller:/path
    const std::size_t first = line.find(':') + 1;
    const std::size_t end = line.find(":/", first);
    if (end == std::string::npos) continue;
    const std::string controllers = ',' + line.substr(first, end - first) + ',';
    if (controllers.find(',' + controller + ',') == std::string::npos) continue;
    for (const auto& part : std::filesystem::path(line.substr(end + 2))) {
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

}  // namespace

std::optional<std::int64_t> number_in(const std::filesystem::path& path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::int64_t value = 0;
    if (line.starts_with(key) && std::istringstream(line.substr(key.size())) >> value) return value;
  }
  return std::nullopt;
}

CgroupLimits cgroup_limits(const std::filesystem::path& root) {
  CgroupLimits limits;
  const auto limit_time = [&](std::int64_t quota, std::int64_t period) {
    if (quota > 0 && period > 0) limits.cores = std::min(limits.cores, ceil_div(quota, period));
  };
  const auto limit_memory = [&](const std::filesystem::path& file, std::string_view used) {
    if (const auto limit = number_in(file)) {
      const auto taken = number_in(file.parent_path() / "memory.stat", used).value_or(0);
      limits.free_bytes = std::min(limits.free_bytes, *limit - taken);
    }
  };
  for (const auto& folder : cgroup_folders(root, "")) {
    std::int64_t quota = 0;
    std::int64_t period = 0;
    std::ifstream(folder / "cpu.max") >> quota >> period;
    limit_time(quota, period);
    limit_memory(folder / "memory.max", "anon ");
  }
  for (const auto& folder : cgroup_folders(root, "cpu")) {
    limit_time(number_in(folder / "cpu.cfs_quota_us").value_or(0),
               number_in(folder / "cpu.cfs_period_us").value_or(0));
  }
  for (const auto& folder : cgroup_folders(root, "memory")) {
    limit_memory(folder / "memory.limit_in_bytes", "total_rss ");
  }
  return limits;
}

}  // namespace pd
