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
  const auto of_attention = [](const AttentionSpec& attention) -> std::size_t {
    return (attention.gated ? 3 : 2) * attention.q_dim() +
           (attention.kv_from ? 0 : 2 * attention.kv_dim());
  };
  const auto of_mlp = [](const MlpSpec& mlp) { return std::size_t{3} * mlp.width; };
  const auto of_experts = [&](const ExpertsSpec& experts) {
    return experts.count + (active ? experts.chosen : experts.count) * of_mlp(experts.each) +
           (experts.dense ? of_mlp(*experts.dense) : 0);
  };
  return hidden * (std::visit(of_attention, mixer) +
                   std::visit(Overloaded{of_mlp, of_experts}, feed_forward));
}

int ModelSpec::kv_width(int layer) const {
  return std::visit([](const AttentionSpec& one) { return one.kv_from ? 0 : one.kv_dim(); },
                    layers[layer].mixer);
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

int ModelSpec::last_kv_layer() const {
  int layer = layer_count() - 1;
  while (layer > 0 && kv_width(layer) == 0) --layer;
  return layer;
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
