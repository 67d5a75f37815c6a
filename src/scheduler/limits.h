#pragma once

#include <climits>
#include <cstddef>
#include <optional>

namespace pd {

struct SchedulerLimits {
  int parallel = INT_MAX;  // requests that run at once, as far as the decode runner's steps allow
  int waiting = INT_MAX;   // further requests that may queue
  // For each runner's finished sequences and checkpoints; by default, half of its KV memory.
  std::optional<std::size_t> cache_bytes;
};

}  // namespace pd
