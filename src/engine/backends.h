#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/devices.h"

namespace pd {

#ifdef __APPLE__
inline constexpr bool kMlxHasGpu = true;
#else
inline constexpr bool kMlxHasGpu = false;
#endif

inline bool is_address(const std::string& name) { return name.find("://") != std::string::npos; }

// This machine's back ends, and what the names of devices stand for.
class Backends {
 public:
  explicit Backends(const EngineOptions& options);

  // In the order that `auto` tries them. `reference` runs everything.
  const std::vector<std::shared_ptr<const Backend>>& all() const { return all_; }

  // Such as "cpu:1" or "cuda,cpu". Throws UsageError for a name that is no device here, and Error
  // for a device that cannot be used.
  Placement named(const std::string& name, bool decodes) const;
  // What may hold a model that the first card does not, from the fastest.
  std::vector<std::string> card_spreads() const;

 private:
  Placement one_named(const std::string& name, bool decodes) const;

  std::optional<std::size_t> gpu_memory_;
  std::vector<std::shared_ptr<const Backend>> all_;
};

}  // namespace pd
