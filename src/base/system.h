#pragma once

#include <chrono>
#include <cstddef>
#include <string>

namespace pd {

// The physical cores this process may use, within its affinity mask and its cgroup's quota.
// On Apple silicon, the performance cores.
int usable_cores();

// The memory this process could still take without swapping, within its cgroup's limit and its
// address-space limit. Cached files count as free.
std::size_t available_memory();
// What this process has taken of it already. Mapped files do not count.
std::size_t held_memory();

std::size_t peak_resident_memory();

// Gives the system what the allocator keeps of memory that has been freed.
void return_freed_memory();

// The system, its version and the processor, such as "Linux 6.1 x86_64, AMD EPYC".
std::string describe_machine();

// The variable's value, or "" if it is not set.
std::string environment(const char* name);

// $XDG_CACHE_HOME/pd-engine, or else ~/.cache/pd-engine (~/Library/Caches/pd-engine on macOS).
// Throws Error if there is no home.
std::string cache_folder();

// Such as "1.5 GiB".
std::string format_bytes(std::size_t bytes);

using Clock = std::chrono::steady_clock;

inline double milliseconds(Clock::duration duration) {
  return std::chrono::duration<double, std::milli>(duration).count();
}

}  // namespace pd
