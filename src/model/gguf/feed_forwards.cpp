#include "model/gguf/feed_forwards.h"

#include <algorithm>

namespace pd::gguf {
namespace {

void read_sigmoid_router(Settings& settings, int layer, ExpertsSpec& experts) {
  constexpr int kSoftmax = 1;
  constexpr int kSigmoid = 2;
  // The first files of GLM do not say, but only a sigmoid router has this bias.
  const int usual = settings.has_tensor(layer, "exp_probs_b.bias") ? kSigmoid : kSoftmax;
  const std::string& gating = settings.key("expert_gating_func");
  if (settings.metadata().integer(gating, 0, kMaxCount, usual) != kSigmoid) {
    settings.metadata().refuse(fmt::format("a router other than a sigmoid ({})", gating),
                               "use another model");
  }
  if (std::max(settings.count("expert_group_used_count", kMaxCount), 1) <
      settings.count("expert_group_count", kMaxCount)) {
    settings.metadata().refuse("a choice among groups of experts (expert_group_count)",
                               "use another model");
  }
  experts.sigmoid = true;
  experts.scale = settings.factor("expert_weights_scale").value_or(1);
  if (constexpr const char* kNorm = "expert_weights_norm"; settings.knows(kNorm)) {
    experts.normalised = settings.metadata().flag(settings.key(kNorm)).value_or(false);
  }
}

int expert_width(Settings& settings, int layers) {
  constexpr const char* kOwnWidth = "expert_feed_forward_length";
  const char* name = settings.knows(kOwnWidth) ? kOwnWidth : "feed_forward_length";
  const auto [width, widest] = std::ranges::minmax(settings.sizes(name, layers, kMaxExpertWidth));
  if (width != widest) {
    settings.metadata().refuse(
        fmt::format("a {} that differs between layers of experts", settings.key(name)),
        "use another model");
  }
  return width;
}

ExpertsSpec read_experts(Settings& settings, int layer, ExpertsSpec experts) {
  const Architecture& architecture = settings.architecture();
  if (architecture.sigmoid_router) read_sigmoid_router(settings, layer, experts);
  constexpr const char* kShared = "ffn_down_shexp.weight";
  if ((settings.knows("expert_shared_feed_forward_length") ||
       settings.knows("expert_shared_count")) &&
      settings.has_tensor(layer, kShared)) {
    experts.shared = {settings.columns(layer, kShared, kMaxWidth), architecture.activation};
    experts.shared_gated = architecture.gated_shared_expert;
  }
  return experts;
}

}  // namespace

void read_feed_forwards(Settings& settings, ModelSpec& spec) {
  const Architecture& architecture = settings.architecture();
  const int layers = spec.layer_count();
  // In a hybrid's file this key may be missing, or be the width of something else.
  settings.key("feed_forward_length");
  const bool by_tensor = architecture.hybrid != Hybrid::kNone ||
                         settings.count("expert_shared_feed_forward_length", kMaxWidth) > 0;
  const std::vector<int> widths =
      by_tensor ? std::vector<int>() : settings.sizes("feed_forward_length", layers, kMaxWidth);
  const auto dense = [&](int layer) {
    return MlpSpec{
        by_tensor ? settings.columns(layer, "ffn_down.weight", kMaxWidth) : widths[layer],
        architecture.activation};
  };
  ExpertsSpec all = {.count = settings.count("expert_count", kMaxCount),
                     .bias = architecture.expert_bias};
  if (all.count > 0) {
    all.chosen = settings.metadata().integer(settings.key("expert_used_count"), 1, all.count);
    all.each = {expert_width(settings, layers), architecture.activation};
  }
  for (int layer = 0; layer < layers; ++layer) {
    LayerSpec& one = spec.layers[layer];
    if (architecture.half_layers && one.has_mixer()) {
      one.feed_forward = Absent();
    } else if (all.count > 0 && settings.has_tensor(layer, "ffn_gate_inp.weight")) {
      ExpertsSpec experts = read_experts(settings, layer, all);
      if (architecture.dense_beside_experts) experts.dense = dense(layer);
      one.feed_forward = experts;
    } else {
      one.feed_forward = dense(layer);
    }
  }
}

}  // namespace pd::gguf
