#include "device/spread.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "base/error.h"
#include "base/system.h"
#include "device/chained_runner.h"

namespace pd {
namespace {

// Whether those layers can be a Model::Part.
bool stand_alone(const ModelSpec& spec, Range layers) {
  bool has_kv = false;
  for (int layer = layers.begin; layer < spec.layer_count(); ++layer) {
    const auto* attention = std::get_if<AttentionSpec>(&spec.layers[layer].mixer);
    const int owner = attention ? attention->kv_from.value_or(layer) : layer;
    if (layer >= layers.end && owner < layers.end) return false;
    has_kv |= layer < layers.end && spec.kv_width(layer) > 0;
  }
  return has_kv;
}

// Gives each device a run of layers, which may be empty, so that the worst `strain` is the least.
// There are none if that is infinite.
template <class Strain>
std::vector<Range> best_cuts(int devices, int layers, const Strain& strain) {
  struct Best {
    std::pair<double, double> worst_and_sum = {INFINITY, 0};
    std::vector<Range> runs;
  };
  std::vector<Best> up_to(layers + 1);
  up_to[0].worst_and_sum = {0, 0};
  for (int device = 0; device < devices; ++device) {
    std::vector<Best> next(layers + 1);
    for (int begin = 0; begin <= layers; ++begin) {
      const auto [worst, sum] = up_to[begin].worst_and_sum;
      for (int end = begin; end <= layers && !std::isinf(worst); ++end) {
        const double own = strain(device, Range{begin, end});
        const std::pair both = {std::max(worst, own), sum + own};
        if (both >= next[end].worst_and_sum) continue;
        next[end] = {both, up_to[begin].runs};
        next[end].runs.push_back({begin, end});
      }
    }
    up_to = std::move(next);
  }
  return up_to.back().runs;
}

// Roughly what runs of a model's layers take, with their share of `kv_bytes`.
class Sizes {
 public:
  Sizes(const Model& model, std::size_t kv_bytes) : model_(model) {
    const ModelSpec& spec = model.spec;
    const auto states = static_cast<double>(std::min(kv_bytes / 2, 4 * spec.state_bytes()));
    double all_widths = 0;
    for (int layer = 0; layer < spec.layer_count(); ++layer) all_widths += spec.kv_width(layer);
    for (int layer = 0; layer < spec.layer_count(); ++layer) {
      weights_.push_back(weights_.back() + model.layers[layer].bytes());
      const double kv = spec.state_size(layer) > 0
                            ? states * sizeof(float) * spec.state_size(layer) / spec.state_bytes()
                            : (kv_bytes - states) * spec.kv_width(layer) / all_widths;
      kv_.push_back(kv_.back() + static_cast<std::size_t>(kv));
    }
  }

  std::size_t kv(Range layers) const { return kv_[layers.end] - kv_[layers.begin]; }
  std::size_t all(Range layers) const {
    const bool embeds = layers.begin == 0 || model_.spec.layer_input;
    const bool has_head =
        layers.end == model_.spec.layer_count() && !(embeds && model_.spec.tied_embeddings);
    return weights_[layers.end] - weights_[layers.begin] + kv(layers) + model_.input_table.bytes() +
           (embeds ? model_.embedding.bytes() : 0) + (has_head ? model_.head.bytes() : 0);
  }

 private:
  const Model& model_;
  std::vector<std::size_t> weights_ = {0};  // both are running sums
  std::vector<std::size_t> kv_ = {0};
};

class SpreadBackend : public Backend {
 public:
  explicit SpreadBackend(std::vector<SpreadDevice> devices) : devices_(std::move(devices)) {}

  std::string name() const override {
    std::vector<std::string> names(devices_.size());
    std::ranges::transform(devices_, names.begin(), &SpreadDevice::name);
    return fmt::to_string(fmt::join(names, ","));
  }

  bool uses_host_threads() const override {
    return std::ranges::any_of(devices_,
                               [](const auto& one) { return one.backend->uses_host_threads(); });
  }

  std::vector<DeviceInfo> devices() const override {
    for (const auto& [own_name, backend, index] : devices_) {
      const DeviceInfo first = backend->devices().front();
      if (!first.available) return {{name(), false, first.detail}};
    }
    return {{name(), true, "whole layers on each"}};
  }

  Features features() const override {
    Features all = devices_.front().backend->features();
    for (const SpreadDevice& one : devices_) all = all.shared_with(one.backend->features());
    return all;
  }

  std::vector<Holding> holdings(const Model& model, const RunnerOptions& options) const override {
    std::vector<Holding> all;
    for (const Share& share : share_out(model, options)) all.push_back(share.holding);
    return all;
  }

  std::unique_ptr<Runner> load(std::shared_ptr<const Model> model,
                               const RunnerOptions& options) const override {
    require_features(name(), model->spec, features());
    if (model->join) {
      RunnerOptions own = options;
      own.index = devices_.back().index;
      return devices_.back().backend->load(std::move(model),
                                           own);  // beside the head that it shares
    }
    std::vector<Link> links;
    for (const auto& [device, layers, holding, kv_limit] : share_out(*model, options)) {
      RunnerOptions own = options;
      own.index = device->index;
      own.kv_bytes = options.kv_bytes > 0 ? holding.kv_bytes : kv_limit;
      links.push_back({layers, device->backend->load(part_of(model, layers), own)});
    }
    return make_chained_runner(std::move(model), std::move(links));
  }

 private:
  struct Share {
    const SpreadDevice* device = nullptr;
    Range layers;
    Holding holding;
    std::size_t kv_limit = 0;  // if it shares a card
  };

  std::vector<Share> share_out(const Model& model, const RunnerOptions& options) const {
    std::vector<MemoryNeed> needs;  // for the whole model
    std::map<std::string, int> users;
    std::map<std::string, std::size_t> free;
    for (const SpreadDevice& device : devices_) {
      const MemoryNeed& need = needs.emplace_back(device.backend->memory_need(model, device.index));
      ++users[need.memory];
      free[need.memory] = need.free;
    }
    std::size_t all_free = 0;
    for (const auto& [memory, bytes] : free) all_free += bytes;
    const Range whole = {0, model.spec.layer_count()};
    const Sizes sizes(model, kv_allowance(model.spec, options, all_free));
    const auto total = static_cast<double>(sizes.all(whole));

    std::vector<double> rooms;
    double on_cards = 0;
    for (const MemoryNeed& need : needs) {
      const double working = std::max(static_cast<double>(need.bytes) - model.bytes(), 0.0);
      rooms.push_back(std::max(1.0 * need.free / users[need.memory] - working, 1.0));
      if (need.memory != kHostMemory) on_cards += rooms.back();
    }
    const std::vector<Range> runs =
        best_cuts(static_cast<int>(devices_.size()), whole.end, [&](int device, Range layers) {
          constexpr double kLeftOut = 1e6;
          if (layers.empty()) return kLeftOut;
          const bool on_host = needs[device].memory == kHostMemory;
          const auto bytes = static_cast<double>(sizes.all(layers));
          const double room = rooms[device] * (on_host ? users[kHostMemory] : 1);
          if (bytes > room || !stand_alone(model.spec, layers)) return 1.0 * INFINITY;
          return bytes / (on_host ? std::max(total - on_cards, total / 100) / users[kHostMemory]
                                  : room * std::min(total / on_cards, 1.0));
        });

    std::vector<Share> shares;
    std::map<std::string, std::size_t> taken;
    const std::shared_ptr<const Model> borrowed(std::shared_ptr<void>(), &model);
    for (std::size_t i = 0; i < runs.size(); ++i) {
      if (runs[i].empty()) continue;
      const std::shared_ptr<const Model> part = part_of(borrowed, runs[i]);
      MemoryNeed need = devices_[i].backend->memory_need(*part, devices_[i].index);
      need.bytes += sizes.kv(runs[i]);
      taken[need.memory] += need.bytes;
      shares.push_back(
          {&devices_[i],
           runs[i],
           {devices_[i].name, fmt::format("layers {} to {}", runs[i].begin, runs[i].end - 1),
            part->bytes(), sizes.kv(runs[i]), need},
           need.memory != kHostMemory && users[need.memory] > 1
               ? static_cast<std::size_t>(rooms[i]) - sizes.all(runs[i]) + sizes.kv(runs[i])
               : 0});
    }
    const auto is_over = [&](const auto& one) { return one.second > free[one.first]; };
    if (!shares.empty() && std::ranges::none_of(taken, is_over)) return shares;

    std::vector<std::string> sizes_free;
    sizes_free.reserve(free.size());
    for (const auto& [memory, bytes] : free)
      sizes_free.push_back(fmt::format("{} has {} free", memory, format_bytes(bytes)));
    fail(
        "the model does not fit {}: it needs {} for its weights, {} for KV and room to work in, "
        "and {}; use a smaller model or a shorter --context",
        name(), format_bytes(model.bytes()), format_bytes(sizes.kv(whole)),
        fmt::join(sizes_free, " and "));
  }

  std::vector<SpreadDevice> devices_;
};

}  // namespace

std::unique_ptr<Backend> make_spread_backend(std::vector<SpreadDevice> devices) {
  return std::make_unique<SpreadBackend>(std::move(devices));
}

}  // namespace pd
