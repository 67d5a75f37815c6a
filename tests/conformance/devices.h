#pragma once

#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "device/backend.h"

namespace pd::test {

// How far a device may be from `reference`.
struct Tolerance {
  double kv = 0;       // relative, for each layer
  double logprob = 0;  // among the five likeliest tokens
};

struct Device {
  std::string name;  // letters, digits and underscores
  std::shared_ptr<const Backend> backend;
  Tolerance tolerance;

  // Why its tests are skipped, or "".
  std::string unavailable() const;
  // With short steps and an odd number of threads, unless the options say otherwise.
  std::unique_ptr<Runner> load(std::shared_ptr<const Model> model,
                               RunnerOptions options = {.threads = 3, .step_tokens = 80}) const;
};

inline void PrintTo(const Device& device, std::ostream* out) { *out << device.name; }

std::vector<Device> all_devices();

inline std::vector<Device> decode_devices() {
  std::vector<Device> devices = all_devices();
  std::erase_if(devices, [](const Device& device) { return !device.backend->decodes(); });
  return devices;
}

}  // namespace pd::test
