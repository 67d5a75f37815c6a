#include "base/system.h"

#include <fmt/format.h>
#include <sys/resource.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <set>
#include <thread>

#include "base/error.h"
#include "base/proc_files.h"

#ifdef __APPLE__
#include <mach/mach.h>
#include <sys/sysctl.h>
#else
#include <malloc.h>
#include <sched.h>
#endif

namespace pd {

#ifdef __APPLE__

namespace {

template <class T>
T sysctl_value(const char* name) {
  T value = {};
  std::size_t size = sizeof(value);
  return ::sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : T();
}

std::string sysctl_text(const char* name) {
  return sysctl_value<std::array<char, 256>>(name).data();
}

std::string processor_name() {
  return fmt::format("{}, macOS {}", sysctl_text("machdep.cpu.brand_string"),
                     sysctl_text("kern.osproductversion"));
}

}  // namespace

// An M5 Max has two levels of fast cores, and none for efficiency.
int usable_cores() {
  int fast = 0;
  for (int level = 0; level < sysctl_value<int>("hw.nperflevels"); ++level) {
    if (sysctl_text(fmt::format("hw.perflevel{}.name", level).c_str()) == "Efficiency") continue;
    fast += sysctl_value<int>(fmt::format("hw.perflevel{}.physicalcpu", level).c_str());
  }
  return std::max(1, fast > 0 ? fast : sysctl_value<int>("hw.physicalcpu"));
}

// macOS compresses and evicts on demand, so its count of free pages says little.
std::size_t available_memory() {
  const std::size_t share = sysctl_value<std::uint64_t>("hw.memsize") / 4 * 3;
  return share - std::min(share, held_memory());
}

std::size_t held_memory() {
  task_vm_info_data_t info = {};
  mach_msg_type_number_t count = TASK_VM_INFO_COUNT;
  ::task_info(mach_task_self(), TASK_VM_INFO, reinterpret_cast<task_info_t>(&info), &count);
  return info.phys_footprint;
}

std::size_t peak_resident_memory() {
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss;
}

#else

namespace {

std::string processor_name() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "an unnamed processor";
}

}  // namespace

int usable_cores() {
  std::set<std::int64_t> cores;  // each by its first hardware thread
  cpu_set_t allowed;
  if (::sched_getaffinity(0, sizeof(allowed), &allowed) == 0) {
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (!CPU_ISSET(cpu, &allowed)) continue;
      const auto path = fmt::format("/sys/devices/system/cpu/cpu{}/topology/core_cpus_list", cpu);
      cores.insert(number_in(path).value_or(cpu));
    }
  }
  const std::int64_t count = cores.empty() ? std::thread::hardware_concurrency() : cores.size();
  return static_cast<int>(std::clamp<std::int64_t>(count, 1, cgroup_limits().cores));
}

std::size_t available_memory() {
  const std::int64_t physical = ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE);
  std::int64_t bytes = number_in("/proc/meminfo", "MemAvailable:").value_or(physical / 1024) * 1024;
  bytes = std::min(bytes, cgroup_limits().free_bytes);
  rlimit limit{};
  if (::getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    const std::int64_t used = number_in("/proc/self/status", "VmSize:").value_or(0) * 1024;
    bytes = std::min(bytes, static_cast<std::int64_t>(limit.rlim_cur) - used);
  }
  return std::max<std::int64_t>(bytes, 0);
}

std::size_t held_memory() { return number_in("/proc/self/status", "RssAnon:").value_or(0) * 1024; }

// Not getrusage, whose figure starts from that of the parent process.
std::size_t peak_resident_memory() {
  return number_in("/proc/self/status", "VmHWM:").value_or(0) * 1024;
}

#endif

std::string describe_machine() {
  utsname system{};
  ::uname(&system);
  return fmt::format("{} {} {}, {}", system.sysname, system.release, system.machine,
                     processor_name());
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

std::string cache_folder() {
  if (const std::string xdg = environment("XDG_CACHE_HOME"); xdg.starts_with('/'))
    return xdg + "/pd-engine";
  const std::string home = environment("HOME");
  if (home.empty()) fail("there is no folder for the cache; set HOME or XDG_CACHE_HOME");
#ifdef __APPLE__
  return home + "/Library/Caches/pd-engine";
#else
  return home + "/.cache/pd-engine";
#endif
}

void return_freed_memory() {
#ifdef __GLIBC__
  ::malloc_trim(0);
#endif
}

std::string format_bytes(std::size_t bytes) {
  const auto size = static_cast<double>(bytes);
  if (bytes >> 30) return fmt::format("{:.1f} GiB", size / (1 << 30));
  if (bytes >> 20) return fmt::format("{:.1f} MiB", size / (1 << 20));
  if (bytes >> 10) return fmt::format("{:.1f} KiB", size / (1 << 10));
  return fmt::format("{} bytes", bytes);
}

}  // namespace pd
