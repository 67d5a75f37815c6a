#include "backends/cuda/experts.h"

#include <algorithm>

namespace pd::cuda {
namespace {

// With room for a shared expert among them.
int most_experts(const ExpertsSpec& spec) { return spec.count + (spec.shared ? 1 : 0); }
int most_chosen(const ExpertsSpec& spec) { return spec.chosen + (spec.shared ? 1 : 0); }

}  // namespace

ExpertsLayers::ExpertsLayers(Pass& pass)
    : pass_(pass),
      visits_(pass, most<ExpertsSpec>(pass.spec, most_experts),
              most<ExpertsSpec>(pass.spec, most_chosen)) {
  using Spec = ExpertsSpec;
  logits_ = pass.room<Spec>([](const Spec& spec) { return round_up(spec.count + 1, kPad); });
  results_ =
      pass.room<Spec>([&](const Spec& spec) { return most_chosen(spec) * pass.hidden_width; });
  sum_ = pass.room<Spec>([&](const Spec&) { return pass.hidden_width; });
  beside_ = pass.room<Spec>([&](const Spec&) { return pass.hidden_width; });
  const auto width = [](const Spec& spec) {
    return most_chosen(spec) * round_up(spec.each.width, kPad);
  };
  activated_ = pass.allocate_rows(most<Spec>(pass.spec, width));
  const auto in_parts = [](const auto& w) { return w.experts.each.gate_up.parts.size() > 1; };
  if (std::ranges::any_of(pass.weights.layers, in_parts))
    gate_up_ = pass.room<Spec>([&](const Spec& spec) { return 2 * width(spec); });
}

void ExpertsLayers::run(const ExpertsSpec& spec, int layer, const Joining& how) {
  const DeviceWeights::Layer& weights = pass_.weights.layers[layer];
  const DeviceWeights::Experts& w = weights.experts;
  const int rows = pass_.rows();
  const int shared = w.ends_with_shared ? 1 : 0;
  const Routing routing = {pass_.grids().batch, spec.count + shared, spec.chosen + shared,
                           visits_.choices()};
  pass_.project(w.router, pass_.normed(w.router_norm), logits_.get());
  route(pass_.next_launch(), routing,
        {logits_.get(), w.router.rows, w.router_bias, w.scales, w.choice_bias, spec.scale,
         spec.normalised, w.ends_with_shared, spec.shared_gated},
        rows);

  const bool on_host = pass_.is_on_host(w.each.down);
  const bool has_mlp = weights.mlp.down.rows > 0;
  const bool direct = !spec.dense && how.only_adds();
  const bool summed = direct && !has_mlp && !on_host && pass_.fused() &&
                      routing.chosen * round_up(w.each.down.cols, kPatchCols) <= kMostMatvecCols &&
                      w.each.down.parts.front().packed;
  if (on_host) {
    const ResidentExperts& resident = pass_.offload->experts();
    pass_.ask_host(
        w.each.down, pass_.normed(w.norm),
        {.choices = routing.choices, .chosen = spec.chosen, .slots = resident.slots(layer)});
    if (resident.has_room()) run_chosen(spec, routing, resident.weights(layer), w.norm, false);
  } else {
    run_chosen(spec, routing, w.each, w.norm, summed);
  }
  if (summed) return;
  if (has_mlp) {
    const Activation activation =
        (spec.dense ? spec.dense : spec.shared).value_or(MlpSpec()).activation;
    const Pass::Input input = pass_.normed(weights.feed_forward_norm);
    pass_.project(weights.mlp.down, pass_.activate(weights.mlp.gate_up, activation, input),
                  beside_.get());
  }

  if (on_host) await_answer(pass_.next_launch(), pass_.offload->mailbox());
  combine(pass_.next_launch(), routing,
          {.results = results_.get(),
           .width = pass_.hidden_width,
           .out = direct ? pass_.hidden() : sum_.get(),
           .accumulate = direct,
           .shared = spec.shared && has_mlp ? beside_.get() : nullptr,
           .shared_gate = spec.shared_gated ? logits_.get() + spec.count : nullptr,
           .gate_pitch = w.router.rows,
           .from_host = on_host ? pass_.offload->mailbox().result : nullptr,
           .host_width = pass_.spec.hidden},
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

void ExpertsLayers::run_chosen(const ExpertsSpec& spec, const Routing& routing,
                               const DeviceWeights::Mlp& each, const float* norm, bool summed) {
  visits_.begin(routing.experts, routing.chosen, {&each.gate_up, &each.down});
  const bool together = each.gate_up.parts.size() == 1;
  visits_.multiply({.weight = each.gate_up,
                    .input = pass_.normed(norm),
                    .bias = each.gate_up_bias,
                    .activation = together ? std::optional(spec.each.activation) : std::nullopt,
                    .out = together ? static_cast<void*>(activated_.get()) : gate_up_.get()});
  if (!together) {
    activate(pass_.next_launch(), spec.each.activation, gate_up_.get(), DType::kF32,
             activated_.get(), pass_.type(),
             static_cast<std::size_t>(pass_.rows()) * routing.chosen * each.down.cols);
  }
  visits_.multiply({.weight = each.down,
                    .input = {activated_.get()},
                    .by_visit = true,
                    .bias = each.down_bias,
                    .out = summed ? pass_.hidden() : results_.get(),
                    .summed = summed});
}

}  // namespace pd::cuda
