#include "engine/devices.h"

#include <algorithm>
#include <ranges>

#include "backends/coreml/ane/ane.h"
#include "backends/remote/remote.h"
#include "base/error.h"
#include "base/system.h"
#include "engine/backends.h"

namespace pd {
namespace {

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
  return a.backend->name() == b.backend->name() && a.peer == b.peer &&
         a.options.index == b.options.index;
}

// What the card cannot hold whole may fit several, or that card and the host.
std::optional<Placement> best_on_cards(const Model& model, const Backends& backends,
                                       const EngineOptions& options, std::string& obstacle) {
  const std::vector<std::string> names = backends.card_spreads();
  const Placement offloading = backends.named(names.back(), true);
  obstacle = offloading.backend->obstacle(model, 0);
  if (!obstacle.empty()) return std::nullopt;
  std::optional<Placement> found;
  for (const std::string& name : names | std::views::reverse) {
    try {
      const Placement spread = backends.named(name, true);
      const RunnerOptions wanted = {0, options.thread_count(), options.context, options.kv_bytes};
      const std::vector<Holding> holdings = spread.backend->holdings(model, wanted);
      if (holdings.size() == 1 && holdings.front().device == "cpu")
        fail("too little of its memory is free");
      if (holdings.size() == 1) return backends.named(holdings.front().device, true);
      found = spread;
    } catch (const Error& error) {
      if (obstacle.empty()) obstacle = error.what();
    }
  }
  return found;
}

Placement best(const Model& model, const Backends& backends, const EngineOptions& options) {
  for (const auto& backend : backends.all()) {
    if (!backend->decodes()) continue;
    const DeviceInfo device = backend->devices().front();
    std::string obstacle = device.available ? backend->obstacle(model, 0) : device.detail;
    if (device.available && backend->name() == "cuda") {
      if (const auto found = best_on_cards(model, backends, options, obstacle)) return *found;
    }
    if (obstacle.empty()) return {backend->name(), backend};
    if (device.available || device.wasted) {
      options.warn(fmt::format("not using {}: {}", backend->name(), obstacle));
    }
  }
  fail("no device can run this model");
}

Placement resolve(const std::string& name, bool decodes, const Model& model,
                  const Backends& backends, const EngineOptions& options) {
  if (name == "auto") return best(model, backends, options);
  Placement placement = backends.named(name, decodes);
  require_features(name, model.spec, placement.backend->features());
  const std::string obstacle = placement.backend->obstacle(model, placement.options.index);
  if (!obstacle.empty()) fail("{} cannot run this model: {}; use --device auto", name, obstacle);
  return placement;
}

// The real devices that could help the decoder: never a simulator or `reference`.
void add_optional(const Model& model, const Backends& backends, std::vector<Placement>& devices) {
  const Placement decode = devices.front();
  for (const auto& backend : backends.all()) {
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
  for (const Backends backends({}); const auto& backend : backends.all()) {
    for (DeviceInfo& device : backend->devices()) devices.push_back(std::move(device));
  }
  return devices;
}

void check_device_names(const EngineOptions& options) {
  const Backends backends(options);
  for (const std::string& name : {options.decode, options.draft_device}) {
    if (name != "auto") backends.named(name, true);
  }
  std::vector<Placement> devices;
  for (const std::string& name : reader_names_in(options.prefill)) {
    devices.push_back(is_address(name) ? at_address(name, options.remote)
                                       : backends.named(name, false));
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
  const Backends backends(allowed);
  Placements result = {{resolve(options.decode, true, model, backends, options)}};
  std::vector<Placement>& devices = result.devices;
  for (const std::string& name : reader_names_in(options.prefill)) {
    const Placement reader = is_address(name) ? at_address(name, options.remote)
                                              : resolve(name, false, model, backends, options);
    if (same_runner(reader, devices.front())) {
      if (options.decode == "auto") devices.front().name = name;
      result.readers.push_back(0);
    } else {
      result.readers.push_back(static_cast<int>(devices.size()));
      devices.push_back(reader);
    }
  }
  if (result.readers.empty() && options.adds_devices && devices.front().parts.empty())
    add_optional(model, backends, devices);
  add_peers(options, devices);
  share_threads(options.thread_count(), devices);
  for (Placement& device : devices) {
    device.options.context = options.context;
    if (!device.peer) device.options.kv_bytes = options.kv_bytes;
  }
  return result;
}

std::vector<Placement> place_when_empty(const EngineOptions& options, const Model& model,
                                        const std::function<bool(const MemoryNeed&)>& would_fit,
                                        bool may_spread) {
  const Backends backends(options);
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
    devices.push_back(backends.named(options.decode, true));
  } else if (const auto best = std::ranges::find_if(backends.all(), could_decode);
             best != backends.all().end()) {
    devices.push_back({(*best)->name(), *best});
    if (may_spread && (*best)->name() != "cuda" &&
        backends.all().front()->devices().front().available) {
      const Placement spread = backends.named(backends.card_spreads().back(), true);
      if (spread.backend->obstacle(model, 0).empty()) devices.front() = spread;
    }
  } else {
    fail("no device can run this model");
  }
  for (const std::string& name : reader_names_in(options.prefill)) {
    if (is_address(name)) continue;
    Placement reader = backends.named(name, false);
    if (!same_runner(reader, devices.front())) devices.push_back(std::move(reader));
  }
  return devices;
}

Placement place_drafter(const EngineOptions& options, const Model& model,
                        const Placement& decoder) {
  Placement placement = decoder;
  const bool is_auto = options.draft_device == "auto";
  // A spread model has filled its cards, and left room only for its own prediction head.
  const bool has_no_room = !decoder.parts.empty() && !model.join;
  if (!is_auto || has_no_room || !decoder.backend->obstacle(model, decoder.options.index).empty()) {
    placement =
        resolve(is_auto ? "cpu" : options.draft_device, true, model, Backends(options), options);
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
  for (const Backends backends({}); const auto& backend : backends.all()) {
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
