#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

#include "model/spec.h"

namespace pd {

// What a model may need beyond the plain transformer that every back end runs. That has layers of
// one shape, one RoPE on whole heads, a SiLU MLP, and perhaps windows, QKV biases and QK norms.
enum class Feature {
  kMixedLayers,   // head counts, head sizes or MLP widths that differ by layer
  kSeveralRopes,  // more than one of ModelSpec::ropes
  kPartialRope,   // a RoPE that turns only the first numbers of a head, or none
  kScoreScale,
  kQueryGrowth,
  kSharedKv,
  kValueNorm,
  kOutputBias,
  kSinks,
  kGatedAttention,
  kOutputNorms,
  kLayerScale,
  kEmbeddingNorm,
  kEmbeddingScale,
  kLayerInputs,
  kLogitCap,
  kGelu,
  kClampedSilu,
  kExperts,
  kUnnormalisedExperts,
  kExpertBiases,
  kExpertsBesideMlp,
  kSigmoidRouter,  // with its choosing bias and its scale
  kSharedExpert,
  kGatedSharedExpert,
  kSquaredRelu,
  kHalfLayers,  // a layer whose mixer or feed-forward is Absent
  kShortConv,
  kDeltaNet,
  kMamba2,
  kLatentAttention,
};
inline constexpr int kFeatureCount = static_cast<int>(Feature::kLatentAttention) + 1;

std::string_view name_of(Feature feature);  // for users

class Features {
 public:
  constexpr Features() = default;
  constexpr Features(std::initializer_list<Feature> features) {
    for (const Feature feature : features) add(feature);
  }
  // New features join the end of the list, so a back end that says this still refuses them.
  static constexpr Features up_to(Feature last) {
    Features features;
    features.bits_ = bit(last) | (bit(last) - 1);
    return features;
  }
  // Only for a back end that computes nothing itself. The others name what they have.
  static constexpr Features all() {
    Features features;
    features.bits_ = ~std::uint64_t{0};
    return features;
  }

  constexpr void add(Feature feature) { bits_ |= bit(feature); }
  constexpr bool has(Feature feature) const { return (bits_ & bit(feature)) != 0; }
  constexpr Features shared_with(Features other) const {
    other.bits_ &= bits_;
    return other;
  }

 private:
  static constexpr std::uint64_t bit(Feature feature) {
    return std::uint64_t{1} << static_cast<int>(feature);
  }

  std::uint64_t bits_ = 0;
};

Features features_of(const ModelSpec& spec);

// Such as "it lacks experts, attention sinks"; or "" if `offered` has all that the model needs.
std::string missing_features(const ModelSpec& spec, Features offered);

}  // namespace pd
