#include "model/feature_set.h"

#include <set>
#include <tuple>

namespace pd {
namespace {

// Each part of the spec is taken apart by a structured binding, so that a new field fails to
// compile until it has been given a feature or found to need none.
class Survey {
 public:
  explicit Survey(const ModelSpec& spec) : spec_(spec) {
    const auto& [vocab, hidden, context, norm_eps, embedding_norm, embedding_scale, layer_input,
                 ropes, layers, tied_embeddings, logit_cap, embeds, kv_type] = spec;
    note(Feature::kEmbeddingNorm, embedding_norm);
    note(Feature::kEmbeddingScale, embedding_scale != 1);
    note(Feature::kSeveralRopes, ropes.size() > 1);
    note(Feature::kLogitCap, logit_cap > 0);
    if (layer_input) {
      const auto& [width, activation, projection_eps, table_scale] = *layer_input;
      found_.add(Feature::kLayerInputs);
      add(activation);
    }
    for (const LayerSpec& layer : layers) add(layer);
    note(Feature::kMixedLayers, head_shapes_.size() > 1 || mlp_widths_.size() > 1);
  }

  Features found() const { return found_; }

 private:
  void note(Feature feature, bool used) {
    if (used) found_.add(feature);
  }

  void add(const LayerSpec& layer) {
    const auto& [mixer, feed_forward, output_norm_eps, scaled] = layer;
    std::visit([this](const auto& kind) { this->add(kind); }, mixer);
    std::visit([this](const auto& kind) { this->add(kind); }, feed_forward);
    note(Feature::kOutputNorms, output_norm_eps.has_value());
    note(Feature::kLayerScale, scaled);
  }

  void add(const AttentionSpec& attention) {
    const auto& [heads, kv_heads, head_dim, window, rope, score_scale, query_growth, kv_from,
                 qkv_bias, out_bias, qk_norm, v_norm, v_from_k, sinks, gated] = attention;
    head_shapes_.emplace(heads, kv_heads, head_dim, qkv_bias, qk_norm);
    note(Feature::kPartialRope, spec_.ropes.at(rope).dim() < head_dim);
    note(Feature::kScoreScale, score_scale.has_value());
    note(Feature::kQueryGrowth, query_growth.gain != 0);
    note(Feature::kSharedKv, kv_from.has_value());
    note(Feature::kOutputBias, out_bias);
    note(Feature::kValueNorm, v_norm);
    note(Feature::kSinks, sinks);
    note(Feature::kGatedAttention, gated);
  }

  void add(const LatentAttentionSpec& attention) {
    [[maybe_unused]] const auto& [heads, q_rank, latent, rope_dim, plain_dim, value_dim, rope,
                                  score_scale] = attention;
    found_.add(Feature::kLatentAttention);
  }

  void add(const LinearAttentionSpec& attention) {
    const auto& [rule, heads, key_heads, key_dim, value_dim, taps, tiled, norm_size, norm_eps] =
        attention;
    found_.add(rule == LinearAttentionSpec::Rule::kDelta ? Feature::kDeltaNet : Feature::kMamba2);
  }

  void add(const ShortConvSpec& mixer) {
    const auto& [conv] = mixer;
    [[maybe_unused]] const auto& [channels, taps] = conv;
    found_.add(Feature::kShortConv);
  }

  void add(Absent /*half*/) { found_.add(Feature::kHalfLayers); }

  void add(const MlpSpec& mlp) {
    const auto& [width, activation] = mlp;
    mlp_widths_.insert(width);
    add(activation);
  }

  void add(const ExpertsSpec& experts) {
    const auto& [count, chosen, each, normalised, bias, dense, sigmoid, scale, shared,
                 shared_gated] = experts;
    found_.add(Feature::kExperts);
    add(each.activation);
    note(Feature::kUnnormalisedExperts, !normalised);
    note(Feature::kExpertBiases, bias);
    note(Feature::kExpertsBesideMlp, dense.has_value());
    if (dense) add(*dense);
    note(Feature::kSigmoidRouter, sigmoid);
    note(Feature::kSharedExpert, shared.has_value());
    note(Feature::kGatedSharedExpert, shared_gated);
    if (shared) add(shared->activation);
  }

  void add(Activation activation) {
    switch (activation) {
      case Activation::kSilu:
        return;
      case Activation::kGelu:
        return found_.add(Feature::kGelu);
      case Activation::kClampedSilu:
        return found_.add(Feature::kClampedSilu);
      case Activation::kSquaredRelu:
        return found_.add(Feature::kSquaredRelu);
    }
  }

  const ModelSpec& spec_;
  Features found_;
  std::set<std::tuple<int, int, int, bool, bool>> head_shapes_;
  std::set<int> mlp_widths_;
};

}  // namespace

std::string_view name_of(Feature feature) {
  switch (feature) {
    case Feature::kMixedLayers:
      return "layers of different shapes";
    case Feature::kSeveralRopes:
      return "RoPE that differs by layer";
    case Feature::kPartialRope:
      return "partial or absent RoPE";
    case Feature::kScoreScale:
      return "a scale on attention scores";
    case Feature::kQueryGrowth:
      return "queries scaled by position";
    case Feature::kSharedKv:
      return "KV shared between layers";
    case Feature::kValueNorm:
      return "a norm on values";
    case Feature::kOutputBias:
      return "a bias on attention's output";
    case Feature::kSinks:
      return "attention sinks";
    case Feature::kGatedAttention:
      return "gated attention";
    case Feature::kOutputNorms:
      return "sandwich norms";
    case Feature::kLayerScale:
      return "a scale on each layer";
    case Feature::kEmbeddingNorm:
      return "a norm on embeddings";
    case Feature::kEmbeddingScale:
      return "a scale on embeddings";
    case Feature::kLayerInputs:
      return "per-layer embeddings";
    case Feature::kLogitCap:
      return "a soft cap on logits";
    case Feature::kGelu:
      return "GELU";
    case Feature::kClampedSilu:
      return "clamped SiLU";
    case Feature::kExperts:
      return "experts";
    case Feature::kUnnormalisedExperts:
      return "expert weights that are not normalised";
    case Feature::kExpertBiases:
      return "biases on experts";
    case Feature::kExpertsBesideMlp:
      return "experts beside a dense MLP";
    case Feature::kSigmoidRouter:
      return "a sigmoid router";
    case Feature::kSharedExpert:
      return "a shared expert";
    case Feature::kGatedSharedExpert:
      return "a gate on the shared expert";
    case Feature::kSquaredRelu:
      return "squared ReLU";
    case Feature::kHalfLayers:
      return "layers with only a mixer or only a feed-forward";
    case Feature::kShortConv:
      return "short convolutions";
    case Feature::kDeltaNet:
      return "Gated DeltaNet";
    case Feature::kMamba2:
      return "Mamba-2";
    case Feature::kLatentAttention:
      return "latent attention";
  }
  return "";
}

Features features_of(const ModelSpec& spec) { return Survey(spec).found(); }

std::string missing_features(const ModelSpec& spec, Features offered) {
  const Features needed = features_of(spec);
  std::string missing;
  for (int index = 0; index < kFeatureCount; ++index) {
    const auto feature = static_cast<Feature>(index);
    if (!needed.has(feature) || offered.has(feature)) continue;
    missing.append(missing.empty() ? "it lacks " : ", ").append(name_of(feature));
  }
  return missing;
}

}  // namespace pd
