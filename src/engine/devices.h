#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "device/backend.h"
#include "engine/options.h"

namespace pd {
namespace remote {
class Peer;
}

// Every device of every back end, usable or not.
std::vector<DeviceInfo> list_devices();

// One runner to be loaded.
struct Placement {
  std::string name;  // as the user wrote it, or what `auto` chose
  std::shared_ptr<const Backend> backend;
  RunnerOptions options;
  std::shared_ptr<remote::Peer> peer;  // if it is another machine

  std::unique_ptr<Runner> load(std::shared_ptr<const Model> model) const {
    return backend->load(std::move(model), options);
  }
};

struct Placements {
  Placement decode;
  std::optional<Placement> prefill;  // none if both phases share a runner
  std::vector<Placement> peers;      // but for one that is `prefill`
};

// Throws UsageError for a name that is no device, and Error for a device that cannot be used.
// It needs no model, so it can come before a download.
void check_device_names(const EngineOptions& options);

// Resolves `auto` and shares out the threads. Also throws if a named device cannot run the model.
Placements place(const EngineOptions& options, const Model& model);

}  // namespace pd
