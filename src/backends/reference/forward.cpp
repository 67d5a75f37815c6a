#include "backends/reference/forward.h"

#include <cmath>

#include "backends/reference/experts.h"
#include "backends/reference/latent_attention.h"
#include "backends/reference/mlp.h"
#include "backends/reference/recurrent.h"
#include "base/overloaded.h"

namespace pd::reference {
namespace {

// The layer's own input for each token. Nothing of it has to be kept between ranges of layers.
Vector layer_input(const Model& model, int layer, const std::vector<Token>& tokens) {
  const LayerInputSpec& spec = *model.spec.layer_input;
  Vector input = rms_norm(linear(model.layers[layer].input.projection, embed(model, tokens)),
                          model.input_norm, spec.projection_eps);
  Vector row(model.input_table.cols);
  for (std::size_t t = 0; t < tokens.size(); ++t) {
    model.input_table.read_row(tokens[t], row.data());
    for (int i = 0; i < spec.width; ++i) {
      input[t * spec.width + i] +=
          spec.table_scale * row[(model.part.first_layer + layer) * spec.width + i];
    }
  }
  return input;
}

}  // namespace

Vector embed(const Model& model, const std::vector<Token>& tokens) {
  const ModelSpec& spec = model.spec;
  Vector x(tokens.size() * spec.hidden);
  for (std::size_t t = 0; t < tokens.size(); ++t) {
    model.embedding.read_row(tokens[t], &x[t * spec.hidden]);
  }
  if (spec.embedding_norm) x = rms(x, spec.hidden, spec.norm_eps);
  scale(x, spec.embedding_scale);
  return x;
}

Vector join(const Model& model, const Vector& embedded, const Vector& hidden) {
  const Vector left = rms_norm(embedded, model.join->embedding_norm, model.spec.norm_eps);
  const Vector right = rms_norm(hidden, model.join->hidden_norm, model.spec.norm_eps);
  Vector both;
  for (std::size_t at = 0; at < left.size(); at += model.spec.hidden) {
    for (const Vector* half : {&left, &right})
      std::copy_n(&(*half)[at], model.spec.hidden, std::back_inserter(both));
  }
  return linear(model.join->matrix, both);
}

void run_layer(const Model& model, int layer, const std::vector<Token>& tokens, int start,
               Vector& x, std::span<LayerKv> kv) {
  const LayerSpec& spec = model.spec.layers[layer];
  const LayerWeights& w = model.layers[layer];
  const float eps = model.spec.norm_eps;
  const auto add_branch = [&](const Vector& result, const Vector& norm) {
    add(x, spec.output_norm_eps ? rms_norm(result, norm, *spec.output_norm_eps) : result);
  };

  Vector& state = kv[layer].state;
  if (start == 0) state.assign(model.spec.state_size(layer), 0);
  const auto mixer_input = [&] { return rms_norm(x, w.mixer_norm, eps); };
  const Overloaded run = {
      [&](const AttentionSpec&) { return attention(model, layer, start, mixer_input(), kv); },
      [&](const LatentAttentionSpec& kind) {
        return latent_attention(kind, w.latent, model.spec.ropes[kind.rope], eps, start,
                                mixer_input(), kv[layer]);
      },
      [&](const LinearAttentionSpec& kind) {
        return linear_attention(kind, w.recurrent, mixer_input(), state);
      },
      [&](const ShortConvSpec& kind) {
        return short_conv(kind, w.recurrent, mixer_input(), state);
      },
      [&](const MlpSpec& kind) { return mlp(kind, w.mlp, rms_norm(x, w.feed_forward_norm, eps)); },
      [&](const ExpertsSpec& kind) { return experts(kind, w, x, eps); },
      [](Absent) { return Vector(); }};
  if (spec.has_mixer()) add_branch(std::visit(run, spec.mixer), w.mixer_output_norm);
  if (spec.has_feed_forward()) {
    add_branch(std::visit(run, spec.feed_forward), w.feed_forward_output_norm);
  }

  if (model.spec.layer_input) {
    const Vector gated = activate(model.spec.layer_input->activation, linear(w.input.gate, x),
                                  layer_input(model, layer, tokens));
    add(x, rms_norm(linear(w.input.out, gated), w.input.out_norm, eps));
  }
  if (spec.scaled) scale(x, w.scale);
}

Vector final_norm(const Model& model, const Vector& x) {
  return rms_norm(x, model.final_norm, model.spec.norm_eps);
}

Vector logits(const Model& model, const Vector& x) {
  Vector result = linear(model.head, final_norm(model, x));
  if (const float cap = model.spec.logit_cap; cap > 0) {
    for (float& logit : result) logit = cap * std::tanh(logit / cap);
  }
  return result;
}

}  // namespace pd::reference
