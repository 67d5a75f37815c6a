#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "backends/coreml/options.h"
#include "device/backend.h"

namespace pd {

// Where Core ML's compute plan expects the work of an export to run. It is a forecast.
struct AnePlacement {
  std::string unknown;  // why there is no plan, such as a macOS before 14.4; else ""
  // Shares of the estimated cost, with each package counting alike. They add up to 1.
  double neural_engine = 0;
  double gpu = 0;
  double cpu = 0;
  std::map<std::string, int> ops_elsewhere;  // how many of each op leave the Neural Engine
  // Of the functions that a runner starts with. The first was in the probe's process and compiled
  // them. The second is ours, and is as long only if Core ML had to compile them again.
  double first_load_ms = 0;
  double load_ms = 0;

  // Such as "97% Neural Engine, 0% GPU, 3% CPU (elsewhere: 2 softmax)".
  std::string summary() const;
};

// The environment variable whose value a program passes as AneOptions::runtime.
inline constexpr const char* kAneRuntimeVariable = "PD_COREML_STAND_IN";
// That which is "cpu" for AneOptions::cpu_only.
inline constexpr const char* kAneUnitsVariable = "PD_COREML_UNITS";

struct AneOptions {
  // The device whose KV the Neural Engine's must match on first use; null for no such check.
  std::shared_ptr<const Backend> check_against;
  // For compiling, loading and calling one package in the probe's process.
  std::chrono::milliseconds probe_deadline = std::chrono::minutes(5);
  // Called on every load, on the runner's thread.
  std::function<void(const AnePlacement&)> placement = [](const AnePlacement&) {};
  // A library that stands in for Apple's frameworks; empty for the system's own.
  std::filesystem::path runtime;
  // Core ML then keeps off the Neural Engine, so that a virtual machine can test all the rest.
  bool cpu_only = false;
  // Empty for the pd-ane-probe that lies beside the running program.
  std::filesystem::path probe_program;
};

// Prefill on the Neural Engine, through Core ML. The first load of an export on a version of the
// system tries it in a child process and checks its KV, and throws Error if either fails.
std::unique_ptr<Backend> make_ane_backend(CoreMlOptions options, AneOptions ane);

}  // namespace pd
