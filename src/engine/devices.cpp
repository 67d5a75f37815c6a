#include "engine/devices.h"

#include <algorithm>
#include <charconv>

#include "backends/coreml/ane/ane.h"
#include "backends/coreml/coreml.h"
#include "backends/cpu/cpu.h"
#include "backends/cuda/cuda.h"
#include "backends/mlx/mlx.h"
#include "backends/reference/reference.h"
#include "backends/remote/remote.h"
#include "base/error.h"
#include "base/system.h"

namespace pd {
namespace {

#ifdef __APPLE__
constexpr bool kMlxHasGpu = true;
#else
constexpr bool kMlxHasGpu = false;
#endif

using Backends = std::vector<std::shared_ptr<const Backend>>;

// In the order that `auto` tries them. `reference` runs everything.
Backends all_backends(const EngineOptions& options) {
  const std::shared_ptr<const Backend> cpu = make_cpu_backend(environment("PD_CPU_KERNELS"));
  Backends backends = {make_cuda_backend({.kernels = environment("PD_CUDA_KERNELS")}), cpu};
  backends.insert(backends.end() - (kMlxHasGpu ? 1 : 0), make_mlx_backend());
  backends.push_back(
      make_ane_backend(options.core_ml, {.check_against = cpu,
                                         .placement = options.on_placement,
                                         .runtime = environment(kAneRuntimeVariable),
                                         .cpu_only = environment(kAneUnitsVariable) == "cpu"}));
  backends.push_back(make_ane_sim_backend(options.core_ml));
  backends.push_back(make_reference_backend());
  return backends;
}

bool is_address(const std::string& name) { return name.find("://") != std::string::npos; }

Placement at_address(const std::string& url, PeerOptions options) {
  options.ca_bundle = HubSettings::from_environment().ca_bundle;
  const auto peer = std::make_shared<remote::Peer>(url, std::move(options));
  return {.name = url, .backend = make_remote_backend(peer), .peer = peer};
}

void add_peers(const EngineOptions& options, std::vector<Placement>& devices) {
  PeerOptions optional = options.remote;
  optional.may_be_away = true;
  for (const std::string& url : options.peers) {
    if (std::ranges::count(devices, url, &Placement::name) == 0) {
      devices.push_back(at_address(url, optional));
    }
  }
}

// None for `auto`. Another machine takes tokens and no KV, so it always goes first.
std::vector<std::string> reader_names_in(const std::string& prefill) {
  if (prefill == "auto") return {};
  const std::size_t plus = prefill.find('+');
  if (plus == std::string::npos) return {prefill};
  std::vector names = {prefill.substr(0, plus), prefill.substr(plus + 1)};
  if (names[1].find('+') != std::string::npos || std::ranges::count(names, "auto") > 0) {
    fail<UsageError>("{:?} cannot share a prompt; name two devices, as in cpu:0+cpu:1", prefill);
  }
  if (is_address(names[1])) std::swap(names[0], names[1]);
  if (is_address(names[1])) {
    fail<UsageError>("two other machines cannot share a prompt; pair one with a device here");
  }
  return names;
}

bool same_runner(const Placement& a, const Placement& b) {
  return a.backend == b.backend && a.options.index == b.options.index;
}

Placement named(const std::string& name, bool decodes, const Backends& backends) {
  if (is_address(name) || name.find('+') != std::string::npos) {
    fail<UsageError>("{0} only reads prompts; use --prefill {0}, and one device here to decode",
                     name);
  }
  const std::size_t colon = std::min(name.find(':'), name.size());
  Placement placement = {name};
  std::string known = "auto";
  for (const auto& backend : backends) {
    if (backend->name() == name.substr(0, colon)) placement.backend = backend;
    known += ", " + backend->name();
  }
  int& index = placement.options.index;
  if (colon < name.size()) {
    const char* end = name.data() + name.size();
    const auto parsed = std::from_chars(name.data() + colon + 1, end, index);
    if (parsed.ec != std::errc() || parsed.ptr != end) index = -1;
  }
  if (!placement.backend || index < 0) {
    fail<UsageError>(
        "{:?} is not a device; use one of {}, a numbered one such as cpu:1, or http://HOST:PORT "
        "for another machine's prefill",
        name, known);
  }
  if (decodes && !placement.backend->decodes()) {
    fail<UsageError>("{0} only reads prompts; use --prefill {0}, and another device to decode",
                     name);
  }

  const std::vector<DeviceInfo> devices = placement.backend->devices();
  const std::size_t slot = placement.backend->uses_host_threads() ? 0 : index;
  const DeviceInfo& device = devices[std::min(slot, devices.size() - 1)];
  if (!device.available) fail("{} is not available: {}", name, device.detail);
  if (slot >= devices.size()) {
    fail("there is no {}; `pd-engine devices` lists what this machine has", name);
  }
  return placement;
}

Placement best(const Model& model, const Backends& backends, const Warn& warn) {
  for (const auto& backend : backends) {
    if (!backend->decodes()) continue;
    const DeviceInfo device = backend->devices().front();
    const std::string obstacle = device.available ? backend->obstacle(model, 0) : device.detail;
    if (obstacle.empty()) return {backend->name(), backend};
    if (device.available || device.wasted) {
      warn(fmt::format("not using {}: {}", backend->name(), obstacle));
    }
  }
  fail("no device can run this model");
}

Placement resolve(const std::string& name, bool decodes, const Model& model,
                  const Backends& backends, const Warn& warn) {
  if (name == "auto") return best(model, backends, warn);
  Placement placement = named(name, decodes, backends);
  require_features(name, model.spec, placement.backend->features());
  const std::string obstacle = placement.backend->obstacle(model, placement.options.index);
  if (!obstacle.empty()) fail("{} cannot run this model: {}; use --device cpu", name, obstacle);
  return placement;
}

// The real devices that could help the decoder: never a simulator or `reference`.
void add_optional(const Model& model, const Backends& backends, std::vector<Placement>& devices) {
  const Placement decode = devices.front();
  for (const auto& backend : backends) {
    const std::string name = backend->name();
    if (name != "cuda" && name != "cpu" && !(name == "mlx" && kMlxHasGpu) &&
        !(name == "ane" && !ane_is_imitated())) {
      continue;
    }
    if (backend == decode.backend && backend->uses_host_threads()) continue;
    const std::vector<DeviceInfo> found = backend->devices();
    for (int index = 0; index < std::ssize(found); ++index) {
      const Placement placement = {found[index].name, backend, {index}, nullptr, true};
      if (found[index].available && !same_runner(placement, decode) &&
          backend->obstacle(model, index).empty()) {
        devices.push_back(placement);
      }
    }
  }
}

// Those that were named run at the same time, so they get a share each. The decoder's is the least.
void share_threads(int threads, std::vector<Placement>& devices) {
  const auto shares = [](const Placement& one) {
    return !one.optional && one.backend->uses_host_threads();
  };
  int sharing = static_cast<int>(std::ranges::count_if(devices, shares));
  int left = threads;
  for (Placement& device : devices) {
    device.options.threads = shares(device) ? std::max(left / sharing--, 1) : threads;
    if (shares(device)) left -= device.options.threads;
  }
}

}  // namespace

int Placement::host_threads() const {
  if (peer) return peer->status().host_threads;
  return backend->uses_host_threads() ? options.threads : 0;
}

bool Placement::same_device(const Placement& other) const {
  return backend->name() == other.backend->name() &&
         (backend->uses_host_threads() || options.index == other.options.index);
}

std::string Placements::reader_names() const {
  std::string names = devices[readers.empty() ? 0 : readers[0]].name;
  return readers.size() > 1 ? names + "+" + devices[readers[1]].name : names;
}

LoadedDevices::LoadedDevices(const Placements& placements,
                             const std::shared_ptr<const Model>& model) {
  owned.push_back(placements.devices.front().load(model));
  for (const int index : placements.readers) {
    if (index > 0) owned.push_back(placements.devices[index].load(model));
    readers.push_back(index > 0 ? owned.back().get() : owned.front().get());
  }
  if (readers.empty()) readers = {owned.front().get()};
}

bool ane_is_imitated() {
  return !environment(kAneRuntimeVariable).empty() || environment(kAneUnitsVariable) == "cpu";
}

std::vector<DeviceInfo> list_devices() {
  std::vector<DeviceInfo> devices;
  for (const auto& backend : all_backends({})) {
    for (DeviceInfo& device : backend->devices()) devices.push_back(std::move(device));
  }
  return devices;
}

void check_device_names(const EngineOptions& options) {
  const Backends backends = all_backends(options);
  for (const std::string& name : {options.decode, options.draft_device}) {
    if (name != "auto") named(name, true, backends);
  }
  std::vector<Placement> devices;
  for (const std::string& name : reader_names_in(options.prefill)) {
    devices.push_back(is_address(name) ? at_address(name, options.remote)
                                       : named(name, false, backends));
  }
  if (devices.size() == 2 && same_runner(devices[0], devices[1])) {
    fail<UsageError>("{} names one device twice; use two, as in cpu:0+cpu:1", options.prefill);
  }
  add_peers(options, devices);
}

Placements place(const EngineOptions& options, const Model& model) {
  // `auto` starts no export. The back ends are made once, since runners of one share weights.
  EngineOptions allowed = options;
  allowed.core_ml.may_export = options.prefill != "auto";
  const Backends backends = all_backends(allowed);
  Placements result = {{resolve(options.decode, true, model, backends, options.warn)}};
  std::vector<Placement>& devices = result.devices;
  for (const std::string& name : reader_names_in(options.prefill)) {
    const Placement reader = is_address(name) ? at_address(name, options.remote)
                                              : resolve(name, false, model, backends, options.warn);
    if (same_runner(reader, devices.front())) {
      if (options.decode == "auto") devices.front().name = name;
      result.readers.push_back(0);
    } else {
      result.readers.push_back(static_cast<int>(devices.size()));
      devices.push_back(reader);
    }
  }
  if (result.readers.empty() && options.adds_devices) add_optional(model, backends, devices);
  add_peers(options, devices);
  share_threads(options.thread_count(), devices);
  for (Placement& device : devices) {
    device.options.context = options.context;
    if (!device.peer) device.options.kv_bytes = options.kv_bytes;
  }
  return result;
}

std::vector<Placement> place_when_empty(const EngineOptions& options, const Model& model,
                                        const std::function<bool(const MemoryNeed&)>& would_fit) {
  const Backends backends = all_backends(options);
  const auto could_decode = [&](const std::shared_ptr<const Backend>& backend) {
    if (!backend->decodes() || !backend->devices().front().available ||
        !missing_features(model.spec, backend->features()).empty()) {
      return false;
    }
    if (backend->uses_host_threads()) return true;
    const MemoryNeed need = backend->memory_need(model, 0);
    return would_fit(need) && (need.bytes > need.free || backend->limit(model, 0).empty());
  };
  std::vector<Placement> devices;
  if (options.decode != "auto") {
    devices.push_back(named(options.decode, true, backends));
  } else if (const auto best = std::ranges::find_if(backends, could_decode);
             best != backends.end()) {
    devices.push_back({(*best)->name(), *best});
  } else {
    fail("no device can run this model");
  }
  for (const std::string& name : reader_names_in(options.prefill)) {
    if (is_address(name)) continue;
    Placement reader = named(name, false, backends);
    if (!same_runner(reader, devices.front())) devices.push_back(std::move(reader));
  }
  return devices;
}

Placement place_drafter(const EngineOptions& options, const Model& model,
                        const Placement& decoder) {
  Placement placement = decoder;
  const bool is_auto = options.draft_device == "auto";
  if (!is_auto || !decoder.backend->obstacle(model, decoder.options.index).empty()) {
    placement = resolve(is_auto ? "cpu" : options.draft_device, true, model, all_backends(options),
                        options.warn);
    if (placement.same_device(decoder)) placement.backend = decoder.backend;
  }
  // The two take turns, so each may use all the threads that the decoder has.
  placement.options.threads = decoder.options.threads;
  return placement;
}

EngineOptions without_device_flags(EngineOptions options) {
  options.prefill = options.decode = "auto";
  options.peers.clear();
  return options;
}

Placement place_unsplit(const Model& model, const std::vector<Placement>& loaded, int threads,
                        int context) {
  for (const auto& backend : all_backends({})) {
    if (!backend->decodes()) continue;
    Placement placement = {backend->name(), backend, {.threads = threads, .context = context}};
    // A card that holds the weights already would say that it has no room for them.
    for (const Placement& other : loaded) {
      if (!other.same_device(placement)) continue;
      placement.backend = other.backend;
      return placement;
    }
    if (backend->devices().front().available && backend->obstacle(model, 0).empty())
      return placement;
  }
  fail("no device can run this model");
}

}  // namespace pd
