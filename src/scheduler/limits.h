#pragma once

#include <climits>
#include <cstddef>
#include <optional>

namespace pd {

struct SchedulerLimits {
  int parallel = INT_MAX;  // requests that run at once, as far as the decode runner's steps allow
  int waiting = INT_MAX;   // further requests that may queue
  // For each runner's finished sequences; by default, half of its KV memory.
  std::optional<std::size_t> cache_bytes;
  std::size_t position_bytes = 1;  // the KV of one position; the engine fills this in
};

}  // namespace pd
