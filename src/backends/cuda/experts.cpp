#include "backends/cuda/experts.h"

namespace pd::cuda {

ExpertsLayers::ExpertsLayers(Pass& pass)
    : pass_(pass),
      visits_(pass, most<ExpertsSpec>(pass.spec, &ExpertsSpec::count),
              most<ExpertsSpec>(pass.spec, &ExpertsSpec::chosen)) {
  const auto room = [&](const auto& size_of_row) {
    return device_zeros<float>(pass.max_rows * most<ExpertsSpec>(pass.spec, size_of_row));
  };
  logits_ = room([](const ExpertsSpec& spec) { return round_up(spec.count + 1, kPad); });
  results_ = room([&](const ExpertsSpec& spec) { return spec.chosen * pass.hidden_width; });
  sum_ = room([&](const ExpertsSpec&) { return pass.hidden_width; });
  beside_ = room([&](const ExpertsSpec&) { return pass.hidden_width; });
  const std::size_t width = most<ExpertsSpec>(pass.spec, [](const ExpertsSpec& spec) {
    return spec.chosen * round_up(spec.each.width, kPad);
  });
  gate_up_ = pass.allocate_rows(2 * width);
  activated_ = pass.allocate_rows(width);
}

void ExpertsLayers::run(const ExpertsSpec& spec, int layer, const Joining& how) {
  const DeviceWeights::Layer& weights = pass_.weights.layers[layer];
  const DeviceWeights::Experts& w = weights.experts;
  const int rows = pass_.rows();
  const Routing routing = {pass_.grids().batch, spec.count, spec.chosen, visits_.choices()};
  pass_.project(w.router, pass_.normed(w.router_norm), logits_.get());
  route(pass_.next_launch(), routing,
        {logits_.get(), w.router.rows, w.router_bias, w.scales, w.choice_bias, spec.scale,
         spec.normalised},
        rows);
  visit_experts(spec, w);
  if (const std::optional<MlpSpec> mlp = spec.dense ? spec.dense : spec.shared) {
    const Pass::Input input = pass_.normed(weights.feed_forward_norm);
    pass_.project(weights.mlp.down, pass_.activate(weights.mlp.gate_up, mlp->activation, input),
                  beside_.get());
  }

  const bool direct = !spec.dense && how.only_adds();
  combine(pass_.next_launch(), routing,
          {.results = results_.get(),
           .width = pass_.hidden_width,
           .out = direct ? pass_.hidden() : sum_.get(),
           .accumulate = direct,
           .shared = spec.shared ? beside_.get() : nullptr,
           .shared_gate = spec.shared_gated ? logits_.get() + spec.count : nullptr,
           .gate_pitch = w.router.rows},
          rows);
  if (direct) return;
  if (!spec.dense) return pass_.add(sum_.get(), how);

  const int hidden = pass_.spec.hidden;
  const float eps = pass_.spec.norm_eps;
  float* both = beside_.get();
  rms_norm(pass_.next_launch(), {both, w.dense_output_norm, eps, hidden, both}, rows);
  join(pass_.next_launch(), sum_.get(), {.norm = w.output_norm, .eps = eps}, hidden, both, rows);
  pass_.add(both, how);
}

void ExpertsLayers::visit_experts(const ExpertsSpec& spec, const DeviceWeights::Experts& w) {
  visits_.begin(spec.count, spec.chosen);
  const bool together = w.each.gate_up.parts.size() == 1;
  visits_.multiply({.weight = w.each.gate_up,
                    .input = pass_.normed(w.norm),
                    .bias = w.each.gate_up_bias,
                    .activation = together ? std::optional(spec.each.activation) : std::nullopt,
                    .out = (together ? activated_ : gate_up_).get(),
                    .wide_out = false});
  if (!together) {
    activate(pass_.next_launch(), spec.each.activation, gate_up_.get(), activated_.get(),
             pass_.type(), static_cast<std::size_t>(pass_.rows()) * spec.chosen * w.each.down.cols);
  }
  visits_.multiply({.weight = w.each.down,
                    .input = {activated_.get()},
                    .by_visit = true,
                    .bias = w.each.down_bias,
                    .out = results_.get()});
}

}  // namespace pd::cuda
