#include "model/spec.h"

#include <cmath>

#include "base/overloaded.h"

namespace pd {
namespace {

std::size_t parameters_of(const ModelSpec& spec, bool active) {
  const std::size_t input_rows = spec.layer_input ? 3 * spec.layer_input->width : 0;
  std::size_t total = input_rows * spec.hidden * spec.layers.size();
  for (const LayerSpec& layer : spec.layers) total += layer.parameters(spec.hidden, active);
  return total;
}

}  // namespace

float QueryGrowth::at(int position) const {
  const int periods = position / period;
  return 1 + gain * std::log1p(static_cast<float>(periods));
}

float AttentionSpec::scale() const {
  return score_scale.value_or(1 / std::sqrt(static_cast<float>(head_dim)));
}

std::size_t LayerSpec::parameters(int hidden, bool active) const {
  const std::size_t cols = hidden;
  const auto of_mlp = [&](const MlpSpec& mlp) {
    return cols * (mlp.has_gate() ? 3 : 2) * mlp.width;
  };
  const Overloaded of_kind = {
      [&](const AttentionSpec& a) {
        return cols * ((a.gated ? 3 : 2) * a.q_dim() + (a.kv_from ? 0 : 2 * a.kv_dim()));
      },
      [&](const LatentAttentionSpec& a) {
        const std::size_t q_cols = a.q_rank > 0 ? a.q_rank : hidden;
        const std::size_t each = q_cols * (a.plain_dim + a.rope_dim) + cols * a.value_dim +
                                 static_cast<std::size_t>(a.latent) * (a.plain_dim + a.value_dim);
        return cols * (a.q_rank + a.row_dim()) + a.heads * each;
      },
      [&](const LinearAttentionSpec& a) {
        const int for_each_head = a.rule == LinearAttentionSpec::Rule::kDelta ? 2 : 1;
        return cols * (2 * a.k_dim() + 3 * a.v_dim() + for_each_head * a.heads);
      },
      [&](const ShortConvSpec& one) { return cols * 4 * one.conv.channels; },
      of_mlp,
      [&](const ExpertsSpec& experts) {
        return cols * experts.count +
               (active ? experts.chosen : experts.count) * of_mlp(experts.each) +
               of_mlp(experts.dense.value_or(MlpSpec())) +
               of_mlp(experts.shared.value_or(MlpSpec()));
      },
      [](Absent) { return std::size_t{0}; }};
  return std::visit(of_kind, mixer) + std::visit(of_kind, feed_forward);
}

int ModelSpec::kv_width(int layer) const {
  const Mixer& mixer = layers[layer].mixer;
  if (const auto* one = std::get_if<AttentionSpec>(&mixer)) return one->kv_from ? 0 : one->kv_dim();
  const auto* latent = std::get_if<LatentAttentionSpec>(&mixer);
  return latent ? latent->row_dim() / 2 : 0;
}

std::vector<int> ModelSpec::kv_widths() const {
  std::vector<int> widths(layers.size());
  for (int layer = 0; layer < layer_count(); ++layer) widths[layer] = kv_width(layer);
  return widths;
}

std::size_t ModelSpec::position_bytes(std::size_t number_bytes) const {
  std::size_t total = 0;
  for (int layer = 0; layer < layer_count(); ++layer) total += 2 * number_bytes * kv_width(layer);
  return total;
}

std::size_t ModelSpec::state_size(int layer) const {
  const Mixer& mixer = layers[layer].mixer;
  if (const auto* one = std::get_if<ShortConvSpec>(&mixer)) return one->conv.state_size();
  const auto* linear = std::get_if<LinearAttentionSpec>(&mixer);
  if (!linear) return 0;
  return linear->conv().state_size() + static_cast<std::size_t>(linear->v_dim()) * linear->key_dim;
}

std::size_t ModelSpec::state_bytes() const {
  std::size_t total = 0;
  for (int layer = 0; layer < layer_count(); ++layer) total += sizeof(float) * state_size(layer);
  return total;
}

int ModelSpec::last_kv_layer() const {
  int layer = layer_count() - 1;
  while (layer > 0 && kv_width(layer) == 0 && state_size(layer) == 0) --layer;
  return layer;
}

int ModelSpec::attention_work(int layer) const {
  const Mixer& mixer = layers[layer].mixer;
  if (const auto* one = std::get_if<AttentionSpec>(&mixer)) return one->q_dim();
  const auto* latent = std::get_if<LatentAttentionSpec>(&mixer);
  return latent ? latent->heads * (latent->row_dim() + latent->latent) / 2 : 0;
}

int ModelSpec::first_visible(int layer, int position) const {
  const auto* one = std::get_if<AttentionSpec>(&layers[layer].mixer);
  return one ? one->first_visible(position) : 0;
}

std::size_t ModelSpec::layer_parameters() const { return parameters_of(*this, false); }

std::size_t ModelSpec::active_parameters() const { return parameters_of(*this, true); }

std::size_t ModelSpec::embedding_parameters() const {
  return static_cast<std::size_t>(vocab) * hidden;
}

std::size_t ModelSpec::layer_table_parameters() const {
  return layer_input ? layers.size() * vocab * layer_input->width : 0;
}

}  // namespace pd
