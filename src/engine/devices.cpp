#include "engine/devices.h"

#include <algorithm>
#include <charconv>
#include <set>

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

// In the order that `auto` tries them. `cpu` runs everything, so it gets no further than that.
Backends all_backends(const EngineOptions& options) {
  const std::shared_ptr<const Backend> cpu = make_cpu_backend(environment("PD_CPU_KERNELS"));
  Backends backends = {make_cuda_backend(), cpu};
  backends.insert(backends.end() - (kMlxHasGpu ? 1 : 0), make_mlx_backend());
  backends.push_back(
      make_ane_backend(options.core_ml, {.check_against = cpu,
                                         .placement = options.on_placement,
                                         .runtime = environment(kAneRuntimeVariable)}));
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

std::vector<Placement> peers_of(const EngineOptions& options) {
  PeerOptions optional = options.remote;
  optional.may_be_away = true;
  std::vector<Placement> peers;
  for (const std::string& url : std::set(options.peers.begin(), options.peers.end())) {
    if (url == options.prefill) continue;
    peers.push_back(at_address(url, optional));
    peers.back().options.context = options.context;
  }
  return peers;
}

Placement named(const std::string& name, bool decodes, const Backends& backends) {
  if (is_address(name)) {
    fail<UsageError>("another machine only reads prompts; use --prefill {}, and a device to decode",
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
    fail<UsageError>("{:?} is not a device; use one of {}, or a numbered one such as cpu:1", name,
                     known);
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
  const std::string obstacle = placement.backend->obstacle(model, placement.options.index);
  if (!obstacle.empty()) fail("{} cannot run this model: {}; use --device cpu", name, obstacle);
  return placement;
}

}  // namespace

std::vector<DeviceInfo> list_devices() {
  std::vector<DeviceInfo> devices;
  for (const auto& backend : all_backends({})) {
    for (DeviceInfo& device : backend->devices()) devices.push_back(std::move(device));
  }
  return devices;
}

void check_device_names(const EngineOptions& options) {
  const Backends backends = all_backends(options);
  if (options.decode != "auto") named(options.decode, true, backends);
  if (is_address(options.prefill)) {
    at_address(options.prefill, options.remote);
  } else if (options.prefill != "auto") {
    named(options.prefill, false, backends);
  }
  peers_of(options);
}

Placements place(const EngineOptions& options, const Model& model) {
  const int threads = options.threads > 0 ? options.threads : usable_cores();
  const Backends backends = all_backends(options);  // once, since runners of one share weights
  Placement decode = resolve(options.decode, true, model, backends, options.warn);
  Placement prefill = options.prefill == options.decode ? decode
                      : is_address(options.prefill)
                          ? at_address(options.prefill, options.remote)
                          : resolve(options.prefill, false, model, backends, options.warn);
  for (Placement* placement : {&decode, &prefill}) {
    placement->options.threads = threads;
    placement->options.context = options.context;
  }
  if (prefill.backend->name() == decode.backend->name() &&
      prefill.options.index == decode.options.index) {
    return {decode, std::nullopt, peers_of(options)};
  }
  if (prefill.backend->uses_host_threads() && decode.backend->uses_host_threads()) {
    decode.options.threads = std::max(threads / 2, 1);
    prefill.options.threads = std::max(threads - decode.options.threads, 1);
  }
  return {decode, prefill, peers_of(options)};
}

}  // namespace pd
