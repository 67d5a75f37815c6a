#include "backends/cpu/forward.h"

#include "base/overloaded.h"

namespace pd::cpu {

Forward::Forward(std::shared_ptr<const Weights> weights, const Kernels& kernels, int threads)
    : batch_(std::move(weights), kernels, threads),
      attention_(batch_),
      latent_attention_(batch_, attention_),
      linear_attention_(batch_),
      short_conv_(batch_),
      mlps_(batch_.kernels, batch_.pool, batch_.projector),
      experts_(batch_, mlps_),
      layer_inputs_(batch_) {}

float* Forward::begin(std::span<const Segment> segments, Range layers) {
  const ModelSpec& spec = batch_.spec;
  const Model::Part& part = batch_.model.part;
  batch_.begin(segments, layers.begin == 0 && part.first_layer == 0);
  attention_.begin();
  if (spec.layer_input) layer_inputs_.begin();
  // A pass that stops earlier does not know yet which rows will need logits.
  outputs_only_from_ =
      layers.end == spec.layer_count() && part.has_head ? spec.last_kv_layer() : layers.end;
  return batch_.hidden.data();
}

void Forward::run_layer(int layer) {
  if (batch_.rows.empty()) return;
  const LayerSpec& spec = batch_.spec.layers[layer];
  const LayerWeights& w = batch_.model.layers[layer];
  const int hidden = batch_.spec.hidden;
  // A result that has no norm to go through is added to the hidden state as it is computed.
  const Projector::Output out = spec.output_norm_eps
                                    ? Projector::Output{branch_.reshape(batch_.size(), hidden)}
                                    : Projector::Output{batch_.hidden.data(), true};

  mix(layer, out);
  if (batch_.rows.empty()) return;
  if (spec.output_norm_eps && spec.has_mixer()) {
    batch_.add_normed(branch_, w.mixer_output_norm, *spec.output_norm_eps);
  }

  std::visit(
      Overloaded{[&](const MlpSpec& kind) { run_mlp(kind, layer, out); },
                 [&](const ExpertsSpec& kind) { experts_.run(kind, layer, out); }, [](Absent) {}},
      spec.feed_forward);
  if (spec.output_norm_eps && spec.has_feed_forward()) {
    batch_.add_normed(branch_, w.feed_forward_output_norm, *spec.output_norm_eps);
  }

  if (batch_.spec.layer_input) layer_inputs_.run(*batch_.spec.layer_input, layer);
  if (spec.scaled) {
    batch_.for_each_row([&](int row) { scale(batch_.hidden.row(row), w.scale, hidden); });
  }
}

void Forward::mix(int layer, Projector::Output out) {
  const bool outputs_only = layer >= outputs_only_from_;
  const Overloaded run = {
      [&](const AttentionSpec& kind) { attention_.run(kind, layer, outputs_only, out); },
      [&](const LatentAttentionSpec& kind) {
        latent_attention_.run(kind, layer, outputs_only, out);
      },
      [&](const LinearAttentionSpec& kind) {
        linear_attention_.run(kind, layer, outputs_only, out);
      },
      [&](const ShortConvSpec& kind) { short_conv_.run(kind, layer, outputs_only, out); },
      [&](Absent) {
        if (outputs_only) batch_.keep_output_rows({});
      }};
  std::visit(run, batch_.spec.layers[layer].mixer);
}

void Forward::run_mlp(const MlpSpec& spec, int layer, Projector::Output out) {
  const Projector::Input input = batch_.normed(batch_.model.layers[layer].feed_forward_norm);
  const Mlps::Call call = {&spec, &batch_.weights->layer(layer).mlp,
                           batch_.projector.add_input(input), out};
  mlps_.run({&call, 1});
}

std::vector<float> Forward::normed(Range outputs) const {
  const std::size_t width = batch_.spec.hidden;
  std::vector<float> rows(outputs.size() * width);
  for (int i = 0; i < outputs.size(); ++i) {
    batch_.kernels.rms_norm(batch_.hidden.row(outputs.begin + i), batch_.model.final_norm.data(),
                            batch_.spec.hidden, batch_.spec.norm_eps, &rows[i * width]);
  }
  return rows;
}

std::span<const float> Forward::logits() {
  if (batch_.rows.empty()) return {};
  const ModelSpec& spec = batch_.spec;
  batch_.projector.project(batch_.normed(batch_.model.final_norm), batch_.weights->head(),
                           {logits_.reshape(batch_.size(), spec.logit_count())});
  if (spec.logit_cap > 0) {
    batch_.for_each_row(
        [&](int row) {
          batch_.kernels.soft_cap(logits_.row(row), spec.logit_cap, spec.logit_count());
        },
        1);
  }
  return {logits_.row(0), logits_.row(batch_.size())};
}

}  // namespace pd::cpu
