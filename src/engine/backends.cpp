#include "engine/backends.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <ranges>

#include "backends/coreml/ane/ane.h"
#include "backends/coreml/coreml.h"
#include "backends/cpu/cpu.h"
#include "backends/cpu/host_products.h"
#include "backends/cuda/cuda.h"
#include "backends/mlx/mlx.h"
#include "backends/reference/reference.h"
#include "base/error.h"
#include "device/spread.h"

namespace pd {

Backends::Backends(const EngineOptions& options) : gpu_memory_(options.gpu_memory) {
  const std::shared_ptr<const Backend> cpu = make_cpu_backend(environment("PD_CPU_KERNELS"));
  all_ = {make_cuda_backend({.kernels = environment("PD_CUDA_KERNELS"), .memory = gpu_memory_}),
          cpu};
  all_.insert(all_.end() - (kMlxHasGpu ? 1 : 0), make_mlx_backend());
  all_.push_back(
      make_ane_backend(options.core_ml, {.check_against = cpu,
                                         .placement = options.on_placement,
                                         .runtime = environment(kAneRuntimeVariable),
                                         .cpu_only = environment(kAneUnitsVariable) == "cpu"}));
  all_.push_back(make_ane_sim_backend(options.core_ml));
  all_.push_back(make_reference_backend());
}

Placement Backends::named(const std::string& name, bool decodes) const {
  constexpr int kMostParts = 16;
  if (is_address(name) || name.find('+') != std::string::npos) {
    fail<UsageError>("{0} only reads prompts; use --prefill {0}, and one device here to decode",
                     name);
  }
  if (name.find(',') == std::string::npos) return one_named(name, decodes);
  if (std::ranges::count(name, ',') >= kMostParts)
    fail<UsageError>("a model can be spread over at most {} devices", kMostParts);

  Placement spread = {name};
  std::vector<SpreadDevice> devices;
  for (const auto word : std::views::split(name, ',')) {
    const std::string own(word.begin(), word.end());
    if (own.empty() || own == "auto" || own.starts_with("ane")) {
      fail<UsageError>(
          "{:?} cannot hold a part of a model; name devices that decode, as in cuda,cpu", own);
    }
    const Placement& part = spread.parts.emplace_back(one_named(own, true));
    devices.push_back({own, part.backend, part.options.index});
  }
  spread.backend = make_spread_backend(std::move(devices));

  const auto find = [&](const char* kind) {
    return std::ranges::find(spread.parts, kind,
                             [](const Placement& part) { return part.backend->name(); });
  };
  if (spread.parts.size() == 2 && find("cuda") != spread.parts.end() &&
      find("cpu") != spread.parts.end()) {
    spread.options.index = find("cuda")->options.index;
    spread.backend =
        make_cuda_backend({.kernels = environment("PD_CUDA_KERNELS"),
                           .memory = gpu_memory_,
                           .host_products = cpu_products(environment("PD_CPU_KERNELS")),
                           .otherwise = spread.backend});
  }
  return spread;
}

Placement Backends::one_named(const std::string& name, bool decodes) const {
  const std::size_t colon = std::min(name.find(':'), name.size());
  Placement placement = {name};
  std::string known = "auto";
  for (const auto& backend : all_) {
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

std::vector<std::string> Backends::card_spreads() const {
  std::vector<std::string> cards;
  for (const DeviceInfo& card : all_.front()->devices()) {
    if (card.available) cards.push_back(card.name);
  }
  if (cards.size() < 2) return {"cuda,cpu"};
  return {fmt::to_string(fmt::join(cards, ",")), "cuda,cpu"};
}

}  // namespace pd
