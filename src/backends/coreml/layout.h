#pragma once

#include <string>
#include <vector>

#include "backends/coreml/options.h"
#include "base/types.h"
#include "model/feature_set.h"
#include "model/spec.h"

// What the exporter and the driver agree on: the packages' sizes and their features' names.
namespace pd::coreml {

// The packages are of the plain transformer, so the first layer has the shape of all.
inline constexpr Features kFeatures = {};

// The Neural Engine pads the last axis of a tensor to a multiple of this.
inline constexpr int kRowElements = 32;

// ExportOptions for one model, with nothing left open.
struct Layout {
  int chunk = 0;
  int context = 0;
  int past = 0;  // columns of past KV in each call; enough for a chunk at any position
  int layers_per_package = 0;
  bool int8 = false;
  ExportOptions::Attention attention = ExportOptions::Attention::kGrouped;
  std::vector<Range> packages;  // the layers of each
  std::vector<int> windows;     // [layers]; 0 where the context is too short for one to matter

  int keys() const { return past + chunk; }
  bool head_by_head() const { return attention == ExportOptions::Attention::kHeadByHead; }
  // The last layer gives only K and V, so it has no past, no mask and no hidden output.
  bool attends(int layer) const { return layer + 1 < packages.back().end; }
};

// Throws UsageError naming the option that is out of range.
Layout make_layout(const ModelSpec& spec, const ExportOptions& options);

// docs/coreml.md gives their shapes.
namespace feature {

inline constexpr const char* kHiddenIn = "x";
inline constexpr const char* kHiddenOut = "hidden";
inline constexpr const char* kCos = "rope_cos";
inline constexpr const char* kSin = "rope_sin";

std::string mask(int window);
std::string past_keys(int layer);
std::string past_values(int layer);
std::string new_keys(int layer);
std::string new_values(int layer);

}  // namespace feature
}  // namespace pd::coreml
