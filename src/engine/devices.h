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
// Whether the environment has `ane` run on a stand-in, or on the CPU alone.
bool ane_is_imitated();

// One runner to be loaded.
struct Placement {
  std::string name;  // as the user wrote it, or what `auto` chose
  std::shared_ptr<const Backend> backend;
  RunnerOptions options;
  std::shared_ptr<remote::Peer> peer;  // if it is another machine
  bool optional = false;               // a device here that `auto` may use, if that pays
  std::vector<Placement> parts;        // the devices of A,B

  // How many of this machine's cores it keeps busy.
  int host_threads() const;

  // Whether both compute on one processor or card, with whatever threads.
  bool same_device(const Placement& other) const;

  std::unique_ptr<Runner> load(std::shared_ptr<const Model> model) const {
    return backend->load(std::move(model), options);
  }
};

struct Placements {
  std::vector<Placement> devices;  // the first decodes
  std::vector<int> readers;        // the one or two that --prefill names; none for `auto`

  // As --prefill names them, with `auto` standing for the decoder.
  std::string reader_names() const;
};

// The named devices, loaded on this thread for work that needs no scheduler.
struct LoadedDevices {
  LoadedDevices(const Placements& placements, const std::shared_ptr<const Model>& model);

  std::vector<std::unique_ptr<Runner>> owned;  // the first decodes
  std::vector<Runner*> readers;
};

// Throws UsageError for a name that is no device, and Error for a device that cannot be used.
// It needs no model, so it can come before a download.
void check_device_names(const EngineOptions& options);

// Chooses the decoder, lists what could help it, and shares out the threads. Also throws if a named
// device cannot run the model.
Placements place(const EngineOptions& options, const Model& model);

// The runners here that `place` would load if other models made way, the decoder first. `auto`
// takes a GPU alone only if the model `would_fit` it.
std::vector<Placement> place_when_empty(const EngineOptions& options, const Model& model,
                                        const std::function<bool(const MemoryNeed&)>& would_fit,
                                        bool may_spread);

// For a draft model: where --draft-device says, or else beside the decoder if it can run there.
Placement place_drafter(const EngineOptions& options, const Model& model, const Placement& decoder);

// The options as they would be without --prefill, --decode, --device and --peer.
EngineOptions without_device_flags(EngineOptions options);

// The decoder that `auto` would choose, with all the threads. It has the back end of any `loaded`
// runner on that device, and so shares what its runners share.
Placement place_unsplit(const Model& model, const std::vector<Placement>& loaded, int threads,
                        int context);

}  // namespace pd
