#include "backends/cuda/offloading.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "backends/cuda/runner.h"
#include "backends/cuda/weights.h"
#include "device/panels.h"

namespace pd::cuda {
namespace {

// A larger cache would serve more choices, but all of its layers are copied for each prompt.
constexpr double kMostCached = 0.4;
constexpr double kCoreOperations = 200e9;  // in a second, roughly

enum class Kind { kExperts, kMlp, kMixer };  // in the order in which they leave the card

// Some of a layer's matrices.
struct Group {
  int layer = 0;
  Kind kind = Kind::kMlp;
  std::size_t on_card = 0;
  std::size_t on_host = 0;
  std::size_t streamed = 0;  // both of those, with all the padding that they may get
  double operations = 0;     // for one token
};

std::vector<const Matrix*> matrices_in(const LayerWeights& w, Kind kind) {
  if (kind == Kind::kMlp) return {&w.mlp.gate, &w.mlp.up, &w.mlp.down};
  if (kind == Kind::kMixer) {
    const AttentionWeights& a = w.attention;
    const RecurrentWeights& r = w.recurrent;
    return {&a.q,
            &a.k,
            &a.v,
            &a.gate,
            &a.out,
            &r.q,
            &r.k,
            &r.v,
            &r.gate,
            &r.out,
            &r.step,
            &r.strength,
            &w.latent.latent,
            &w.latent.k_rope,
            &w.latent.out};
  }
  std::vector<const Matrix*> all;
  for (const MlpWeights& one : w.experts.each)
    all.insert(all.end(), {&one.gate, &one.up, &one.down});
  return all;
}

std::vector<Group> groups_of(const Model& model, Kind kind) {
  const DType type = DeviceWeights::type_for(model);
  std::vector<Group> groups;
  for (int layer = 0; layer < model.spec.layer_count(); ++layer) {
    const auto* experts = std::get_if<ExpertsSpec>(&model.spec.layers[layer].feed_forward);
    if (kind == Kind::kMlp && experts) continue;
    const std::vector<const Matrix*> matrices = matrices_in(model.layers[layer], kind);
    Group group = {layer, kind};
    bool is_even = true;  // as experts must be, to lie equally far apart
    for (std::size_t i = 0; i < matrices.size(); ++i) {
      const Matrix& matrix = *matrices[i];
      if (matrix.rows == 0) continue;
      is_even &= kind != Kind::kExperts || matrix.type == matrices[i % 3]->type;
      const RecurrentWeights& recurrent = model.layers[layer].recurrent;
      const bool may_stay = &matrix == &recurrent.step || &matrix == &recurrent.strength;
      group.on_card += may_stay ? 0 : describe(matrix, matrix.rows, type).bytes();
      group.on_host += host_bytes(matrix, kMostLanes);
      const int padding = kind == Kind::kMixer ? 2 * kPad : 0;
      group.streamed += describe(matrix, matrix.rows + padding, type).bytes() + 2 * kAlignment;
      group.operations += 2.0 * matrix.rows * matrix.cols;
    }
    group.streamed += group.on_host;
    if (kind == Kind::kExperts && experts)
      group.operations *= 1.0 * experts->chosen / experts->count;
    if (group.on_host > 0 && is_even) groups.push_back(group);
  }
  return groups;
}

// So many of them, evenly apart, so that each is copied while the layers between compute.
void add_some(const std::vector<Group>& all, std::size_t count, std::vector<Group>& out) {
  for (std::size_t i = 1; i <= count; ++i) out.push_back(all[i * all.size() / count - 1]);
}

std::size_t stream_bytes(std::span<const Group> groups, int layers) {
  std::vector<std::size_t> of_layers(layers);
  for (const Group& group : groups) of_layers[group.layer] += group.streamed;
  return std::ranges::max(of_layers);
}

std::size_t table_bytes(const Model& model) {
  const auto bytes = [&](const Matrix& table) {
    const int rows = round_up(table.rows, kPad);
    return round_up(describe(table, rows, DeviceWeights::type_for(model)).bytes(), kAlignment);
  };
  return bytes(model.input_table) + (model.spec.tied_embeddings ? 0 : bytes(model.embedding));
}

void settle(Offloading& plan, std::span<const Group> groups, int threads, const Room& room) {
  double operations = 0;
  for (const Group& group : groups) {
    Offloading::Layer& layer = plan.layers[group.layer];
    (group.kind == Kind::kMixer ? layer.mixer : layer.feed_forward) = true;
    plan.card_weight_bytes -= group.on_card;
    plan.host_weight_bytes += group.on_host;
    operations += group.operations;
  }
  const double copy_seconds =
      static_cast<double>(plan.host_weight_bytes - plan.table_bytes) / room.link_bytes_a_second;
  const double token_seconds = operations / (threads * kCoreOperations);
  plan.streaming.least = static_cast<int>(std::clamp(copy_seconds / token_seconds, 16.0, 512.0));
}

}  // namespace

Offloading crowded_plan(const Model& model, bool pins_tables) {
  Offloading plan = {.layers = std::vector<Offloading::Layer>(model.layers.size()),
                     .table_bytes = pins_tables ? table_bytes(model) : 0,
                     .streaming = {24, 200}};
  std::vector<Group> groups;
  for (const Kind kind : {Kind::kExperts, Kind::kMlp, Kind::kMixer}) {
    for (const Group& group : groups_of(model, kind)) {
      if (kind == Kind::kMixer && group.layer % 3 == 1) continue;
      Offloading::Layer& layer = plan.layers[group.layer];
      (kind == Kind::kMixer ? layer.mixer : layer.feed_forward) = true;
      groups.push_back(group);
    }
  }
  plan.pool_bytes = stream_bytes(groups, model.spec.layer_count());
  return plan;
}

std::optional<Offloading> plan_offloading(const Model& model, const RunnerOptions& options,
                                          const Room& room) {
  const ModelSpec& spec = model.spec;
  Offloading plan = {.card_weight_bytes = DeviceWeights::bytes_for(model),
                     .working_bytes = working_bytes(model, {})};
  // Being on the card is worth a shorter context, unless a long one was asked for.
  plan.kv_bytes = kv_allowance(spec, options, room.card_bytes / 4);
  const auto fits_whole = [&] {
    return plan.card_weight_bytes + plan.working_bytes + plan.kv_bytes <= room.card_bytes;
  };
  if (fits_whole()) return plan;

  plan.host_weight_bytes = plan.table_bytes = room.pins_tables ? table_bytes(model) : 0;
  plan.card_weight_bytes -= std::min(plan.table_bytes, plan.card_weight_bytes);
  if (fits_whole()) return plan;

  plan.layers.resize(spec.layer_count());
  plan.step_tokens = model.expert_bytes_per_token() > 0 ? 2048 : 1024;
  plan.streaming.most = room.card_bytes < std::size_t{12} << 30 ? 8192 : 16384;
  plan.working_bytes = working_bytes(model, plan);
  plan.kv_bytes = kv_allowance(spec, options, room.card_bytes);

  std::vector<Group> gone;  // of the kinds before
  for (const Kind kind : {Kind::kExperts, Kind::kMlp, Kind::kMixer}) {
    const std::vector<Group> all = groups_of(model, kind);
    for (std::size_t count = 1; count <= all.size(); ++count) {
      std::vector<Group> groups = gone;
      add_some(all, count, groups);
      std::size_t freed = 0;
      for (const Group& group : groups) freed += group.on_card;
      const std::size_t fixed = plan.card_weight_bytes - freed + plan.working_bytes + plan.kv_bytes;
      plan.pool_bytes = stream_bytes(groups, spec.layer_count());
      if (fixed + plan.pool_bytes > room.card_bytes) continue;
      if (kind == Kind::kExperts) {
        plan.pool_bytes = room.card_bytes - fixed;
        if (count < all.size() && plan.pool_bytes < kMostCached * freed) continue;
      }
      settle(plan, groups, options.threads, room);
      return plan;
    }
    gone.insert(gone.end(), all.begin(), all.end());
  }
  return std::nullopt;
}

std::string Offloading::describe(const ModelSpec& spec) const {
  std::array<int, 3> counts = {};
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const bool has_experts = std::holds_alternative<ExpertsSpec>(spec.layers[i].feed_forward);
    counts[has_experts ? 0 : 1] += layers[i].feed_forward;
    counts[2] += layers[i].mixer;
  }
  constexpr std::array kNames = {"routed experts", "MLPs", "attention weights"};
  std::vector<std::string> parts;
  for (std::size_t i = 0; i < counts.size(); ++i) {
    if (counts[i] > 0)
      parts.push_back(
          fmt::format("the {} of {} of {} layers", kNames[i], counts[i], layers.size()));
  }
  return parts.empty() ? "the embeddings" : fmt::to_string(fmt::join(parts, " and "));
}

}  // namespace pd::cuda
