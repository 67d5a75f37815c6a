#include "engine/memory_budget.h"

#include <algorithm>

#include "backends/coreml/export.h"
#include "device/retention.h"
#include "engine/devices.h"

namespace pd {
namespace {

constexpr int kLeastContext = 512;
constexpr int kAgentContext = 32768;
constexpr int kMostContexts = 8;

// With slack for half-filled pages, and for windows that are a step late to give theirs back.
std::size_t kv_for(const ModelSpec& spec, int tokens) {
  const Retention retention(spec);
  const int padded = tokens + 128;
  return retention.bytes({padded}) + retention.lag_bytes(padded, 4096) + retention.state_bytes();
}

}  // namespace

MemoryBudget::MemoryBudget(std::optional<std::size_t> each, bool alone)
    : each_(each), alone_(alone) {
  note(kHostMemory, available_memory());
}

std::size_t MemoryBudget::note(const std::string& memory, std::size_t free) {
  return budgets_.try_emplace(memory, each_.value_or(free / 10 * 9)).first->second;
}

void MemoryBudget::require(const std::string& memory, std::size_t bytes) const {
  if (bytes <= of(memory)) return;
  fail<OverBudget>("the model needs {} of {}, and the budget is {}; {}", format_bytes(bytes),
                   memory, format_bytes(of(memory)),
                   each_ ? "raise --memory, or use a smaller model" : "use a smaller model");
}

MemoryClaims MemoryBudget::to_open(const EngineOptions& options, const ModelSpec& spec) {
  const WeightOptions& weights = options.weights;
  if (!weights.type && !weights.random) return {};
  const std::size_t bytes = spec.parameters() * size_of(weights.type.value_or(DType::kF16));
  require(kHostMemory, bytes);
  return {{kHostMemory, bytes}};
}

// A model on several devices is placed by what is free when it loads, so the others make way.
MemoryBudget::Fit MemoryBudget::take_all(EngineOptions options, const Model& model,
                                         std::span<const Placement> devices) {
  if (each_) fail<OverBudget>("--memory cannot count a model on several devices; use --gpu-memory");
  for (const Placement& device : devices) {
    for (const Placement& part : device.parts.empty() ? std::vector{device} : device.parts) {
      const MemoryNeed need = part.backend->memory_need(model, part.options.index);
      note(need.memory, need.free);
    }
  }
  std::size_t all = 0;
  for (const auto& [memory, bytes] : budgets_) all += bytes;
  if (model.bytes() > all) {
    fail<OverBudget>(
        "the model needs {}, and its devices have {} between them; use a smaller model",
        format_bytes(model.bytes()), format_bytes(all));
  }
  options.adds_devices = false;
  return {std::move(options), budgets_};
}

MemoryBudget::Fit MemoryBudget::fit(EngineOptions options, const Model& model) {
  const ModelSpec& spec = model.spec;
  const int context = options.context > 0 ? options.context : spec.context;
  const std::size_t least_kv =
      kv_for(spec, options.context > 0 ? context : std::min(context, kLeastContext));
  const std::vector<Placement> devices = place_when_empty(
      options, model,
      [&](const auto& need) { return need.bytes + least_kv <= note(need.memory, need.free); },
      !each_);
  const auto is_spread = [](const Placement& device) { return !device.parts.empty(); };
  if (std::ranges::any_of(devices, is_spread)) return take_all(std::move(options), model, devices);

  MemoryClaims claims;
  std::map<std::string, double> runners;
  for (const Placement& device : devices) {
    const Backend& backend = *device.backend;
    MemoryNeed need = backend.memory_need(model, device.options.index);
    note(need.memory, need.free);
    if (!backend.decodes()) need.bytes = coreml::resident_bytes(model, options.core_ml.shape);
    const bool is_first = &device == &devices.front();
    const bool shares_weights = !is_first && backend.decodes() && device.same_device(devices[0]);
    claims[need.memory] +=
        need.bytes - (shares_weights && backend.name() == "cpu" ? model.bytes() : 0);
    // A drafter gets an eighth of the decoder's KV.
    runners[need.memory] += is_first && model.prediction_head ? 1.125 : 1;
  }

  std::size_t room = SIZE_MAX;  // for each runner's KV
  for (const auto& [memory, count] : runners) {
    require(memory, claims[memory] + static_cast<std::size_t>(count * least_kv));
    room = std::min(room, static_cast<std::size_t>((of(memory) - claims[memory]) / count));
  }
  const std::size_t wanted = std::max(least_kv, kv_for(spec, std::min(context, kAgentContext)));
  const std::size_t share =
      std::min(std::max(room / 4, wanted), kMostContexts * kv_for(spec, context));
  options.kv_bytes = alone_ ? room : std::min(share, room);
  for (const auto& [memory, count] : runners)
    claims[memory] += static_cast<std::size_t>(count * options.kv_bytes);

  options.decode = devices.front().name;
  options.adds_devices = false;
  return {std::move(options), std::move(claims)};
}

}  // namespace pd
