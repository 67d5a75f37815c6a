#pragma once

#include <string>
#include <vector>

#include "backends/coreml/options.h"
#include "base/types.h"
#include "model/feature_set.h"
#include "model/model.h"

// What the exporter and the driver agree on: the packages' sizes and their features' names.
namespace pd::coreml {

inline constexpr Features kFeatures = {
    Feature::kMixedLayers, Feature::kSeveralRopes,   Feature::kPartialRope,
    Feature::kScoreScale,  Feature::kQueryGrowth,    Feature::kSharedKv,
    Feature::kValueNorm,   Feature::kGatedAttention, Feature::kOutputNorms,
    Feature::kLayerScale,  Feature::kEmbeddingNorm,  Feature::kEmbeddingScale,
    Feature::kLayerInputs, Feature::kLogitCap,       Feature::kGelu,
    Feature::kSquaredRelu, Feature::kHalfLayers,     Feature::kShortConv,
    Feature::kDeltaNet,    Feature::kMamba2};

// The Neural Engine pads the last axis of a tensor to a multiple of this,
inline constexpr int kRowElements = 32;
// and is reported to take no axis longer than this.
inline constexpr int kMaxAxis = 16384;

// A branch's result is made this much smaller before its last product. SmolLM2's would reach 90% of
// where that overflows.
inline constexpr float kBranchScale = 0.125F;

// ExportOptions for one model, with nothing left open.
struct Layout : ExportOptions {
  // The columns of past KV that a call may have, from the least. Each has a function.
  std::vector<int> pasts;
  std::vector<Range> packages;  // the layers of each
  // Nothing is computed beyond what this layer keeps, so later layers are in no package.
  int last_layer = 0;
  float hidden_scale = 1;  // the packages' hidden state is the model's times this

  bool head_by_head() const { return attention == Attention::kHeadByHead; }
  std::string function(int past) const;
  // 0 where the context is too short for the layer's window to matter.
  int window(const AttentionSpec& spec) const { return spec.window < context ? spec.window : 0; }
  // A window needs no more than its own size. Position p lies in column p % that.
  int columns(int past, int window) const;
};

// Throws UsageError naming the option that is out of range, and Error for a feature that we lack.
Layout make_layout(const Model& model, const ExportOptions& options);

// Of a layer with a recurrent state; otherwise it has no channels.
ConvSpec conv_of(const Mixer& mixer);

// docs/coreml.md gives their shapes.
namespace feature {

inline constexpr const char* kHiddenIn = "x";
inline constexpr const char* kHiddenOut = "hidden";
inline constexpr const char* kPeak = "peak";
inline constexpr const char* kEmbedded = "embedded";
inline constexpr const char* kReal = "real";
std::string cos(int rope);
std::string sin(int rope);
std::string mask(int window);
std::string growth(int layer);
std::string table(int layer);
// `part` is "k", "v", "conv" or "state".
std::string past(const char* part, int layer);
std::string fresh(const char* part, int layer);

}  // namespace feature
}  // namespace pd::coreml
