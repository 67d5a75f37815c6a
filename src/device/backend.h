#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "device/runner.h"
#include "model/feature_set.h"
#include "model/model.h"

namespace pd {

struct DeviceInfo {
  std::string name;
  bool available = false;
  std::string detail;   // what it is, or why it cannot be used and what to do about that
  bool wasted = false;  // the hardware is there but not available, which its owner should be told
};

struct RunnerOptions {
  int index = 0;  // the N of "cuda:N"
  int threads = 1;
  int context = 0;           // the most positions wanted for a sequence; 0 for the model's own
  std::size_t kv_bytes = 0;  // a limit on KV memory; 0 for what the device can spare
  int step_tokens = 0;       // 0 for what suits the device
};

// The capacity of a runner whose KV memory holds `positions`, and which would take steps of
// `step_tokens` if the options leave that open. Throws Error if it holds nothing.
Capacity fit_capacity(const ModelSpec& spec, const RunnerOptions& options, std::size_t positions,
                      int step_tokens, const Capacity::Drafts& drafts = {},
                      const Capacity::Streaming& streaming = {});

// Throws Error, naming `device` and the features, unless `offered` has all that the model needs.
void require_features(std::string_view device, const ModelSpec& spec, Features offered);

// What to leave for KV where it takes memory from weights: as the options say, or else enough for
// an agent's context, unless that is over a fifth of `memory`.
std::size_t kv_allowance(const ModelSpec& spec, const RunnerOptions& options, std::size_t memory);

inline constexpr const char* kHostMemory = "the machine's memory";

// What a runner would take beside its KV, and from where.
struct MemoryNeed {
  std::string memory = kHostMemory;  // devices that share one give the same name
  std::size_t bytes = 0;
  std::size_t free = 0;  // now
};

// What one device holds of a model that lies on several.
struct Holding {
  std::string device;
  std::string what;  // such as "layers 0 to 11"
  std::size_t weight_bytes = 0;
  std::size_t kv_bytes = 0;
  MemoryNeed need;  // with both of those
};

// A kind of device. Its functions may be called from any thread.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string name() const = 0;
  // Whether its runners use RunnerOptions::threads. If so, each index is one more runner on the
  // same device, and they share the threads out.
  virtual bool uses_host_threads() const = 0;
  // False if its runners only prefill: they then take no item with outputs.
  virtual bool decodes() const { return true; }
  // Device N at index N; never empty. A missing driver is a reason here, never an exception.
  virtual std::vector<DeviceInfo> devices() const = 0;
  // What it runs beyond the plain transformer. A model that needs more is refused.
  virtual Features features() const = 0;
  // Why an available device cannot run a model whose features it has, such as its size, or "".
  virtual std::string limit(const Model& /*model*/, int /*index*/) const { return ""; }
  // For an available device. By default, the weights as they are stored, and room to work in.
  virtual MemoryNeed memory_need(const Model& model, int index) const;
  // For one that spreads a model over several devices: where `load` would put what, found without
  // reading the weights. Throws Error, with the sizes, if they do not fit.
  virtual std::vector<Holding> holdings(const Model& /*model*/,
                                        const RunnerOptions& /*options*/) const {
    return {};
  }
  // The features that it lacks, or else its limit.
  std::string obstacle(const Model& model, int index) const;
  // Call it on the thread that will use the runner. Throws Error.
  virtual std::unique_ptr<Runner> load(std::shared_ptr<const Model> model,
                                       const RunnerOptions& options) const = 0;
};

}  // namespace pd
