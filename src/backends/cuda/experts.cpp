#include "backends/cuda/experts.h"

#include <algorithm>

namespace pd::cuda {

ExpertsLayers::ExpertsLayers(Pass& pass) : pass_(pass) {
  int count = 0;
  int chosen = 0;
  std::size_t width = 0;
  for (const LayerSpec& layer : pass.spec.layers) {
    if (const auto* experts = std::get_if<ExpertsSpec>(&layer.feed_forward)) {
      count = std::max(count, experts->count);
      chosen = std::max(chosen, experts->chosen);
      width = std::max<std::size_t>(width, round_up(experts->each.width, kPad));
    }
  }
  if (count == 0) return;
  const std::size_t visits = pass.max_rows * chosen;
  logits_ = device_zeros<float>(pass.max_rows * round_up(count, kPad));
  results_ = device_zeros<float>(visits * pass.hidden_width);
  sum_ = device_zeros<float>(pass.max_rows * pass.hidden_width);
  both_ = device_zeros<float>(pass.max_rows * pass.hidden_width);
  choices_ = device_zeros<Choice>(visits);
  visits_ = device_zeros<int>(visits);
  groups_ = device_zeros<VisitGroup>(most_groups(count, static_cast<int>(visits)));
  gate_up_ = pass.allocate_rows(2 * width * chosen);
  activated_ = pass.allocate_rows(width * chosen);
}

void ExpertsLayers::run(const ExpertsSpec& spec, int layer, const Joining& how) {
  const DeviceWeights::Layer& weights = pass_.weights.layers[layer];
  const DeviceWeights::Experts& w = weights.experts;
  const int rows = pass_.rows();
  const int hidden = pass_.spec.hidden;
  const float eps = pass_.spec.norm_eps;
  const Routing routing = {pass_.grids().batch, spec.count, spec.chosen, choices_.get()};
  pass_.project(w.router, pass_.normed(w.router_norm), logits_.get());
  route(pass_.next_launch(), routing, {logits_.get(), w.router_bias, w.scales, spec.normalised},
        rows);
  visit_experts(spec, w, routing);

  const bool direct = !spec.dense && how.only_adds();
  combine(pass_.next_launch(), routing,
          {results_.get(), pass_.hidden_width, direct ? pass_.hidden() : sum_.get(), direct}, rows);
  if (direct) return;
  if (!spec.dense) return pass_.add(sum_.get(), how);

  const Pass::Input input = pass_.normed(weights.feed_forward_norm);
  pass_.project(weights.mlp.down,
                pass_.activate(weights.mlp.gate_up, spec.dense->activation, input), both_.get());
  rms_norm(pass_.next_launch(), {both_.get(), w.dense_output_norm, eps, hidden, both_.get()}, rows);
  join(pass_.next_launch(), sum_.get(), {.norm = w.output_norm, .eps = eps}, hidden, both_.get(),
       rows);
  pass_.add(both_.get(), how);
}

void ExpertsLayers::visit_experts(const ExpertsSpec& spec, const DeviceWeights::Experts& w,
                                  const Routing& routing) {
  const int visits = pass_.rows() * spec.chosen;
  const Groups groups = {visits_.get(), groups_.get(), most_groups(spec.count, visits)};
  if (!pass_.fused()) sort_visits(pass_.in_order(), routing, groups);

  // The first product reads the tokens, and the second a row for each visit.
  const auto multiply = [&](bool first, const Pass::Input& input, bool activates, void* out) {
    const Projection& weight = first ? w.each.gate_up : w.each.down;
    const float* bias = first ? w.each.gate_up_bias : w.each.down_bias;
    if (pass_.fused()) {
      return pass_.matvec(weight, input,
                          {.out = static_cast<float*>(out),
                           .then = activates ? Matvec::kActivate : Matvec::kStore,
                           .activation = spec.each.activation,
                           .bias = bias,
                           .chosen = {.choices = routing.choices,
                                      .count = spec.chosen,
                                      .fresh = first,
                                      .x_step = first ? 0 : weight.cols,
                                      .out_step = activates ? weight.rows / 2 : weight.rows,
                                      .bias_step = weight.rows}});
    }
    const void* x = pass_.narrow(input, pass_.type());
    for (const DeviceMatrix& part : weight.parts) {
      grouped_product(pass_.in_order(),
                      {part, groups, x, first ? spec.chosen : 1, bias, weight.rows, out,
                       first ? pass_.type() : DType::kF32, activates, spec.each.activation});
    }
  };
  const bool together = w.each.gate_up.parts.size() == 1;
  multiply(true, pass_.normed(w.norm), together, (together ? activated_ : gate_up_).get());
  if (!together) {
    activate(pass_.next_launch(), spec.each.activation, gate_up_.get(), activated_.get(),
             pass_.type(), static_cast<std::size_t>(visits) * w.each.down.cols);
  }
  multiply(false, {activated_.get()}, false, results_.get());
}

}  // namespace pd::cuda
