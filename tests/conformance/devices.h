#pragma once

#include <memory>
#include <ostream>
#include <string>
#include <tuple>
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
  // Another path through a device above. It is paired only with itself, or else with `cpu`.
  bool variant = false;
  // Added to `tolerance` with quantised weights, for rounding activations to 8 bits.
  Tolerance int8;

  // Why its tests are skipped, or "".
  std::string unavailable() const;
  std::string refusal(const Model& model) const;
  // With short steps and an odd number of threads, unless the options say otherwise.
  std::unique_ptr<Runner> load(std::shared_ptr<const Model> model,
                               RunnerOptions options = {.threads = 3, .step_tokens = 80}) const;
};

inline void PrintTo(const Device& device, std::ostream* out) { *out << device.name; }

std::vector<Device> all_devices();
std::vector<Device> decode_devices();
std::vector<std::tuple<Device, Device>> all_pairs();  // of a prefill and a decode device
// Fewer, for the families with features: each device with itself, and with `reference` both ways.
std::vector<std::tuple<Device, Device>> feature_pairs();

}  // namespace pd::test
