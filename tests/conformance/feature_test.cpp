// Shows that the suite would catch a device that left any one feature out.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "conformance/devices.h"
#include "device/compare.h"
#include "support/models.h"
#include "support/support.h"

namespace pd::test {
namespace {

template <class Kind, class Variant>
Kind& held_or(Variant& variant, Kind& other) {
  Kind* held = std::get_if<Kind>(&variant);
  return held ? *held : other;
}

// As a device that had never heard of the feature might run the layer.
void leave_out(Feature feature, ModelSpec& spec, int index, LayerWeights& w) {
  LayerSpec& layer = spec.layers[index];
  AttentionSpec no_attention;
  ExpertsSpec no_experts;
  AttentionSpec& attention = held_or(layer.mixer, no_attention);
  ExpertsSpec& experts = held_or(layer.feed_forward, no_experts);
  MlpSpec& mlp = held_or(layer.feed_forward, experts.each);
  switch (feature) {
    case Feature::kMixedLayers:
      w.mlp.gate.rows = w.mlp.up.rows = w.mlp.down.cols =
          std::get<MlpSpec>(spec.layers.front().feed_forward).width;
      break;
    case Feature::kSeveralRopes:
      attention.rope = 0;
      break;
    case Feature::kPartialRope:
      spec.ropes[attention.rope].frequencies.resize(attention.head_dim / 2, 0.5F);
      break;
    case Feature::kScoreScale:
      attention.score_scale.reset();
      break;
    case Feature::kQueryGrowth:
      attention.query_growth = {};
      break;
    case Feature::kSharedKv:
      if (attention.kv_from == 2) attention.kv_from = 0;  // the first of its kind, not the last
      break;
    case Feature::kValueNorm:
      attention.v_norm = false;
      break;
    case Feature::kOutputBias:
      w.attention.out_bias.clear();
      break;
    case Feature::kSinks:
      attention.sinks = false;
      break;
    case Feature::kGatedAttention:
      attention.gated = false;
      break;
    case Feature::kOutputNorms:
      layer.output_norm_eps.reset();
      break;
    case Feature::kLayerScale:
      layer.scaled = false;
      break;
    case Feature::kEmbeddingNorm:
      spec.embedding_norm = false;
      break;
    case Feature::kEmbeddingScale:
      spec.embedding_scale = 1;
      break;
    case Feature::kLayerInputs:
      spec.layer_input.reset();
      break;
    case Feature::kLogitCap:
      spec.logit_cap = 0;
      break;
    case Feature::kGelu:
    case Feature::kClampedSilu:
      mlp.activation = Activation::kSilu;
      break;
    case Feature::kExperts:
      experts.chosen = 1;
      break;
    case Feature::kUnnormalisedExperts:
      experts.normalised = true;
      break;
    case Feature::kExpertBiases:
      w.experts.router_bias.clear();
      break;
    case Feature::kExpertsBesideMlp:
      experts.dense.reset();
      break;
    case Feature::kSigmoidRouter:
      std::ranges::fill(w.experts.choice_bias, 0);
      break;
    case Feature::kSharedExpert:
      experts.shared.reset();
      break;
    case Feature::kGatedSharedExpert:
      experts.shared_gated = false;
      break;
    case Feature::kSquaredRelu:
      mlp.activation = Activation::kSilu;
      w.mlp.gate = w.mlp.up;
      for (MlpWeights& one : w.experts.each) one.gate = one.up;
      break;
    case Feature::kHalfLayers:
      if (!layer.has_mixer()) layer.feed_forward = Absent();
      break;
    case Feature::kShortConv:  // the oldest input is forgotten
      std::fill_n(w.recurrent.conv.weights.begin(), w.recurrent.conv.bias.size(), 0);
      break;
    case Feature::kDeltaNet:
    case Feature::kMamba2:  // and here all but the newest
      std::ranges::fill(w.recurrent.rate, -1e4F);
      break;
    case Feature::kLatentAttention:
      spec.ropes.front().frequencies.assign(spec.ropes.front().frequencies.size(), 0);
      break;
  }
}

class EachFeature : public testing::TestWithParam<int> {
 protected:
  // The first that has the feature.
  std::string family() const {
    std::vector<const char*> names(kFeatureFamilies.begin(), kFeatureFamilies.end());
    names.insert(names.end(), kHybridFamilies.begin(), kHybridFamilies.end());
    for (const char* name : names) {
      if (features_of(read_config(fixture("families") / name).spec).has(feature)) return name;
    }
    return "none has " + std::string(name_of(feature));
  }

  const Feature feature = static_cast<Feature>(GetParam());
};

TEST_P(EachFeature, LeftOutIsBeyondEveryTolerance) {
  SCOPED_TRACE(std::string(name_of(feature)) + " in " + family());
  const auto sound = steady_model(family());
  const auto faulty = steady_model(family());
  for (int layer = 0; layer < faulty->spec.layer_count(); ++layer) {
    leave_out(feature, faulty->spec, layer, faulty->layers[layer]);
  }
  const std::vector<Token> tokens = random_tokens(1, 70, sound->spec.vocab);
  const Truth truth(sound, tokens);
  const Truth found(faulty, tokens);
  double worst = 0;
  for (std::size_t at = 0; at < tokens.size(); ++at) {
    worst = std::max(worst, logprob_difference(found.logits[at], truth.logits[at]));
  }
  for (const Device& device : all_devices())
    EXPECT_GT(worst, device.tolerance.logprob) << device.name;
}

TEST_P(EachFeature, IsRefusedByNameWhereItIsMissing) {
  const auto model = family_model(family());
  const auto named = testing::HasSubstr(std::string(name_of(feature)));
  EXPECT_THAT(missing_features(model->spec, {}), named);
  for (const Device& device : all_devices()) {
    if (!device.unavailable().empty() || device.backend->features().has(feature)) continue;
    EXPECT_THAT(device.backend->obstacle(*model, 0), named) << device.name;
    EXPECT_THAT(error_of([&] { device.load(model); }), named) << device.name;
  }
}

INSTANTIATE_TEST_SUITE_P(All, EachFeature, testing::Range(0, kFeatureCount));

}  // namespace
}  // namespace pd::test
